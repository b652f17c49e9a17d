import math

import numpy as np

from cases.table import INF, NAN, NUMBERS, Bad, Case, Known, Table, elementwise_shapes


def forward(x, a_min=0.0, a_max=1.0, **_):
    y = x.copy()
    whole = x.dtype.kind != "f"
    for bound, is_beyond, inwards in ((a_min, np.less, math.ceil), (a_max, np.greater, math.floor)):
        if bound is not None and is_beyond(x, bound).any():
            y[is_beyond(x, bound)] = inwards(bound) if whole else bound
    return y


def backward(g, x, grad="exact", **bounds):
    return g if grad == "ste" else np.where(forward(x, **bounds) == x, g, 0)


CLIP = Table(
    "clip",
    forward,
    backward,
    dtypes=NUMBERS,
    cases=[
        Case((2, 3, 5), a_min=-0.75, a_max=1.5),
        Case((37,)),
        Case((37,), a_min=None, a_max=2),
        Case((37,), a_min=-1, a_max=None),
        Case((37,), a_min=None, a_max=None),
        Case((37,), a_min=-INF, a_max=1000),
        Case((37,), a_min=1, a_max=1),
        Case((37,), grad="ste"),
    ],
    known=[
        Known([-1, 0, 0.5, 1, 2], [0, 0, 0.5, 1, 1], [0, 1, 1, 1, 0]),
        Known([-INF, NAN, INF], [0, NAN, 1], [0, 0, 0]),
        Known([0.1, 0.2], [0.1, 0.1], [1, 0], "float16", a_max=0.1),
        Known([0.1, 0.2], [0.1, 0.1], [1, 0], "float32", a_max=0.1),
        Known([0, 1], [1e-310, 1 / 3], [0, 0], "float64", a_min=1e-310, a_max=1 / 3),
        Known([-INF, INF], [-1e300, 2**60], dtype="float64", a_min=-1e300, a_max=2**60),
        Known([-6e4, 6e4], [-6e4, 6e4], dtype="float16", a_min=-1e9, a_max=1e9),
        Known([2**62, 2**62 + 2], [2**62, 2**62 + 1], [1, 0], "int64", a_max=2**62 + 1),
        Known([0, 1, 2, 3], [1, 1, 2, 2], dtype="uint8", a_min=0.5, a_max=2.5),
    ],
    bad=[
        Bad("a_min must not be above a_max, got 2 and 1", (3,), a_min=2, a_max=1),
        Bad("a_min must be a number or None, got 'nan'", (3,), a_min=NAN),
        Bad("a_max must be a number or None, got 'six'", (3,), a_max="six"),
        Bad("must enclose a value of uint8, got 300 and 400", (3,), "uint8", a_min=300, a_max=400),
        Bad("must enclose a value of int32", (3,), "int32", a_min=0.25, a_max=0.75),
        Bad("dtype must be one of .*, got bool", (3,), "bool"),
    ],
    **elementwise_shapes(),
)
