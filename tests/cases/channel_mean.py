import numpy as np

from cases.table import INF, NAN, Bad, Case, Known, Table, spread

SUM_ERROR = np.finfo(float).eps


def spatial(x, layout):
    last = layout is not None and layout.endswith("C")
    axes = tuple(range(1, x.ndim - 1) if last else range(2, x.ndim))
    return axes, np.prod([x.shape[axis] for axis in axes])


def forward(x, keepdims=False, broadcast=False, layout=None, **_):
    axes, count = spatial(x, layout)
    mean = x.sum(axes, keepdims=keepdims or broadcast) / count
    return np.broadcast_to(mean, x.shape) if broadcast else mean


def backward(g, x, layout=None, grad="exact", **_):
    axes, count = spatial(x, layout)
    return g if grad == "ste" else np.broadcast_to(spread(g, x, axes) / count, x.shape)


CHANNEL_MEAN = Table(
    "channel_mean",
    forward,
    backward,
    # The sums are in float64, and their terms may cancel.
    forward_slack=lambda x, dtype, **params: SUM_ERROR * forward(np.abs(x), **params),
    backward_slack=lambda g, x, dtype, **params: SUM_ERROR * backward(np.abs(g), x, **params),
    ulps=4,
    cases=[
        Case((2, 3, 4, 5)),
        Case((2, 3, 7, 7), keepdims=True, layout="NCHW"),
        Case((2, 3, 4, 5), broadcast=True),
        Case((2, 3, 4, 5), broadcast=True, grad="ste"),
        Case((2, 3, 5), layout="NCW"),
        Case((2, 5, 3), layout="NWC", broadcast=True),
        Case((2, 4, 5, 3), layout="NHWC"),
        Case((2, 3, 2, 3, 4), layout="NCDHW"),
        Case((2, 2, 3, 4, 3), layout="NDHWC", keepdims=True),
        Case((2, 3, 1, 1)),
        Case((2, 2, 2, 1, 2, 3)),
    ],
    of_length=lambda n: [Case((2, 2, n), broadcast=True), Case((2, 6, n), layout="NWC")],
    large=[
        Case((1, 1, 301, 307), broadcast=True),
        Case((1, 101, 103, 5), layout="NHWC", broadcast=True),
        Case((8, 99, 7, 7)),
        Case((3, 19, 601), broadcast=True),
        Case((2, 9, 2200), layout="NWC"),
    ],
    empty=[Case((0, 3, 4)), Case((2, 3, 0)), Case((2, 0, 3), layout="NWC", broadcast=True)],
    known=[
        Known(np.full((1, 1, 32, 32), 100), 100, 1 / 1024, "float16"),
        Known(np.full((1, 32, 32, 2), 6e4), 6e4, dtype="float16", layout="NHWC"),
        Known(np.full((1, 1, 9), 3e38), 3e38),
        Known(np.full((1, 1, 8), 1.5e308), 1.5e308, dtype="float64"),
        Known(np.full((1, 8, 2), 1.5e308), 1.5e308, dtype="float64", layout="NWC"),
        Known(np.full((1, 1, 2**22), 0.1), 0.1),
        Known(np.full((1, 2**21, 2), 0.1), 0.1, layout="NWC"),
        Known(np.full((1, 1, 4096), 0.1), 0.1, dtype="float64"),
        Known(np.full((1, 1, 2**21), 0.1), 0.1, dtype="float64"),
        Known(np.full((1, 2**20, 2), 0.1), 0.1, dtype="float64", layout="NWC"),
        Known([[[1, INF], [INF, -INF], [NAN, 1]]], [[INF, NAN, NAN]]),
    ],
    bad=[
        Bad(r"rank 3 or more .*, got shape \(2, 3\)", (2, 3)),
        Bad(
            r"layout NHWC needs an input of rank 4, got shape \(2, 3, 4\)", (2, 3, 4), layout="NHWC"
        ),
        Bad("layout must be 'NCW', .* or None, got 'CHW'", (2, 3, 4), layout="CHW"),
        Bad("grad='ste' needs an output of the input's shape", (2, 3, 4), grad="ste"),
        Bad("dtype must be one of .*, got uint8", (2, 3, 4), "uint8"),
    ],
)
