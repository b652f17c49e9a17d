"""A step for each channel of an input: a gain before the quantizer, undone in the weights."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._calibration.inputs import InputLevels, fit_levels
from mxops._core import Array

import numpy as np

LEAST_BENEFIT, LEAST_COSTLY_BENEFIT = 1.1, 1.5
"""Gains must divide the noise by this. They are costly if others read the input without them."""
LEFT_BY_FEEDBACK = 0.25
"""Roughly, of the noise from rounding weights to their nearest levels."""
LEAST_INFLUENCE = 0.1
"""Over the median. A channel that was nearly silent on this data needs room on other data."""


class Channels:
    """How large each channel of an input is, and how much the layer makes of it."""

    def __init__(self, pixels: Sequence[Array], filters: Array) -> None:
        """`filters` is by group, filter, tap and channel."""
        self.pixels, self.count = pixels, sum(map(len, pixels))
        self.peak = max(max(part.max(), -part.min()) for part in pixels)
        second, fourth = np.zeros((2, pixels[0].shape[1]))
        for part in pixels:
            squares = np.square(part / (self.peak or 1))
            second += squares.sum(axis=0, dtype=np.float64)
            fourth += np.einsum("ij,ij->j", squares, squares)
        self.powers = second / self.count * float(self.peak) ** 2
        # Unlike the largest value, this hardly depends on the luck of the draw.
        self.ranges = np.sqrt(_ratio(fourth, second)) * self.peak

        # All filters count alike, as a BatchNorm or the next weights may undo their sizes.
        energies = np.einsum("gftc,gftc->gfc", filters, filters, dtype=np.float64)
        outputs = energies @ self.powers.reshape(len(filters), -1, 1)
        scales = _ratio(np.ones_like(outputs), outputs) / outputs.size
        self.importance = (energies * scales).sum(axis=1).ravel()
        if not self.importance.any():
            self.importance += 1
        largest = np.maximum(filters.max(axis=2), -filters.min(axis=2))
        self._largest_squares = largest.astype(np.float64) ** 2 * scales * filters.shape[2]

    def levels(self, bits: int, gains: Array | None) -> InputLevels:
        gains = np.ones_like(self.ranges) if gains is None else gains
        return fit_levels(self.pixels, bits, gains, self.importance / gains**2)

    def choose(
        self, weight_bits: int, bits: int, is_costly: bool = False
    ) -> tuple[Array | None, InputLevels]:
        """The gains, if they are worth having, and the levels that go with the choice."""
        benefit = LEAST_COSTLY_BENEFIT if is_costly else LEAST_BENEFIT
        plain = self.levels(bits, None)
        noise = plain.error + self._weight_noise(weight_bits, np.ones_like(self.ranges))
        if (gains := self._balancing_gains()) is not None:
            levels = self.levels(bits, gains)
            if (levels.error + self._weight_noise(weight_bits, gains)) * benefit < noise:
                return gains, levels
        return None, plain

    def _balancing_gains(self) -> Array | None:
        """Those that give a channel and its weights the same size (arXiv 2211.10438).

        With weights that are alike, a step then follows the square root of the channel's range.
        Before a depthwise layer, or weights that undo the ranges, it follows the whole range.
        """
        sizes = np.sqrt(self.importance)
        influence = self.ranges * sizes
        if np.count_nonzero(influence) < 2:
            return None
        doubt = min(1, max(LEAST_INFLUENCE, 8 / np.sqrt(self.count)))
        balanced = np.sqrt(np.maximum(influence, doubt * np.median(influence[influence > 0])))
        gains = sizes / balanced
        unused = np.minimum(np.median(gains[gains > 0]), _ratio(balanced, self.ranges, np.inf))
        gains = np.where(gains > 0, gains, unused)
        return np.asarray(gains / np.exp(np.log(gains).mean()), np.float32)

    def _weight_noise(self, bits: int, gains: Array) -> float:
        squares = gains.reshape(len(self._largest_squares), 1, -1).astype(np.float64) ** 2
        steps_squared = (self._largest_squares / squares).max(axis=2) / 4.0 ** (bits - 1)
        powers = (self.powers.reshape(squares.shape) * squares).sum(axis=2)
        return float((steps_squared * powers).sum() / 12 * LEFT_BY_FEEDBACK)


def _ratio(above: Array, below: Array, otherwise: float = 0.0) -> Array:
    return np.asarray(np.divide(above, below, np.full(above.shape, otherwise), where=below > 0))
