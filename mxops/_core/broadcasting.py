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
WIDEST_VECTOR = 16
TO_OUTPUT = -1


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
        # A tile is some steps along one axis, with all of the axes after it.
        per_step = [math.prod(self.extents[axis + 1 :]) for axis in range(len(self.extents))]
        self.axis = next(axis for axis, size in enumerate(per_step) if size <= TILE)
        fitting = TILE // per_step[self.axis]
        self.steps = fitting - fitting % WIDEST_VECTOR or fitting

    def arguments(self, starts: Sequence[int] = (TO_OUTPUT,)) -> Arguments:
        strides = [
            math.prod(shape[axis + 1 :]) * (extent == self.extents[axis])
            for shape in self.shapes
            for axis, extent in enumerate(shape)
        ]
        tile = {"axis": self.axis, "steps": self.steps}
        return {"extents": self.extents, "strides": strides, **tile, "starts": starts}

    def _terms(self, shape: Shape) -> Shape:
        """What is left of an input's gradient when each tile has summed its own part."""
        extent = self.extents[self.axis]
        along = extent if shape[self.axis] == extent else math.ceil(extent / self.steps)
        return (*self.extents[: self.axis], along, *shape[self.axis + 1 :])

    def sums(self, names: Sequence[str], item_bytes: int) -> tuple[list[int], int, list[Launch]]:
        """For the last inputs' gradients: where their terms start, the scratch, and their sums."""
        starts, start = [], 0
        sums: list[tuple[str, Arguments]] = []
        for name, shape in zip(names, self.shapes[-len(names) :]):
            if shape == self.extents:
                starts.append(TO_OUTPUT)
                continue
            terms = self._terms(shape)
            summed = [axis for axis, extent in enumerate(shape) if extent == 1]
            starts.append(start)
            sums.append((name, {"grouping": grouping(terms, summed), "start": start}))
            start += math.prod(terms)
        scratch = start * item_bytes
        return (
            starts,
            scratch,
            [Launch("sum_terms", how, (), [name], scratch) for name, how in sums],
        )
