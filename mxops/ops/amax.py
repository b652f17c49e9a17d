"""The maximum over any axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from mxops._core import NUMBERS, OUTPUT, Launch, Parameters, Reduction, Shape, Tensor
from mxops._core.parameters import Axes, Flag, Grad
from mxops._core.shapes import resolve_axes
from mxops._runtime.calling import Data, apply


class AmaxProp(Reduction, op_type="mxops_amax"):
    dtypes = NUMBERS
    saves = ("data", OUTPUT)
    example: ClassVar[Parameters] = {"axis": 3, "keepdims": True}

    axis: Axes = None
    broadcast: Flag = False
    grad: Grad = "exact"

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        axes = resolve_axes(self.axis, shape)
        for axis in axes:
            if shape[axis] == 0:
                raise ValueError(
                    f"there is no maximum over nothing: axis {axis} must not be empty, "
                    f"got shape {shape}"
                )
        return axes

    def formula(self, x: Tensor) -> Tensor:
        return self.as_output(x.max(self.reduced_axes(x.shape)), x)

    def forward_kernel(self, x: Tensor) -> Launch:
        return self.launch("amax_forward", x, broadcast=self.broadcast)

    def backward_kernel(self, x: Tensor) -> Launch:
        return self.launch("amax_backward", x, broadcast=self.broadcast)


def amax(
    x: Data,
    axis: int | Sequence[int] | None = None,
    keepdims: bool = False,
    broadcast: bool = False,
    grad: str = "exact",
    name: str | None = None,
) -> Data:
    """The maximum over `axis`, or over all axes. ``broadcast=True`` keeps the input's shape.

    The exact gradient goes to the maximum, and tied maxima share it equally. ``grad="ste"`` passes
    ``g`` through, and needs an output of the input's shape.
    """
    return apply(
        AmaxProp, x, name=name, axis=axis, keepdims=keepdims, broadcast=broadcast, grad=grad
    )
