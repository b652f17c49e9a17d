"""The maximum over any axes."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._core import NUMBERS, OUTPUT, Data, Launch, Reduction, Saved, Shape, Tensor, apply
from mxops._core.parameters import Axes, Flag, Grad
from mxops._core.shapes import MAX_SIZE, replace, resolve_axes


class AmaxProp(Reduction, op_type="mxops_amax"):
    dtypes = NUMBERS
    saves = ("data", OUTPUT)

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

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return self.launch("amax_forward", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return self.launch("amax_backward", shape)

    def forward_formula(self, x: Tensor) -> Tensor:
        return self.as_output(x.max(self.reduced_axes(x.shape)), x)

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        x, axes = saved["data"], self.reduced_axes(saved.shape)
        y = saved[OUTPUT]
        top = y.max(axes) if self.broadcast else y.reshape(replace(x.shape, axes, 1))
        is_top = x.equals(top)
        ties = is_top.choose(1, 0).sum(axes)
        share = (self.per_group(gradient, x.shape) / ties.clip(1, MAX_SIZE)).cast(x.dtype)
        # Nothing equals a maximum of NaN, and then the whole group's gradient is NaN.
        return is_top.choose(share, top.equals(top).choose(0, top))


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
