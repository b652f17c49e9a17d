"""The levels that a quantizer leaves."""

from __future__ import annotations

from dataclasses import dataclass, replace

from mxops._core import Array

import numpy as np

MAX_BITS = 8


@dataclass(frozen=True, eq=False)
class Grid:
    """``value = step * (code - zero) / gain``, for the codes from 0 to `top`."""

    bits: int
    step: Array
    """In float64: a scalar, or a vector along `axis`."""
    zero: float = 0
    """Whole, or a half if 0 is no level."""
    gain: int = 1
    """Apart from the step, because a quantizer that multiplies by 3 does not divide by 1/3."""
    axis: int | None = None
    windows: Array | None = None
    """If each slice of axis 1 uses only half of the codes: how many of them lie below `zero`."""

    @property
    def key(self) -> object:
        windows = None if self.windows is None else self.windows.tobytes()
        return self.bits, self.step.tobytes(), self.zero, self.gain, self.axis, windows

    @property
    def without_windows(self) -> Grid:
        return self if self.windows is None else replace(self, windows=None)

    @property
    def in_use(self) -> tuple[int, Array]:
        """The top code and the zero point, or one for each channel, in the fewest bits."""
        if self.windows is None:
            return self.top, np.asarray(self.zero, float)
        return self.top // 2, self.windows

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @property
    def spacing(self) -> Array:
        return np.asarray(self.step / self.gain)

    @property
    def holds_zero(self) -> bool:
        return self.zero % 1 == 0

    def holds(self, number: float) -> bool:
        """For a grid with one step."""
        code = float(number * self.gain / self.step + self.zero)
        return code.is_integer() and 0 <= code <= self.top

    def encode(self, values: Array) -> Array:
        spacing = self._spacing_for(values)
        codes = np.rint(values / np.where(spacing == 0, 1, spacing) + self.zero)
        return np.asarray(np.nan_to_num(codes).clip(0, self.top), np.uint8)

    def decode(self, codes: Array) -> Array:
        return np.asarray(self._spacing_for(codes) * (codes.astype(float) - self.zero))

    def _spacing_for(self, array: Array) -> Array:
        return self.spacing.reshape([-1 if axis == self.axis else 1 for axis in range(array.ndim)])
