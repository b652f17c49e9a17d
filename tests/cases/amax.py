import numpy as np

from cases.table import INF, NAN, NUMBERS, Bad, Case, Known, Table, spread


def forward(x, axis=None, keepdims=False, broadcast=False, **_):
    top = x.max(axis, keepdims=keepdims or broadcast)
    return np.broadcast_to(top, x.shape) if broadcast else top


def backward(g, x, axis=None, grad="exact", **_):
    if grad == "ste":
        return g
    top = x.max(axis, keepdims=True)
    incoming, ties = spread(g, x, axis), (x == top).sum(axis, keepdims=True)
    share = incoming / ties if x.dtype.kind == "f" else np.trunc(incoming / ties).astype(int)
    return np.where(x == top, share, np.where(ties == 0, top, 0))


AMAX = Table(
    "amax",
    forward,
    backward,
    dtypes=NUMBERS,
    ulps=1,
    # A broadcast gradient is summed in float64, and its terms may cancel.
    backward_slack=lambda g, x, axis=None, broadcast=False, **_: (
        np.finfo(float).eps * np.abs(g).sum(axis, keepdims=True) if broadcast else 0
    ),
    cases=[
        Case((2, 3, 5), axis=1),
        Case((2, 3, 5)),
        Case((2, 3, 5), keepdims=True),
        Case((2, 3, 5), broadcast=True),
        Case((2, 3, 5), broadcast=True, grad="ste"),
        Case((3, 4, 5), axis=-1, keepdims=True),
        Case((3, 4, 5), axis=0, broadcast=True),
        Case((3, 4, 5, 2), axis=(0, 2)),
        Case((3, 4, 2, 5), axis=(3, 0, -2), broadcast=True),
        Case((3, 1, 4), axis=1),
        Case((3, 4), axis=()),
        Case((2,) * 7, axis=(0, 2, 4, 6)),
        Case((2,) * 7, axis=(1, 3, 5), broadcast=True),
    ],
    of_length=lambda n: [Case((3, n), axis=1), Case((6, n), axis=0, broadcast=True)],
    large=[
        Case((100003,)),
        Case((3, 50001), axis=1, broadcast=True),
        Case((9001, 7), axis=0, broadcast=True),
        Case((2, 300, 1001), axis=1),
        Case((5, 3, 7001), axis=(0, 2)),
        Case((701, 49), axis=1, broadcast=True),
        Case((2, 41, 19, 25), axis=(1, 3), broadcast=True),
        Case((5, 2, 1203, 3), axis=(0, 2), broadcast=True),
    ],
    empty=[Case((0, 3), axis=1), Case((2, 0), axis=0, broadcast=True)],
    known=[
        Known([2, 2, 1], 2, [0.5, 0.5, 0]),
        Known([NAN, 3], NAN, [NAN, NAN]),
        Known([[1, 2], [3, NAN]], [3, NAN], [[0, NAN], [1, NAN]], axis=0),
        Known([-INF, -INF], -INF, [0.5, 0.5]),
        Known([2**62, 2**62 + 1], 2**62 + 1, [0, 1], "int64"),
        Known([-128, -128], -128, dtype="int8"),
        Known(np.ones(2**17), 1, np.ones(2**17), "float16", broadcast=True),
    ],
    bad=[
        Bad(r"axis must be from -2 to 1 for shape \(2, 3\), got 2", (2, 3), axis=2),
        Bad(r"axis must name each axis once, got \(1, -1\)", (2, 3), axis=(1, -1)),
        Bad("axis must be an integer, a tuple of them, or None, got '0.5'", (2, 3), axis=0.5),
        Bad("keepdims must be True or False, got 'yes'", (2, 3), keepdims="yes"),
        Bad("grad='ste' needs an output of the input's shape", (2, 3), grad="ste"),
        Bad("no maximum over nothing: axis 0 must not be empty", (0, 3), axis=0),
    ],
)
