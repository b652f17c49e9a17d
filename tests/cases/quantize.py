import numpy as np

from cases.table import INF, NAN, Bad, Case, Known, Table, elementwise_shapes, epsilon


def q(v, bits):
    return np.rint(v * (2**bits - 1)) / (2**bits - 1)


def step_near_ties(v, dtype, bits):
    """Within rounding error of a tie, but not on it, either neighbouring level is right."""
    steps = 2**bits - 1
    reach = 4 * steps * epsilon(dtype)
    distance = np.abs(v * steps % 1 - 0.5)
    return np.where((distance < reach) & (v != 0.5) & (bits != 32), 1 / steps, 0)


def sign(x):
    return np.where(x == 0, 1, np.sign(x))


def weight_axes(w, per):
    return tuple(range(per == "filter", w.ndim))


def tanh_range(w, per):
    top = np.abs(np.tanh(w)).max(weight_axes(w, per), keepdims=True, initial=0)
    return np.where(top == 0, 1, top)


def unit_weight(w, per):
    return np.tanh(w) / (2 * tanh_range(w, per)) + 0.5


def weight_forward(w, bits, per="tensor"):
    if bits == 1 and w.size:
        return sign(w) * np.abs(w).mean(weight_axes(w, per), keepdims=True)
    steps = 2**bits - 1
    return w if bits == 32 else (2 * np.rint(unit_weight(w, per) * steps) - steps) / steps


def weight_backward(g, w, bits, per="tensor"):
    return g if bits in (1, 32) else g * (1 - np.tanh(w) ** 2) / tanh_range(w, per)


def weight_backward_slack(g, w, dtype, bits, per="tensor"):
    """1 - tanh(w)**2 magnifies the error of tanh where that is near 1."""
    error = 6 * epsilon(dtype) * np.tanh(w) ** 2
    return 0 if bits in (1, 32) else np.abs(g) * error / tanh_range(w, per)


def sample_range(g):
    return np.abs(g).max(tuple(range(1, g.ndim)), keepdims=True, initial=0)


def gradient_backward(g, x, bits):
    """The expected value. A sample whose range is not finite has no levels."""
    return np.where(np.isfinite(sample_range(g)) | (bits == 32), g, NAN)


def nearest_level(found, g, times, bits):
    """Each draw is one of the two levels around g, or also the next if g is all but on one."""
    top, steps = sample_range(g), 2**bits - 1
    if bits == 32:
        return g
    position, drawn = ((each / top + 1) / 2 * steps for each in (g, found))
    reach = 4 * steps * epsilon(np.float32)
    low, high = (
        np.clip(x, 0, steps) for x in (np.floor(position - reach), np.ceil(position + reach))
    )
    level = np.clip(np.rint(drawn * times) / times, low, high)
    return np.where(top == 0, 0, top * (2 * level - steps) / steps)


def only_at_full_precision(bits=None, **_):
    return bits == 32


BAD_BITS = [
    Bad(f"bits must be an integer from 1 to 16, or 32 .*, got '{bits}'", (3,), bits=bits)
    for bits in (0, 17, 64, 2.5, None)
]
MATRIX = np.random.default_rng(0).normal(size=(256, 512))

SIGN = Table(
    "sign",
    sign,
    backward=lambda g, x: np.where(np.abs(x) <= 1, g, 0),
    is_derivative=only_at_full_precision,
    cases=[Case((2, 3, 5)), Case((77,))],
    known=[
        Known([-1, 0, 1], [-1, 1, 1], [1, 1, 1]),
        Known([-0.0, -1e-40, -INF, 1.5, NAN], [1, -1, -1, 1, NAN], [1, 1, 0, 0, 0]),
    ],
    bad=[Bad("dtype must be one of .*, got int8", (3,), "int8")],
    **elementwise_shapes(),
)

QUANTIZE_ACTIVATION = Table(
    "quantize_activation",
    forward=lambda x, bits: x if bits == 32 else q(np.clip(x, 0, 1), bits),
    backward=lambda g, x, bits: np.where((bits == 32) | (x >= 0) & (x <= 1), g, 0),
    forward_slack=lambda x, dtype, bits: step_near_ties(np.clip(x, 0, 1), dtype, bits),
    is_derivative=only_at_full_precision,
    ulps=1,
    cases=[Case((2, 3, 17), bits=bits) for bits in (2, 1, 4, 8, 16, 32)],
    known=[
        Known([-1, 0, 0.2, 0.5, 1, 2], [0, 0, 1 / 3, 2 / 3, 1, 1], [0, 1, 1, 1, 1, 0], bits=2),
        Known([0.5, 0.51, NAN], [0, 1, NAN], bits=1),
        Known([1, 0.5], [1, 0.5], dtype="float16", bits=16),
    ],
    bad=BAD_BITS,
    **elementwise_shapes(bits=3),
)

QUANTIZE_WEIGHT = Table(
    "quantize_weight",
    weight_forward,
    weight_backward,
    forward_slack=lambda w, dtype, bits, per="tensor": (
        2 * step_near_ties(unit_weight(w, per), dtype, bits) * (bits != 1)
    ),
    is_derivative=only_at_full_precision,
    backward_slack=weight_backward_slack,
    ulps=8,
    cases=[
        *(Case((4, 3, 5), bits=bits) for bits in (2, 1, 8, 16, 32)),
        *(Case((4, 3, 5), bits=bits, per="filter") for bits in (1, 3)),
        Case((9,), bits=1, per="filter"),
    ],
    of_length=lambda n: [Case((n,), bits=2), Case((2, n), bits=1, per="filter")],
    large=[
        Case((7, 10007), bits=1),
        Case((7, 10007), bits=4),
        Case((3, 20011), bits=2, per="filter"),
    ],
    empty=[Case((0, 3), bits=2), Case((3, 0), bits=1, per="filter")],
    known=[
        Known([0.5, -1, 2], [1 / 3, -1, 1], [0.8157938, 0.4356456, 0.0732871], bits=2),
        Known([0.5, -1, 0], [0.5, -0.5, 0.5], [1, 1, 1], bits=1),
        Known([0, 0], [0, 0], [1, 1], bits=1),
        Known([0, 0], [1 / 3, 1 / 3], [1, 1], bits=2),
        Known([[0, 0], [-INF, 1e-3]], [[1 / 3] * 2, [-1, 1 / 3]], bits=2, per="filter"),
        Known([-1e-30, -1e-6, 0.8047, 0.8048, 30], [1 / 3, -1 / 3, 1 / 3, 1, 1], bits=2),
        Known([6e4, -6e4], [6e4, -6e4], dtype="float16", bits=1),
        Known(MATRIX, sign(MATRIX) * np.abs(MATRIX).mean(), bits=1),
    ],
    bad=[*BAD_BITS, Bad("per must be 'tensor' or 'filter', got 'row'", (3,), bits=2, per="row")],
)

QUANTIZE_GRADIENT = Table(
    "quantize_gradient",
    forward=lambda x, bits: x,
    backward=gradient_backward,
    nearest_gradient=nearest_level,
    is_derivative=only_at_full_precision,
    ulps=4,
    cases=[*(Case((4, 3, 5), bits=bits) for bits in (8, 1, 16, 32)), Case((9,), bits=4)],
    of_length=lambda n: [Case((2, n), bits=12)],
    large=[Case((3, 20011), bits=8)],
    empty=[Case((0, 3), bits=2), Case((3, 0), bits=2)],
    bad=BAD_BITS,
)
