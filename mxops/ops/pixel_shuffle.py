"""Moving channels into space, and back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, ClassVar

from mxops._core import Parameters, Rearrangement
from mxops._core.parameters import Factors, one_of
from mxops._core.tiling import CHANNEL
from mxops._runtime.calling import Data, apply


class _ChannelTiles(Rearrangement):
    example: ClassVar[Parameters] = {"factor": 2}

    factor: Factors
    order: Annotated[str, one_of("CRD", "DCR")] = "CRD"

    def packed_parts(self, offsets: list[str]) -> dict[str, list[str]]:
        return {CHANNEL: [CHANNEL, *offsets] if self.order == "CRD" else [*offsets, CHANNEL]}


class PixelShuffleProp(_ChannelTiles, op_type="mxops_pixel_shuffle"):
    packs = False


class PixelUnshuffleProp(_ChannelTiles, op_type="mxops_pixel_unshuffle"):
    packs = True


def pixel_shuffle(
    x: Data,
    factor: int | Sequence[int],
    order: str = "CRD",
    layout: str | None = None,
    name: str | None = None,
) -> Data:
    """Trades channels for resolution: ``(N, C*f*f, H, W)`` becomes ``(N, C, H*f, W*f)``.

    It takes 1 to 3 spatial axes, and one factor or one per axis. CRD is the channel order of
    PyTorch and Gluon, DCR that of TensorFlow and ``depth_to_space``.
    """
    return apply(PixelShuffleProp, x, name=name, factor=factor, order=order, layout=layout)


def pixel_unshuffle(
    x: Data,
    factor: int | Sequence[int],
    order: str = "CRD",
    layout: str | None = None,
    name: str | None = None,
) -> Data:
    """The exact inverse of `pixel_shuffle`, and so also its gradient."""
    return apply(PixelUnshuffleProp, x, name=name, factor=factor, order=order, layout=layout)
