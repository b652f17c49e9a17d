import numpy as np

from cases.table import NUMBERS, Bad, Case, Known, Table, channels_first, phases


@channels_first
def to_batch(x, block, paddings=None):
    x = np.pad(x, [(0, 0), (0, 0), *(paddings or [(0, 0)] * (x.ndim - 2))])
    return np.concatenate([x[index] for index in phases(block, x.ndim)[1]])


@channels_first
def to_space(x, block, crops=None):
    factors, indices = phases(block, x.ndim)
    y = np.empty((len(x) // len(indices), x.shape[1], *np.multiply(x.shape[2:], factors)), x.dtype)
    for index, part in zip(indices, np.split(x, len(indices))):
        y[index] = part
    kept = [slice(start, extent - end) for (start, end), extent in zip(crops or [], y.shape[2:])]
    return y[(slice(None), slice(None), *kept)]


def renamed(params, old, new):
    return {new if name == old else name: value for name, value in params.items()}


def inverted(cases):
    return [
        Case(
            to_batch(np.empty(c.shape), **c.params).shape, **renamed(c.params, "paddings", "crops")
        )
        for c in cases
    ]


def of_length(n):
    return [Case((1, 2, 2 * n), block=2), Case((1, 1, 3 * n - 2), block=3, paddings=((1, 1),))]


CASES = [
    Case((2, 3, 3, 5), block=2, paddings=((1, 0), (2, 1))),
    Case((2, 3, 4, 6), block=2),
    Case((2, 2, 4, 6), block=(2, 3), layout="NCHW"),
    Case((1, 2, 7, 7), block=3, paddings=((1, 1), (4, 4))),
    Case((2, 2, 1, 2), block=4, paddings=((1, 2), (1, 1))),
    Case((2, 2, 3, 3), block=1, paddings=((0, 1), (2, 0))),
    Case((2, 3, 8), block=5, paddings=((1, 1),)),
    Case((2, 5, 3), block=2, paddings=((0, 1),), layout="NWC"),
    Case((2, 3, 5, 3), block=2, paddings=((1, 0), (2, 1)), layout="NHWC"),
    Case((2, 2, 2, 3, 4), block=2, paddings=((0, 0), (0, 1), (1, 1))),
    Case((2, 2, 2, 4, 3), block=(2, 1, 2), layout="NDHWC"),
]
LARGE = [Case((3, 5, 51, 53), block=2, paddings=((0, 1), (1, 2)))]
EMPTY = [Case((0, 1, 2, 2), block=2), Case((1, 2, 0), block=2, paddings=((1, 1),))]

SPACE_TO_BATCH = Table(
    "space_to_batch",
    to_batch,
    backward=lambda g, x, **params: to_space(g, **renamed(params, "paddings", "crops")),
    dtypes=NUMBERS,
    cases=CASES,
    of_length=of_length,
    large=LARGE,
    empty=EMPTY,
    known=[
        Known([[[1, 2]], [[3, 4]]], [[[1]], [[3]], [[2]], [[4]]], block=2),
        Known([[[1, 2, 3]]], [[[0, 2]], [[1, 3]]], block=2, paddings=((1, 0),)),
    ],
    bad=[
        Bad(
            "axis 2 must be divisible by 2 .* got 5 .* after padding",
            (1, 1, 4),
            block=2,
            paddings=((1, 0),),
        ),
        Bad(
            "paddings must have one entry for each of the 2",
            (1, 1, 4, 4),
            block=2,
            paddings=((1, 1),),
        ),
        Bad(r"paddings must be a \(before, after\) pair", (1, 1, 4), block=2, paddings=((-1, 1),)),
        Bad("too large", (1, 1, 1, 1), block=1, paddings=((0, 2**16), (0, 2**16))),
    ],
)

BATCH_TO_SPACE = Table(
    "batch_to_space",
    to_space,
    backward=lambda g, x, **params: to_batch(g, **renamed(params, "crops", "paddings")),
    dtypes=NUMBERS,
    cases=inverted(CASES),
    of_length=lambda n: inverted(of_length(n)),
    large=inverted(LARGE),
    empty=inverted(EMPTY),
    bad=[
        Bad(r"axis 0 \(the batch\) must be divisible by 4 .* got 6", (6, 1, 2, 2), block=2),
        Bad(
            r"crops may take at most 4 from axis 2, got \(3, 2\)",
            (2, 1, 2),
            block=2,
            crops=((3, 2),),
        ),
    ],
)
