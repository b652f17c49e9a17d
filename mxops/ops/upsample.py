"""Nearest-neighbour upsampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar

from mxops._core import FLOATS, Launch, Parameters, Rearrangement, Tensor
from mxops._core.parameters import Factors
from mxops._core.reduction import grouping, merge_axes
from mxops._runtime.calling import Data, apply

# The sums that the kernel sum_windows takes: short enough for the dtype's own precision.
MAX_WINDOW = 4
MAX_WINDOW_TERMS = 64


class UpsampleProp(Rearrangement, op_type="mxops_upsample"):
    packs = False
    example: ClassVar[Parameters] = {"factor": 2}

    factor: Factors

    def packed_parts(self, offsets: list[str]) -> dict[str, list[str]]:
        return {}

    def formula(self, x: Tensor) -> Tensor:
        for axis in self.tiling(x.shape).spatial:
            x = x.repeat(axis.position, axis.factor)
        return x

    def backward_kernel(self, x: Tensor) -> Launch:
        # A view of the output, and the axes in it that run over the copies of an element.
        tiling = self.tiling(x.shape)
        view = tiling.split_shape(tiling.space)
        axes = [axis.position + 1 + i for i, axis in enumerate(tiling.spatial)]
        extents, reduced = zip(*merge_axes(view, axes))
        terms = math.prod(view[axis] for axis in axes)
        window = extents[-1] if reduced[-1] else 1
        if x.dtype in FLOATS and window <= MAX_WINDOW and terms <= MAX_WINDOW_TERMS:
            outer = [axis for axis, is_reduced in enumerate(reduced[:-1]) if is_reduced]
            return Launch("sum_windows", {"grouping": grouping(extents, outer), "window": window})
        return Launch("sum", {"grouping": grouping(view, axes)})


def upsample(
    x: Data, factor: int | Sequence[int], layout: str | None = None, name: str | None = None
) -> Data:
    """Repeats each element along 1 to 3 spatial axes, by one factor or one per axis.

    The gradient of an element is the sum over its copies.
    """
    return apply(UpsampleProp, x, name=name, factor=factor, layout=layout)
