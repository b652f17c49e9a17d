import numpy as np

from cases.table import Bad, Case, Table, epsilon


def backward(g, a, b, axis=-1):
    """The product is linear in each factor, so unit vectors give the Jacobian."""
    g, a, b = (np.moveaxis(x, axis, -1) for x in (g, a, b))
    by_a = [(g * np.cross(unit, b)).sum(-1) for unit in np.eye(3)]
    by_b = [(g * np.cross(a, unit)).sum(-1) for unit in np.eye(3)]
    return np.stack(by_a, axis), np.stack(by_b, axis)


def cancellation(a, b, dtype, axis=-1):
    """Each component is the difference of two rounded products."""
    products = (np.roll(a, shift, axis) * np.roll(b, -shift, axis) for shift in (1, -1))
    return epsilon(dtype) * sum(map(np.abs, products))


CROSS = Table(
    "cross",
    forward=lambda a, b, axis=-1: np.cross(a, b, axis=axis),
    backward=backward,
    inputs=2,
    forward_slack=cancellation,
    backward_slack=lambda g, a, b, **params: tuple(cancellation(g, x, **params) for x in (b, a)),
    ulps=1,
    cases=[
        Case((2, 5, 3)),
        Case((3,)),
        Case((3, 7), axis=0),
        Case((2, 3, 2, 5), axis=-3),
        Case((2, 1, 2, 3, 1, 2, 2), axis=3),
    ],
    of_length=lambda n: [Case((n, 3)), Case((2, 3, n), axis=1)],
    large=[Case((20011, 3)), Case((5, 3, 4001), axis=1)],
    empty=[Case((0, 3)), Case((3, 0), axis=0)],
    bad=[
        Bad(r"axis -1 must have extent 3, got shape \(3, 2\)", (3, 2)),
        Bad("axis must be from -1 to 0", (3,), axis=1),
        Bad("axis must be an integer, got 'None'", (3,), axis=None),
    ],
)
