"""The hyperbolic tangent."""

from __future__ import annotations

from mxops._core import OUTPUT, Launch, Operator, Tensor, elementwise
from mxops._core.parameters import Grad
from mxops._runtime.calling import Data, apply


class TanhProp(Operator, op_type="mxops_tanh"):
    saves = (OUTPUT,)

    grad: Grad = "exact"

    def formula(self, x: Tensor) -> Tensor:
        return x.for_arithmetic().tanh()

    def forward_kernel(self, x: Tensor) -> Launch:
        return elementwise("tanh_forward", x.shape)

    def backward_kernel(self, x: Tensor) -> Launch:
        return elementwise("tanh_backward", x.shape)


def tanh(x: Data, grad: str = "exact", name: str | None = None) -> Data:
    """The hyperbolic tangent: within 3 ULP, odd, and never beyond ±1.

    The exact gradient is ``g * (1 - tanh(x)**2)``. With ``grad="ste"`` it is ``g``.
    """
    return apply(TanhProp, x, name=name, grad=grad)
