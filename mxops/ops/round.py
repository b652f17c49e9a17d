"""Rounding to whole numbers."""

from __future__ import annotations

from typing import Annotated

from mxops._core import NUMBERS, Data, Launch, Operator, Saved, Shape, Tensor, apply, elementwise
from mxops._core.parameters import Grad, one_of


class RoundProp(Operator, op_type="mxops_round"):
    dtypes = NUMBERS

    ties: Annotated[str, one_of("even", "away")] = "even"
    grad: Grad = "ste"

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return elementwise(f"round_{self.ties}" if dtype.startswith("float") else "copy", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return elementwise("fill", shape, 0)

    def forward_formula(self, x: Tensor) -> Tensor:
        return x.for_arithmetic().round(self.ties) if x.dtype.startswith("float") else x

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        return gradient.constant(0).broadcast_like(gradient)


def round(x: Data, ties: str = "even", grad: str = "ste", name: str | None = None) -> Data:
    """Rounds to the nearest whole number.

    Halves go to the even neighbour as in NumPy, or with ``ties="away"`` away from zero as in
    ``mx.nd.round``. The gradient is ``g``, straight through. With ``grad="exact"`` it is 0.
    """
    return apply(RoundProp, x, name=name, ties=ties, grad=grad)
