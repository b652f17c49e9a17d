"""A dialect renders traced formulas for one target, and holds the workarounds that it needs."""
