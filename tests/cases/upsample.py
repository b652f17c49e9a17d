import numpy as np

from cases.table import NUMBERS, Bad, Case, Known, Table, channels_first, epsilon, phases


@channels_first
def forward(x, factor):
    factors, indices = phases(factor, x.ndim)
    y = np.empty((*x.shape[:2], *np.multiply(x.shape[2:], factors)), x.dtype)
    for index in indices:
        y[index] = x
    return y


@channels_first
def backward(g, x, factor):
    return sum(g[index] for index in phases(factor, x.ndim)[1])


UPSAMPLE = Table(
    "upsample",
    forward,
    backward,
    dtypes=NUMBERS,
    backward_slack=lambda g, x, dtype, **params: (
        2 * epsilon(dtype) * backward(np.abs(g), x, **params)  # The terms may cancel.
    ),
    ulps=1,
    cases=[
        Case((2, 3, 3, 5), factor=2),
        Case((2, 3, 3, 5), factor=(2, 3)),
        Case((1, 2, 3, 5), factor=(3, 1), layout="NCHW"),
        Case((1, 2, 2, 3), factor=4),
        Case((1, 2, 2, 3), factor=5),
        Case((1, 2, 2, 3), factor=1),
        Case((2, 3, 1, 1), factor=2),
        Case((1, 1, 1), factor=3),
        Case((2, 3, 5), factor=3),
        Case((2, 5, 3), factor=2, layout="NWC"),
        Case((2, 2, 3, 4), factor=(2, 3), layout="NHWC"),
        Case((1, 1, 2, 2), factor=9, layout="NHWC"),
        Case((2, 2, 3, 1), factor=2, layout="NHWC"),
        Case((2, 2, 2, 3, 2), factor=(2, 1, 3)),
        Case((1, 2, 2, 2, 3), factor=2, layout="NDHWC"),
    ],
    of_length=lambda n: [
        *(Case((1, 2, 2, n), factor=f) for f in (2, 3, 4)),
        Case((1, 2, n), factor=2, layout="NWC"),
    ],
    large=[
        Case((3, 5, 33, 35), factor=2),
        Case((1, 1, 20011), factor=3),
        Case((3, 70, 7, 7), factor=2),
        Case((2, 3, 2200), factor=3, layout="NWC"),
    ],
    empty=[Case((0, 1, 2), factor=2), Case((1, 1, 0, 2), factor=2)],
    known=[
        Known([[[[1, 2]]]], [[1, 1, 1, 2, 2, 2]] * 2, 6, factor=(2, 3)),
        Known([[[[1]]]], 1, 4096, "float16", factor=64),
    ],
    bad=[
        Bad("factor must be a positive integer, .* got '-2'", (1, 1, 2), factor=-2),
        Bad(r"shape \(1, 1, 65536, 32768\) is too large", (1, 1, 2, 1), factor=2**15),
    ],
)
