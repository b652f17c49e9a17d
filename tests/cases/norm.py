import numpy as np

from cases.table import INF, NAN, Bad, Case, Known, Table, spread


def forward(x, ord=2, axis=None, keepdims=False):
    return (np.abs(x) ** ord).sum(axis, keepdims=keepdims) ** (1 / ord)


def backward(g, x, ord=2, axis=None, **_):
    length = forward(x, ord, axis, keepdims=True)
    return spread(g, x, axis) * (np.sign(x) if ord == 1 else np.where(length == 0, 0, x / length))


NORM = Table(
    "norm",
    forward,
    backward,
    ulps=4,
    cases=[
        Case((2, 3, 5), axis=2),
        Case((2, 3, 5)),
        Case((2, 3, 5), ord=1),
        Case((2, 3, 5), ord=1, axis=1, keepdims=True),
        Case((3, 4, 5), axis=(0, 2), keepdims=True),
        Case((3, 4, 5), axis=-2),
        Case((2,) * 7, axis=(0, 2, 4, 6)),
    ],
    of_length=lambda n: [Case((3, n), axis=1), Case((6, n), axis=0), Case((2, n), ord=1, axis=1)],
    large=[Case((100003,)), Case((9001, 7), axis=0), Case((2, 40, 1001), ord=1, axis=1)],
    empty=[Case((0, 3), axis=1), Case((0, 3), axis=0), Case((0,), ord=1)],
    known=[
        Known([3, -4], 5, [0.6, -0.8]),
        Known([3, 0, -4], 7, [1, 0, -1], ord=1),
        Known([0, 0], 0, [0, 0]),
        Known([0, 0], 0, [0, 0], "float64"),
        Known([3e4, 4e4], 5e4, [0.6, 0.8], "float16"),
        Known([48e3, 64e3], INF, [0.6, 0.8], "float16"),
        Known([3e37, 4e37], 5e37, [0.6, 0.8]),
        Known([3e-30, 4e-30], 5e-30, [0.6, 0.8]),
        Known([3e-300, 4e-300], 5e-300, [0.6, 0.8], "float64"),
        Known([[3e300, 3], [4e300, 4]], [5e300, 5], [[0.6] * 2, [0.8] * 2], "float64", axis=0),
        Known([[INF, 1], [NAN, 1]], [INF, NAN], dtype="float64", axis=1),
        Known(np.full(2**22, 0.1), 204.8),
    ],
    bad=[
        Bad("ord must be 1 or 2, got '3'", (3,), ord=3),
        Bad("axis must be from -1 to 0", (3,), axis=-2),
    ],
)
