"""The geometry of all rearrangements.

In the *space* form of an array, each spatial axis is cut into tiles. The *packed* form has one
position per tile, and keeps the offset within the tile somewhere else: with the channels for pixel
shuffle, with the batch for space-to-batch, and nowhere for upsampling.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mxops._core.launch import Launch
from mxops._core.shapes import product
from mxops._core.specs import UNKNOWN, Shape
from mxops._core.tensor import Tensor

BATCH = "batch"
CHANNEL = "channel"

Form = Sequence[Sequence[str]]
"""For each axis of an array, the parts that it is made of, outermost first."""


class SpatialAxis(NamedTuple):
    position: int
    factor: int
    before: int
    after: int
    """The margins: what the tiles cover beyond the array."""

    @property
    def tile(self) -> str:
        return f"tile {self.position}"

    @property
    def offset(self) -> str:
        return f"offset {self.position}"


class Loop(NamedTuple):
    extent: int
    source_stride: int
    target_stride: int


@dataclass(frozen=True)
class Tiling:
    space: Form
    packed: Form
    spatial: Sequence[SpatialAxis]
    extents: dict[str, int]

    def shape(self, form: Form) -> Shape:
        """With the margins."""
        return tuple(product(self.extents[part] for part in axis) for axis in form)

    def split_shape(self, form: Form) -> Shape:
        return tuple(self.extents[part] for part in _parts(form))

    @property
    def space_shape(self) -> Shape:
        shape = list(self.shape(self.space))
        for axis in self.spatial:
            if shape[axis.position] != UNKNOWN:
                shape[axis.position] -= axis.before + axis.after
        return tuple(shape)

    def pack(self, x: Tensor) -> Tensor:
        for axis in self.spatial:
            x = x.pad(axis.position, axis.before, axis.after)
        return self._regroup(x, self.space, self.packed)

    def unpack(self, x: Tensor) -> Tensor:
        x = self._regroup(x, self.packed, self.space)
        for axis in self.spatial:
            x = x.slice(axis.position, axis.before, -axis.after or None)
        return x

    def _regroup(self, x: Tensor, source: Form, target: Form) -> Tensor:
        order = [_parts(source).index(part) for part in _parts(target)]
        split = x.split_axes([tuple(self.extents[part] for part in axis) for axis in source])
        return split.transpose(order).merge_axes([len(axis) for axis in target])

    def launch(self, *, packing: bool) -> Launch:
        """The strided copy of cpp/kernels/rearrange.cpp, in one box unless there are margins."""
        space = self._strides(self.space, self.space_shape)
        packed = self._strides(self.packed, self.shape(self.packed))
        source, target = (space, packed) if packing else (packed, space)
        margin = sum(axis.before * space[axis.offset] for axis in self.spatial)
        source_start, target_start = (-margin, 0) if packing else (0, -margin)

        has_padding = packing and self.space_shape != self.shape(self.space)
        cleared = math.prod(self.extents.values()) if has_padding else 0
        boxes = []
        for box in itertools.product(*map(self._spans, self.spatial)):
            spans = {part: range(extent) for part, extent in self.extents.items()}
            for span in box:
                spans.update(span)
            loops = _merge([Loop(len(spans[p]), source[p], target[p]) for p in spans])
            boxes += [
                source_start + sum(spans[part].start * source[part] for part in spans),
                target_start + sum(spans[part].start * target[part] for part in spans),
                len(loops),
                *itertools.chain(*loops),
            ]
        return Launch("rearrange", {"cleared": cleared, "boxes": boxes})

    def _strides(self, form: Form, shape: Shape) -> dict[str, int]:
        """A part that the form lacks has stride 0, and so is repeated."""
        strides = dict.fromkeys(self.extents, 0)
        for position, axis in enumerate(form):
            stride = math.prod(shape[position + 1 :])
            for part in reversed(axis):
                strides[part] = stride
                stride *= self.extents[part]
        return strides

    def _spans(self, axis: SpatialAxis) -> Iterator[dict[str, range]]:
        """Covers an axis, less its margins, with a partial tile, whole tiles and a partial tile."""
        start, stop = axis.before, axis.before + self.space_shape[axis.position]
        while start < stop:
            tile, offset = divmod(start, axis.factor)
            width = min(axis.factor - offset, stop - start)
            tiles = (stop - start) // width if width == axis.factor else 1
            yield {axis.tile: range(tile, tile + tiles), axis.offset: range(offset, offset + width)}
            start += tiles * width


def _parts(form: Form) -> list[str]:
    return [part for axis in form for part in axis]


def _merge(loops: list[Loop]) -> list[Loop]:
    """Orders loops as the target lies in memory, and joins those that continue each other."""
    merged: list[Loop] = []
    for loop in sorted((each for each in loops if each.extent > 1), key=lambda x: -x.target_stride):
        reach = (loop.extent * loop.source_stride, loop.extent * loop.target_stride)
        if merged and merged[-1][1:] == reach:
            loop = loop._replace(extent=merged.pop().extent * loop.extent)
        merged.append(loop)
    return merged or [Loop(1, 1, 1)]
