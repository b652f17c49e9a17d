"""Plans the loop of cpp/kernels/broadcast.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby

from mxops._core.launch import Arguments, Launch
from mxops._core.reduction import grouping
from mxops._core.shapes import broadcast_shape
from mxops._core.specs import Shape

TILE = 1024
TO_OUTPUT, TO_TERMS, TO_SUM_PER_TILE = range(3)


class Broadcast:
    """The shapes' axes, with neighbours merged where the same inputs run along them."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        whole = broadcast_shape(*shapes)
        padded = [(1,) * (len(whole) - len(shape)) + shape for shape in shapes]
        axes = [axis for axis, extent in enumerate(whole) if extent != 1]
        runs = groupby(axes, key=lambda axis: [shape[axis] != 1 for shape in padded])
        merged = [(math.prod(whole[axis] for axis in run), varying) for varying, run in runs]
        merged = merged or [(1, [True] * len(shapes))]
        self.extents = tuple(extent for extent, _ in merged)
        self.shapes = [
            tuple(extent if varying[place] else 1 for extent, varying in merged)
            for place in range(len(shapes))
        ]

    def arguments(self, routes: Sequence[int] = (TO_OUTPUT, 0)) -> Arguments:
        strides = [
            math.prod(shape[axis + 1 :]) * (extent == self.extents[axis])
            for shape in self.shapes
            for axis, extent in enumerate(shape)
        ]
        return {"extents": self.extents, "strides": strides, "tile": TILE, "routes": routes}

    def sums(self, names: Sequence[str], item_bytes: int) -> tuple[list[int], int, list[Launch]]:
        """For the last inputs' gradients: their routes, the scratch, and what adds them up."""
        *outer, inner = self.extents
        routes, start = [], 0
        sums: list[tuple[str, Arguments]] = []
        for name, shape in zip(names, self.shapes[-len(names) :]):
            if shape == self.extents:
                routes += [TO_OUTPUT, 0]
                continue
            is_row = shape[-1] == inner
            terms = (*outer, inner if is_row else math.ceil(inner / TILE))
            summed = [axis for axis, extent in enumerate(shape) if extent == 1]
            routes += [TO_TERMS if is_row else TO_SUM_PER_TILE, start]
            sums.append((name, {"grouping": grouping(terms, summed), "start": start}))
            start += math.prod(terms)
        scratch = start * item_bytes
        return (
            routes,
            scratch,
            [Launch("sum_terms", how, (), [name], scratch) for name, how in sums],
        )
