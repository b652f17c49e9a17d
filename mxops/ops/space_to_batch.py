"""Moving blocks of space into the batch, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from mxops._core import Parameters, Rearrangement
from mxops._core.parameters import Factors, Margins
from mxops._core.tiling import BATCH
from mxops._runtime.calling import Data, apply


class _BatchTiles(Rearrangement):
    factor_name = "block"
    example: ClassVar[Parameters] = {"block": 2}

    block: Factors

    def packed_parts(self, offsets: list[str]) -> dict[str, list[str]]:
        return {BATCH: [*offsets, BATCH]}


class SpaceToBatchProp(_BatchTiles, op_type="mxops_space_to_batch"):
    packs = True
    margin_name = "paddings"

    paddings: Margins = None


class BatchToSpaceProp(_BatchTiles, op_type="mxops_batch_to_space"):
    packs = False
    margin_name = "crops"

    crops: Margins = None


def space_to_batch(
    x: Data,
    block: int | Sequence[int],
    paddings: Sequence[Sequence[int]] | None = None,
    layout: str | None = None,
    name: str | None = None,
) -> Data:
    """Pads with zeros, then makes ``(N, C, H, W)`` into ``(b*b*N, C, H/b, W/b)``.

    `paddings` has a ``(before, after)`` pair per spatial axis. As in TensorFlow, the position in
    the block is the outer part of the new batch index.
    """
    return apply(SpaceToBatchProp, x, name=name, block=block, paddings=paddings, layout=layout)


def batch_to_space(
    x: Data,
    block: int | Sequence[int],
    crops: Sequence[Sequence[int]] | None = None,
    layout: str | None = None,
    name: str | None = None,
) -> Data:
    """Undoes `space_to_batch`, with `crops` in the place of its paddings."""
    return apply(BatchToSpaceProp, x, name=name, block=block, crops=crops, layout=layout)
