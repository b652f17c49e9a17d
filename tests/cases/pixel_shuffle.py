import numpy as np

from cases.table import NUMBERS, Bad, Case, Known, Table, channels_first, phases


def channels_of(phase, count, channels, order):
    if order == "CRD":
        return slice(phase, None, count)
    return slice(phase * channels, (phase + 1) * channels)


@channels_first
def shuffle(x, factor, order="CRD"):
    factors, indices = phases(factor, x.ndim)
    channels = x.shape[1] // len(indices)
    y = np.empty((len(x), channels, *np.multiply(x.shape[2:], factors)), x.dtype)
    for phase, index in enumerate(indices):
        y[index] = x[:, channels_of(phase, len(indices), channels, order)]
    return y


@channels_first
def unshuffle(x, factor, order="CRD"):
    _, indices = phases(factor, x.ndim)
    y = np.concatenate([x[index] for index in indices], axis=1)
    for phase, index in enumerate(indices):
        y[:, channels_of(phase, len(indices), x.shape[1], order)] = x[index]
    return y


def inverted(cases):
    return [Case(shuffle(np.empty(c.shape), **c.params).shape, **c.params) for c in cases]


def of_length(n):
    return [
        *(Case((1, 2 * f, n), factor=f) for f in (2, 3, 4)),
        *(Case((1, 1, 2, n * f * f), factor=f, layout="NHWC") for f in (2, 3, 4)),
    ]


CASES = [
    Case((2, 8, 3, 5), factor=2),
    Case((2, 8, 3, 5), factor=2, order="DCR"),
    Case((1, 18, 2, 3), factor=3, layout="NCHW"),
    Case((1, 32, 2, 2), factor=4),
    Case((1, 50, 2, 2), factor=5),
    Case((1, 16, 2, 3), factor=(1, 8)),
    Case((2, 12, 2, 3), factor=(2, 3)),
    Case((2, 12, 2, 3), factor=(3, 1), order="DCR"),
    Case((2, 3, 2, 3), factor=1),
    Case((2, 6, 5), factor=3, layout="NCW"),
    Case((2, 5, 6), factor=2, layout="NWC"),
    Case((2, 2, 3, 12), factor=2, layout="NHWC"),
    Case((2, 2, 3, 12), factor=(2, 3), layout="NHWC"),
    Case((1, 2, 3, 18), factor=3, layout="NHWC", order="DCR"),
    Case((1, 2, 3, 4), factor=2, layout="NHWC"),
    Case((2, 16, 2, 1, 3), factor=2),
    Case((1, 12, 2, 2, 2), factor=(1, 2, 3), order="DCR", layout="NCDHW"),
    Case((1, 2, 2, 2, 16), factor=2, layout="NDHWC"),
]
LARGE = [
    Case((3, 12, 33, 35), factor=2),
    Case((1, 3, 20011), factor=3),
    Case((3, 19, 23, 45), factor=3, layout="NHWC"),
    Case((1, 25, 41, 43), factor=5),
    Case((1, 804, 7, 7), factor=2),
    Case((1, 5, 701, 12), factor=2, layout="NHWC"),
]
EMPTY = [Case((0, 4, 2, 2), factor=2), Case((1, 4, 0, 2), factor=2)]
EIGHT = np.arange(8).reshape(1, 8, 1, 1)

PIXEL_SHUFFLE = Table(
    "pixel_shuffle",
    shuffle,
    backward=lambda g, x, **params: unshuffle(g, **params),
    dtypes=NUMBERS,
    cases=CASES,
    of_length=of_length,
    large=LARGE,
    empty=EMPTY,
    known=[
        Known(EIGHT, np.reshape(range(8), (2, 2, 2)), factor=2),
        Known(EIGHT, np.reshape([0, 2, 4, 6, 1, 3, 5, 7], (2, 2, 2)), factor=2, order="DCR"),
    ],
    bad=[
        Bad(r"axis 1 \(the channels\) must be divisible by 4 .* got 6", (1, 6, 2, 2), factor=2),
        Bad("factor must be a positive integer, .* got '0'", (1, 4, 2, 2), factor=0),
        Bad("factor must be a positive integer, .* got '1.5'", (1, 4, 2, 2), factor=1.5),
        Bad("factor must be a positive integer, .* got 'True'", (1, 4, 2, 2), factor=True),
        Bad("one entry for each of the 2 spatial axes", (1, 8, 2, 2), factor=(2, 2, 2)),
        Bad("order must be 'CRD' or 'DCR', got 'RCD'", (1, 4, 2, 2), factor=2, order="RCD"),
        Bad("rank 3, 4 or 5", (1, 16, 1, 1, 1, 1), factor=2),
        Bad("rank 3 or more", (4, 4), factor=2),
    ],
)

PIXEL_UNSHUFFLE = Table(
    "pixel_unshuffle",
    unshuffle,
    backward=lambda g, x, **params: shuffle(g, **params),
    dtypes=NUMBERS,
    cases=inverted(CASES),
    of_length=lambda n: inverted(of_length(n)),
    large=inverted(LARGE),
    empty=inverted(EMPTY),
    bad=[Bad("axis 3 must be divisible by 2 .* got 5", (1, 1, 4, 5), factor=2)],
)
