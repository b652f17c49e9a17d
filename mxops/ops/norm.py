"""L1 and L2 norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, ClassVar

from mxops._core import Launch, Parameters, Reduction, Shape, Tensor
from mxops._core.gradients import derive
from mxops._core.parameters import Axes, one_of
from mxops._core.shapes import resolve_axes
from mxops._runtime.calling import Data, apply


class NormProp(Reduction, op_type="mxops_norm"):
    example: ClassVar[Parameters] = {"axis": 3, "keepdims": True}

    ord: Annotated[int, one_of(1, 2)] = 2
    axis: Axes = None

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        return resolve_axes(self.axis, shape)

    def _scaled(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x / scale, its L2 norm, and the scale. Only float64 needs one for its squares to fit."""
        axes, wide = self.reduced_axes(x.shape), x.for_sums()
        scale = wide.constant(1)
        if x.dtype == "float64":
            top = abs(x).max(axes)
            scale = (top > 0).choose((top < math.inf).choose(top, 1), 1)
            wide = x / scale
        return wide, (wide * wide).sum(axes).sqrt(), scale

    def formula(self, x: Tensor) -> Tensor:
        if self.ord == 1:
            return self.as_output(abs(x).sum(self.reduced_axes(x.shape)), x)
        _, length, scale = self._scaled(x)
        return self.as_output(length * scale, x)

    def gradient_formula(self, gradient: Tensor, x: Tensor) -> list[Tensor | None]:
        if self.ord == 1:
            return derive(self.formula(x), gradient, [x])
        scaled, length, _ = self._scaled(x)
        incoming = gradient if self.keepdims else gradient.unsqueeze(self.reduced_axes(x.shape))
        return [scaled / (length == 0).choose(1, length) * incoming.for_sums()]

    def forward_kernel(self, x: Tensor) -> Launch:
        return self.launch(f"l{self.ord}_forward", x)

    def backward_kernel(self, x: Tensor) -> Launch:
        return self.launch(f"l{self.ord}_backward", x)


def norm(
    x: Data,
    ord: int = 2,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    name: str | None = None,
) -> Data:
    """The L1 or L2 norm over `axis`, or over all axes. A result that fits never overflows.

    The gradient is ``g * sign(x)`` for L1 and ``g * x / norm`` for L2. It is 0 at zero.
    """
    return apply(NormProp, x, name=name, ord=ord, axis=axis, keepdims=keepdims)
