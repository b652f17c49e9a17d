"""For testing users' formulas: their functions in NumPy, shapes, and many in one kernel."""

import math

import numpy as np

BROADCASTS = [
    ((5,), (5,)),
    ((1,), (1,)),
    ((3, 2500), (1,)),
    ((1,), (2, 37)),
    ((9, 4, 33, 33), (4, 1, 1)),
    ((700, 7, 7), (7,)),
    ((101, 7, 7, 7), (7, 1, 1)),
    ((5, 701, 3), (3,)),
    *(((3, 401, last), (3, 401, 1)) for last in (2, 3, 4, 5, 19)),
    ((3, 401, 3), (3, 1, 3)),
    ((301, 2, 3), (301, 1, 3)),
    ((3, 1, 5, 1), (1, 4, 1, 19)),
    ((2, 1, 2, 1, 2, 1, 2), (2, 1, 2, 1, 2, 1)),
]
"""Pairs of shapes for every kind of loop: rows short and long, tails, tiles and threads."""


def erf(x):
    """In long double, by a series whose terms have one sign."""
    size = np.minimum(np.abs(x), 7).astype(np.longdouble)
    term = total = size
    for n in range(1, 160):
        term = term * 2 * size**2 / (2 * n + 1)
        total = total + term
    return np.copysign(total * np.exp(-(size**2)) / np.sqrt(np.arctan(np.longdouble(1))), x)


IN_NUMPY = {
    **{name: getattr(np, name) for name in ("abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "maximum", "minimum", "clip")},
    "round": np.rint,
    "softplus": lambda x: np.logaddexp(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: np.vectorize(math.erf)(x) if x.dtype == np.float64 else erf(x),
    "choose": np.where,
}


def call(name, x, *others):
    """On a formula's array, or on NumPy's."""
    if isinstance(x, (np.ndarray, np.generic)):
        return IN_NUMPY[name](x, *others)
    return getattr(x, name)(*others)


def selected(which, values):
    """Each kernel takes a second to compile, so tests choose among formulas by an input."""
    result = values[0]
    for index, value in enumerate(values[1:], 1):
        result = call("choose", which >= index, value, result)
    return result
