"""The mean of each channel of each sample."""

from __future__ import annotations

import math

from mxops._core import Data, Launch, Reduction, Saved, Shape, Tensor, apply
from mxops._core.parameters import Flag, Grad, Layout
from mxops._core.shapes import spatial_axes


class ChannelMeanProp(Reduction, op_type="mxops_channel_mean"):
    value_of_nothing = math.nan

    broadcast: Flag = False
    layout: Layout = None
    grad: Grad = "exact"

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        return spatial_axes(self.layout, shape)

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return self.launch("mean_forward", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        # A broadcast mean is a projection, so it is its own gradient.
        return self.launch("mean_forward" if self.broadcast else "mean_backward", shape)

    def forward_formula(self, x: Tensor) -> Tensor:
        return self.as_output(x.mean(self.reduced_axes(x.shape)), x)

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        if self.broadcast:
            return self.forward_formula(gradient)
        count = math.prod(saved.shape[axis] for axis in self.reduced_axes(saved.shape))
        share = self.per_group(gradient, saved.shape) / count
        return share.cast(gradient.dtype).broadcast_to(saved.shape)


def channel_mean(
    x: Data,
    keepdims: bool = False,
    broadcast: bool = False,
    layout: str | None = None,
    grad: str = "exact",
    name: str | None = None,
) -> Data:
    """The mean over all spatial axes, per sample and channel, accumulated in float64.

    ``broadcast=True`` keeps the input's shape. The exact gradient spreads ``g`` evenly over the
    map. ``grad="ste"`` passes ``g`` through, and needs an output of the input's shape.
    """
    return apply(
        ChannelMeanProp,
        x,
        name=name,
        keepdims=keepdims,
        broadcast=broadcast,
        layout=layout,
        grad=grad,
    )
