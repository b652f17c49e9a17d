"""Nearest-neighbour upsampling."""

from __future__ import annotations

import math
from collections.abc import Sequence

from mxops._core import Data, Launch, Rearrangement, Saved, Shape, Tensor, apply
from mxops._core.parameters import Factors
from mxops._core.reduction import grouping, merge_axes

# The sums that the kernel sum_windows takes: short enough for the dtype's own precision.
MAX_WINDOW = 4
MAX_WINDOW_TERMS = 64


class UpsampleProp(Rearrangement, op_type="mxops_upsample"):
    packs = False

    factor: Factors

    def packed_parts(self, offsets: list[str]) -> dict[str, list[str]]:
        return {}

    def _copies(self, shape: Shape) -> tuple[Shape, list[int]]:
        """A view of the output, and the axes in it that run over the copies of an element."""
        tiling = self.tiling(shape)
        axes = [axis.position + 1 + i for i, axis in enumerate(tiling.spatial)]
        return tiling.split_shape(tiling.space), axes

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        view, axes = self._copies(shape)
        extents, reduced = zip(*merge_axes(view, axes))
        terms = math.prod(view[axis] for axis in axes)
        if reduced[-1] and extents[-1] <= MAX_WINDOW and terms <= MAX_WINDOW_TERMS:
            outer = [axis for axis, is_reduced in enumerate(reduced[:-1]) if is_reduced]
            return Launch("sum_windows", [extents[-1], *grouping(extents, outer)])
        return Launch("sum", [False, *grouping(view, axes)])

    def forward_formula(self, x: Tensor) -> Tensor:
        for axis in self.tiling(x.shape).spatial:
            x = x.repeat(axis.position, axis.factor)
        return x

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        view, axes = self._copies(saved.shape)
        return gradient.reshape(view).sum(axes).reshape(saved.shape)


def upsample(
    x: Data, factor: int | Sequence[int], layout: str | None = None, name: str | None = None
) -> Data:
    """Repeats each element along 1 to 3 spatial axes, by one factor or one per axis.

    The gradient of an element is the sum over its copies.
    """
    return apply(UpsampleProp, x, name=name, factor=factor, layout=layout)
