"""The mean of each channel of each sample."""

from __future__ import annotations

import math

from mxops._core import Launch, Reduction, Shape, Tensor
from mxops._core.parameters import Flag, Grad, Layout
from mxops._core.shapes import spatial_axes
from mxops._runtime.calling import Data, apply


class ChannelMeanProp(Reduction, op_type="mxops_channel_mean"):
    saves = ()
    value_of_nothing = math.nan

    broadcast: Flag = False
    layout: Layout = None
    grad: Grad = "exact"

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        return spatial_axes(self.layout, shape)

    def formula(self, x: Tensor) -> Tensor:
        return self.as_output(x.mean(self.reduced_axes(x.shape)), x)

    def forward_kernel(self, x: Tensor) -> Launch:
        return self.launch("mean_forward", x, broadcast=self.broadcast)

    def backward_kernel(self, x: Tensor) -> Launch:
        # A broadcast mean is a projection, so it is its own gradient.
        return self.forward_kernel(x) if self.broadcast else self.launch("mean_backward", x)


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
