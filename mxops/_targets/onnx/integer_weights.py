"""A layer's weights as bytes, with a scale for each filter."""

from __future__ import annotations

from dataclasses import dataclass

from mxops._core import Array
from mxops._graph import Value

import numpy as np

INT8 = np.iinfo(np.int8)
SAFE_CODE = 64
"""Two products of such a weight with a byte fit the 16 bits in which AVX2 adds them."""
LARGEST_BIAS = 2**30
"""In units of the integer sum, which has 32 bits."""


@dataclass(frozen=True)
class IntegerWeights:
    """``weights = scale * (codes - zero)``"""

    codes: Array
    """int8 with a zero of 0, if they fit. Else uint8."""
    scale: Array
    """One for each slice of `axis`."""
    zero: float = 0
    axis: int = 0
    """Another only for a transposed convolution."""

    @classmethod
    def of(cls, weight: Value, gain: Array | float = 1) -> IntegerWeights:
        """From a constant on a grid, with each filter multiplied by its `gain`."""
        grid = weight.grid
        assert grid is not None
        unsigned, factor = grid.encode(np.asarray(weight.constant)), 1 if grid.holds_zero else 2
        codes = (unsigned - float(grid.zero)) * factor
        if grid.axis:
            return cls(unsigned, grid.spacing, grid.zero, grid.axis)
        plain = cls(unsigned, grid.spacing * gain * np.ones(len(codes)), grid.zero)
        if codes.min() < INT8.min or codes.max() > INT8.max:
            return plain
        # Some runtimes want positive scales. A filter that holds -128 cannot change its sign.
        signs = np.where(
            (plain.scale < 0) & (codes.reshape(len(codes), -1).min(1) > INT8.min), -1, 1
        )
        codes *= plain.along_filters(signs)
        return cls(codes.astype(np.int8), plain.scale * signs / factor)

    @property
    def can_saturate(self) -> bool:
        """As int8, on an x86 processor without VNNI."""
        return self._largest_code > SAFE_CODE

    @property
    def _largest_code(self) -> int:
        return int(np.abs(self.codes.astype(int)).max())

    def unsigned(self) -> IntegerWeights:
        """The same weights from int8 as uint8, whose products are exact on every processor."""
        return IntegerWeights((self.codes.astype(int) - INT8.min).astype(np.uint8), self.scale, 128)

    def along_filters(self, vector: Array) -> Array:
        return vector.reshape((-1,) + (1,) * (self.codes.ndim - 1 - self.axis))

    def values(self) -> Array:
        return np.asarray(self.along_filters(self.scale) * (self.codes.astype(float) - self.zero))

    def refined_for(self, bias: Array) -> IntegerWeights:
        """With the finest scales at which `bias`, as a whole number of them, does not overflow."""
        stretch = max(SAFE_CODE // max(self._largest_code, 1), 1)
        fine, least = self.scale / stretch, np.maximum(np.abs(bias) / LARGEST_BIAS, 1e-30)
        scale = np.where(np.abs(fine) < least, least, fine)
        codes = np.rint(self.values() / self.along_filters(scale))
        return IntegerWeights(codes.astype(np.int8), scale)
