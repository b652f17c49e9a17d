"""Rounding to whole numbers."""

from __future__ import annotations

from typing import Annotated

from mxops._core import NUMBERS, Launch, Operator, Tensor, elementwise
from mxops._core.parameters import Grad, one_of
from mxops._runtime.calling import Data, apply


class RoundProp(Operator, op_type="mxops_round"):
    dtypes = NUMBERS
    saves = ()

    ties: Annotated[str, one_of("even", "away")] = "even"
    grad: Grad = "ste"

    def formula(self, x: Tensor) -> Tensor:
        return x.for_arithmetic().round(self.ties) if x.is_float else x.detach()

    def forward_kernel(self, x: Tensor) -> Launch:
        return elementwise(f"round_{self.ties}" if x.is_float else "copy", x.shape)

    def backward_kernel(self, x: Tensor) -> Launch:
        return elementwise("fill", x.shape, value=0)


def round(x: Data, ties: str = "even", grad: str = "ste", name: str | None = None) -> Data:
    """Rounds to the nearest whole number.

    Halves go to the even neighbour as in NumPy, or with ``ties="away"`` away from zero as in
    ``mx.nd.round``. The gradient is ``g``, straight through. With ``grad="exact"`` it is 0.
    """
    return apply(RoundProp, x, name=name, ties=ties, grad=grad)
