"""What the operators that move elements between the two forms of a `Tiling` share."""

from __future__ import annotations

import math
from typing import ClassVar

from mxops._core.launch import Launch
from mxops._core.operator import Operator
from mxops._core.parameters import Layout
from mxops._core.shapes import spatial_axes
from mxops._core.specs import NUMBERS, UNKNOWN, Shape
from mxops._core.tensor import Tensor
from mxops._core.tiling import BATCH, CHANNEL, Form, SpatialAxis, Tiling


class Rearrangement(Operator):
    dtypes = NUMBERS
    saves = ()
    fits_any_size = False
    packs: ClassVar[bool]
    """Whether the input is in space form. The gradient goes the other way."""
    factor_name: ClassVar[str] = "factor"
    margin_name: ClassVar[str] = ""

    layout: Layout = None

    def packed_parts(self, offsets: list[str]) -> dict[str, list[str]]:
        """The parts of the packed form's BATCH or CHANNEL axis, where it holds the offsets."""
        raise NotImplementedError

    def _spatial(self, shape: Shape) -> list[SpatialAxis]:
        positions = spatial_axes(self.layout, shape)
        count = len(positions)
        if count > 3:
            raise ValueError(f"the input must have rank 3, 4 or 5, got shape {shape}")
        factors = getattr(self, self.factor_name)
        factors = factors * count if len(factors) == 1 else factors
        margins = (self.margin_name and getattr(self, self.margin_name)) or ((0, 0),) * count
        for name, values in ((self.factor_name, factors), (self.margin_name, margins)):
            if len(values) != count:
                raise ValueError(
                    f"{name} must have one entry for each of the {count} spatial axes of shape "
                    f"{shape}, got {values}"
                )
        return [SpatialAxis(p, f, *margin) for p, f, margin in zip(positions, factors, margins)]

    def tiling(self, shape: Shape) -> Tiling:
        spatial = self._spatial(shape)
        holders = self.packed_parts([axis.offset for axis in spatial])
        space = [[BATCH]] + [[CHANNEL]] * (len(shape) - 1)
        packed = [holders.get(part, [part]) for (part,) in space]
        for axis in spatial:
            space[axis.position], packed[axis.position] = [axis.tile, axis.offset], [axis.tile]
        extents = self._solve(space if self.packs else packed, spatial, shape)
        for axis in spatial:
            covered = extents[axis.tile] * axis.factor
            if 0 <= covered < axis.before + axis.after:
                raise ValueError(
                    f"{self.margin_name} may take at most {covered} from axis {axis.position}, "
                    f"got {(axis.before, axis.after)}"
                )
        return Tiling(space, packed, spatial, extents)

    def _solve(self, form: Form, spatial: list[SpatialAxis], shape: Shape) -> dict[str, int]:
        """The extents of all parts, given that each axis has one part that is no offset."""
        offsets = {axis.offset: axis.factor for axis in spatial}
        padding = {axis.position: axis.before + axis.after for axis in spatial if self.packs}
        extents = dict(offsets)
        for position, (parts, extent) in enumerate(zip(form, shape)):
            (free,) = set(parts) - set(offsets)
            divisor = math.prod(offsets.get(part, 1) for part in parts)
            padded = extent + padding.get(position, 0)
            if extent != UNKNOWN and padded % divisor:
                role = {BATCH: " (the batch)", CHANNEL: " (the channels)"}.get(free, "")
                raise ValueError(
                    f"axis {position}{role} must be divisible by {divisor} for {self.factor_name} "
                    f"{tuple(offsets.values())}, got {padded} in shape {shape}"
                    + (" after padding" if padded != extent else "")
                )
            extents[free] = UNKNOWN if extent == UNKNOWN else padded // divisor
        return extents

    def output_shape(self, shape: Shape) -> Shape:
        tiling = self.tiling(shape)
        return tiling.shape(tiling.packed) if self.packs else tiling.space_shape

    def formula(self, x: Tensor) -> Tensor:
        tiling = self.tiling(x.shape)
        return tiling.pack(x) if self.packs else tiling.unpack(x)

    def forward_kernel(self, x: Tensor) -> Launch:
        return self.tiling(x.shape).launch(packing=self.packs)

    def backward_kernel(self, x: Tensor) -> Launch:
        return self.tiling(x.shape).launch(packing=not self.packs)
