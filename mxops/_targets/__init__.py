"""A target is a short list of passes and a writer: a function from a model to an `Export`."""
