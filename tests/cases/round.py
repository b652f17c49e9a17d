import numpy as np

from cases.table import INF, NAN, NUMBERS, Bad, Case, Known, Table, elementwise_shapes


def forward(x, ties="even", **_):
    if x.dtype.kind != "f":
        return x
    return np.rint(x) if ties == "even" else np.trunc(x + np.copysign(0.5, x))


ROUND = Table(
    "round",
    forward,
    backward=lambda g, x, grad="ste", **_: g if grad == "ste" else np.zeros_like(g),
    is_derivative=lambda grad="ste", **_: grad == "exact",
    dtypes=NUMBERS,
    cases=[Case((2, 3, 5)), Case((77,), ties="away"), Case((37,), grad="exact")],
    known=[
        Known([0.5, 1.5, 2.5, -2.5], [0, 2, 2, -2], [1, 1, 1, 1]),
        Known([0.5, 1.5, 2.5, -2.5], [1, 2, 3, -3], ties="away"),
        Known([0.49999997, 2**23 + 1, 3e38], [0, 2**23 + 1, 3e38], ties="away"),
        Known([2**23 - 1.5, 2**23 + 1, -INF, NAN], [2**23 - 2, 2**23 + 1, -INF, NAN]),
        Known([2**51 + 0.5, 2**52 + 1], [2**51, 2**52 + 1], dtype="float64"),
        Known([2**51 + 0.5, 0.49999999999999994], [2**51 + 1, 0], dtype="float64", ties="away"),
        Known([1022.5, 1023.5, 65504], [1022, 1024, 65504], dtype="float16"),
    ],
    bad=[Bad("ties must be 'even' or 'away', got 'up'", (3,), ties="up")],
    **elementwise_shapes(),
)
