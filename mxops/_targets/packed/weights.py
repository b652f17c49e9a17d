"""Puts weights into the stored layout, which docs/packed.md defines."""

from __future__ import annotations

from mxops._core import Array
from mxops.ops.packed import BLOCK_FILTERS, WORD_BITS, WORD_BYTES, PackedLayerProp

import numpy as np


def pack_for(layer: PackedLayerProp, weights: Array) -> Array:
    """From codes or floats, in the shape of MXNet's weights."""
    if layer.weight_coding is None:
        return _in_blocks(np.moveaxis(weights, 1, -1).astype(np.float32), layer.groups)
    if not layer.is_depthwise:
        return pack_layer(weights, layer.weight_coding.bits, layer.groups)
    by_tap = _padded(weights.reshape(len(weights), -1).T, WORD_BITS)
    rows = by_tap.reshape(len(by_tap), -1, WORD_BITS).swapaxes(0, 1)
    return pack_flat(rows, layer.weight_coding.bits)


def pack_layer(codes: Array, bits: int, groups: int = 1) -> Array:
    """From codes of shape (filters, channels, *kernel), to bytes."""
    by_tap = _padded(np.moveaxis(codes, 1, -1), WORD_BYTES)
    rows = _padded(by_tap.reshape(len(codes), -1), WORD_BITS)
    # Bit j of a word's byte b belongs to code 4 * j + b.
    octets = rows.reshape(len(codes), -1, WORD_BITS // WORD_BYTES, WORD_BYTES).swapaxes(2, 3)
    octets = np.ascontiguousarray(octets)
    planes = [np.packbits(octets >> plane & 1, bitorder="little") for plane in range(bits)]
    words = np.stack([plane.view("<u4").reshape(len(codes), -1) for plane in planes], axis=2)
    return _in_blocks(words, groups).view(np.uint8)


def pack_flat(codes: Array, bits: int) -> Array:
    """For weights of any shape, which are unpacked before use."""
    return pack_layer(_padded(codes.ravel(), WORD_BITS).reshape(-1, WORD_BITS), bits)


def _padded(array: Array, multiple: int) -> Array:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % multiple)])


def _in_blocks(words: Array, groups: int) -> Array:
    """A block has the first word of each of its filters, then the second, and so on."""
    return np.concatenate(
        [
            group[start : start + BLOCK_FILTERS].T.ravel()
            for group in words.reshape(groups, len(words) // groups, -1)
            for start in range(0, len(group), BLOCK_FILTERS)
        ]
    )
