"""The hyperbolic tangent."""

from __future__ import annotations

from mxops._core import OUTPUT, Data, Launch, Operator, Saved, Shape, Tensor, apply, elementwise
from mxops._core.parameters import Grad


def tanh_slope(y: Tensor) -> Tensor:
    """The derivative from the value. The factors are exact near ±1, where 1 - y² isn't."""
    return (1 - y) * (y + 1)


class TanhProp(Operator, op_type="mxops_tanh"):
    saves = (OUTPUT,)

    grad: Grad = "exact"

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return elementwise("tanh_forward", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return elementwise("tanh_backward", shape)

    def forward_formula(self, x: Tensor) -> Tensor:
        return x.tanh()

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        return gradient.for_arithmetic() * tanh_slope(saved[OUTPUT].for_arithmetic())


def tanh(x: Data, grad: str = "exact", name: str | None = None) -> Data:
    """The hyperbolic tangent: within 3 ULP, odd, and never beyond ±1.

    The exact gradient is ``g * (1 - tanh(x)**2)``. With ``grad="ste"`` it is ``g``.
    """
    return apply(TanhProp, x, name=name, grad=grad)
