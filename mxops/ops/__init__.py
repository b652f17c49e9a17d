"""A file per operator or close family: its class, kernels, formulas and function."""
