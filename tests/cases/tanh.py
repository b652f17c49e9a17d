import numpy as np

from cases.table import (
    INF,
    NAN,
    Bad,
    Case,
    Known,
    Table,
    elementwise_shapes,
    epsilon,
    storage_error,
)


def slope_slack(g, x, dtype, grad="exact"):
    """The slope comes from the stored output, whose error it magnifies where that is near 1."""
    y = np.abs(np.tanh(x))
    error = 3 * epsilon(dtype) * y + storage_error(y, dtype)
    return 0 if grad == "ste" else np.abs(g) * (2 * y + error) * error


TANH = Table(
    "tanh",
    forward=lambda x, **_: np.tanh(x),
    backward=lambda g, x, grad="exact": g if grad == "ste" else g * (1 - np.tanh(x) ** 2),
    backward_slack=slope_slack,
    ulps=4,
    cases=[Case((2, 3, 5)), Case((37,), grad="ste"), Case((1,)), Case((2, 1, 2, 1, 2, 3, 2))],
    known=[
        Known([0.1], [np.tanh(0.1)], dtype="float64"),
        Known([-INF, -30, 0, 1e-30, 30, INF, NAN], [-1, -1, 0, 1e-30, 1, 1, NAN]),
        Known([0, INF], gradient=[1, 0]),
    ],
    bad=[
        Bad("grad must be 'exact' or 'ste', got 'soft'", (3,), grad="soft"),
        Bad("dtype must be one of float16, float32, float64, got int32", (3,), "int32"),
    ],
    **elementwise_shapes(),
)
