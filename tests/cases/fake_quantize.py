import numpy as np

from cases.table import INF, NAN, Bad, Case, Known, Table, epsilon


def shared_axes(x, axis):
    return tuple(a for a in range(x.ndim) if axis is None or a != axis % x.ndim)


def steps(random, x, bits=None, signed=False, axis=None, zero_point=0):
    """Few significant bits, so that ties and bounds are hit exactly."""
    count = x.shape[axis] if isinstance(axis, int) and -x.ndim <= axis < x.ndim else 1
    return [random.choice([0.5, 0.25, 0.375, 0.03125], count).astype(x.dtype)]


def levels(x, step, bits, signed=False, axis=None, zero_point=0):
    """x in steps, whether that is within the range, its level, and the step as it broadcasts."""
    step = np.where(step > 0, step, NAN)
    step = step[0] if axis is None else np.expand_dims(step, shared_axes(x, axis))
    u = x / step
    if signed and bits == 1:
        return u, np.abs(u) <= 1, np.where(u == 0, 1, np.sign(u)), step
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
    low, high = low - zero_point, high - zero_point
    return u, (low <= u) & (u <= high), np.rint(np.clip(u, low, high)), step


def forward(x, step, **params):
    _, _, level, step = levels(x, step, **params)
    return level * step


def backward(g, x, step, **params):
    u, inside, level, _ = levels(x, step, **params)
    terms = g * np.where(inside, level - u, level)
    return np.where(inside, g, 0), np.reshape(terms.sum(shared_axes(x, params.get("axis"))), -1)


def backward_slack(g, x, step, dtype, **params):
    """The step's terms may cancel, and each has the rounding error of x / step."""
    sizes = np.abs(g) * (np.abs(levels(x, step, **params)[2]) + 1)
    return 0, epsilon(dtype) * np.reshape(sizes.sum(shared_axes(x, params.get("axis"))), -1)


FAKE_QUANTIZE = Table(
    "fake_quantize",
    forward,
    backward,
    backward_slack=backward_slack,
    inputs=2,
    other_inputs=steps,
    is_derivative=lambda **_: False,
    ulps=1,
    cases=[
        Case((2, 3, 5), bits=3, signed=True, axis=1),
        *(Case((2, 3, 17), bits=bits) for bits in (1, 2, 8, 16)),
        *(Case((2, 3, 17), bits=bits, signed=True) for bits in (1, 2, 16)),
        *(Case((2, 3, 17), bits=bits, zero_point=zero) for bits, zero in ((1, 1), (3, 2))),
        Case((4, 3, 5), bits=4, signed=True, axis=0),
        Case((4, 3, 5), bits=1, signed=True, axis=-1),
        Case((2, 1, 2, 3, 1, 2, 2), bits=2, axis=3),
    ],
    of_length=lambda n: [Case((n,), bits=2), Case((3, n), bits=3, signed=True, axis=1)],
    large=[
        Case((7, 10007), bits=4),
        Case((5, 3, 7001), bits=8, signed=True, axis=1),
        Case((9001, 7), bits=2, signed=True, axis=1),
    ],
    empty=[Case((0, 3), bits=2), Case((0, 3), bits=2, axis=1), Case((0, 3), bits=2, axis=0)],
    known=[
        Known(
            [-1, 0, 0.25, 0.75, 1.5, 1.6],
            [0, 0, 0, 1, 1.5, 1.5],
            [0, 1, 1, 1, 1, 0],
            others=[[0.5]],
            bits=2,
        ),
        Known(
            [-1.1, -1, 0.6, INF, NAN],
            [-1, -1, 0.5, 0.5, NAN],
            [0, 1, 0, 0, 0],
            others=[[0.5]],
            bits=2,
            signed=True,
        ),
        Known([-3, -0.1, 0, 2], [-2, -2, 2, 2], [0, 1, 1, 1], others=[[2]], bits=1, signed=True),
        Known(
            [1, 1, 1, 1], [1, NAN, NAN, NAN], [1, 0, 0, 0], others=[[1, 0, -1, NAN]], bits=2, axis=0
        ),
        Known([6e4], [6e4], dtype="float16", others=[[1]], bits=16),
    ],
    bad=[
        *(Bad(f"bits must be an integer from 1 to 16, got '{n}'", (3,), bits=n) for n in (0, 32)),
        Bad("zero_point must be below 4, got 4", (3,), bits=2, zero_point=4),
        Bad("zero_point needs signed=False", (3,), bits=2, signed=True, zero_point=1),
        Bad("axis must be from -1 to 0", (3,), bits=2, axis=1),
        Bad("axis must be an integer or None", (3,), bits=2, axis=(0,)),
        Bad("dtype must be one of .*, got int8", (3,), "int8", bits=2),
    ],
)


def step_and_lows(random, x, bits):
    shape = [extent if axis == 1 else 1 for axis, extent in enumerate(x.shape)]
    return [*steps(random, x), -random.integers(2 ** min(bits, 8), size=shape).astype(x.dtype)]


def forward_by_channel(x, step, lows, bits):
    return forward(x, step, bits=bits, zero_point=-lows)


def backward_by_channel(g, x, step, lows, bits):
    of_x, of_step = backward(g, x, step, bits=bits, zero_point=-lows)
    return of_x, of_step, ((g - of_x) * step).sum(shared_axes(x, 1), keepdims=True)


def slack_by_channel(g, x, step, lows, dtype, bits):
    of_lows = epsilon(dtype) * np.abs(g * step).sum(shared_axes(x, 1), keepdims=True)
    return *backward_slack(g, x, step, dtype, bits=bits, zero_point=-lows), of_lows


FAKE_QUANTIZE_CHANNELS = Table(
    "fake_quantize_channels",
    forward_by_channel,
    backward_by_channel,
    backward_slack=slack_by_channel,
    inputs=3,
    other_inputs=step_and_lows,
    is_derivative=lambda **_: False,
    ulps=1,
    cases=[
        Case((2, 3, 5), bits=3),
        *(Case((2, 3, 4, 5), bits=bits) for bits in (1, 6, 16)),
        Case((5, 19), bits=2),
        Case((2, 1, 7), bits=2),
    ],
    of_length=lambda n: [Case((3, n), bits=2), Case((2, 3, n), bits=3)],
    large=[Case((5, 3, 7001), bits=4), Case((31, 3001), bits=4), Case((3, 700, 49), bits=4)],
    empty=[Case((0, 3), bits=2), Case((2, 0, 3), bits=2)],
    known=[
        Known(
            [[[-1, 0.25, 1.6], [-2, -0.75, 0.1]]],
            [[[0, 0, 1.5], [-1.5, -1, 0]]],
            [[[0, 1, 0], [0, 1, 0]]],
            others=[[0.5], [[[0], [-3]]]],
            bits=2,
        ),
        Known([[1, 1]], [[NAN, NAN]], others=[[0], [[-1, -2]]], bits=2),
    ],
    bad=[
        Bad("bits must be an integer from 1 to 16, got '0'", (2, 3), bits=0),
        Bad("needs a batch and channels", (3,), bits=2),
    ],
)
