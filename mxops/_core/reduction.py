"""What the operators that reduce over axes share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import ClassVar

from mxops._core.launch import Launch
from mxops._core.operator import Operator, Parameters
from mxops._core.parameters import Flag
from mxops._core.shapes import replace, without
from mxops._core.specs import Shape
from mxops._core.tensor import Tensor


def merge_axes(shape: Shape, axes: Sequence[int]) -> list[tuple[int, bool]]:
    """(extent, is reduced), with neighbours of a kind merged and extents of 1 left out."""
    marked = [(extent, axis in axes) for axis, extent in enumerate(shape) if extent != 1]
    runs = groupby(marked, key=lambda pair: pair[1])
    return [(math.prod(n for n, _ in run), reduced) for reduced, run in runs] or [(1, False)]


def grouping(shape: Shape, axes: Sequence[int]) -> list[int]:
    """The integers of a Grouping in cpp/kernels/slices.h."""
    return [int(number) for pair in merge_axes(shape, axes) for number in pair]


class Reduction(Operator):
    example: ClassVar[Parameters] = {"keepdims": True}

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

    def launch(self, kernel: str, x: Tensor, **arguments: float) -> Launch:
        return Launch(
            kernel, {"grouping": grouping(x.shape, self.reduced_axes(x.shape)), **arguments}
        )

    def as_output(self, reduced: Tensor, x: Tensor) -> Tensor:
        reduced = reduced.cast(x.dtype)
        if self.broadcast:
            return reduced.broadcast_like(x)
        return reduced if self.keepdims else reduced.squeeze(self.reduced_axes(x.shape))
