"""What the operators that reduce over axes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

from mxops._core.operator import Operator
from mxops._core.parameters import Flag
from mxops._core.shapes import replace, without
from mxops._core.tensor import Tensor
from mxops._runtime.protocol import Launch, Shape


def merge_axes(shape: Shape, axes: Sequence[int]) -> list[tuple[int, bool]]:
    """(extent, is reduced), with neighbours of a kind merged and extents of 1 left out."""
    marked = [(extent, axis in axes) for axis, extent in enumerate(shape) if extent != 1]
    runs = groupby(marked, key=lambda pair: pair[1])
    return [(math.prod(n for n, _ in run), reduced) for reduced, run in runs] or [(1, False)]


def grouping(shape: Shape, axes: Sequence[int]) -> list[int]:
    """The integers of a Grouping in cpp/kernels/slices.h."""
    merged = merge_axes(shape, axes)
    return [len(merged), *(int(number) for pair in merged for number in pair)]


class Reduction(Operator):
    keepdims: Flag = False
    broadcast = False

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        raise NotImplementedError

    def output_shape(self, shape: Shape) -> Shape:
        axes = self.reduced_axes(shape)
        if self.broadcast:
            return shape
        return replace(shape, axes, 1) if self.keepdims else without(shape, axes)

    @property
    def keeps_shape(self) -> bool:
        return self.broadcast

    def launch(self, kernel: str, shape: Shape) -> Launch:
        return Launch(kernel, [self.broadcast, *grouping(shape, self.reduced_axes(shape))])

    def as_output(self, reduced: Tensor, x: Tensor) -> Tensor:
        reduced = reduced.cast(x.dtype)
        if self.broadcast:
            return reduced.broadcast_like(x)
        return reduced if self.keepdims else reduced.squeeze(self.reduced_axes(x.shape))

    def per_group(self, gradient: Tensor, shape: Shape) -> Tensor:
        """The gradient that reaches each reduced value, widened and with all axes kept."""
        axes = self.reduced_axes(shape)
        if self.broadcast:
            return gradient.sum(axes)
        return gradient.for_sums().reshape(replace(shape, axes, 1))
