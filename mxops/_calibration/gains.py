"""A step for each channel of an input: a gain before the quantizer, undone in the weights."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._calibration.inputs import InputLevels, fit_levels
from mxops._core import Array

import numpy as np

LEAST_SHARE_SAVED = 0.05
"""Of the noise, for gains to be worth having."""
DOUBTFUL_PIXELS = 64
"""With so few, channels that are alike differ enough for gains to seem to halve the noise."""
LEAST_COSTLY_SAVING = 5e-4
"""Of the output's power. Gains are costly if others read the input without them."""
WEIGHT_NOISE = 0.2
"""Roughly what error feedback leaves: over the weights' power, times ``4**bits``."""
UNEVEN_WEIGHTS = 1.5
"""Gains give a filter's weights longer tails, and so more noise than their power tells."""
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
        self._groups = len(filters)

    def levels(self, bits: int, gains: Array | None) -> InputLevels:
        gains = np.ones_like(self.ranges) if gains is None else gains
        return fit_levels(self.pixels, bits, gains, self.importance / gains**2)

    def choose(
        self, weight_bits: int, bits: int, is_costly: bool = False
    ) -> tuple[Array | None, InputLevels]:
        """The gains, if they are worth having, and the levels that go with the choice."""
        plain = self.levels(bits, None)
        noise = plain.error + self._weight_noise(weight_bits, np.ones_like(self.ranges))
        by_chance = DOUBTFUL_PIXELS / (DOUBTFUL_PIXELS + self.count)
        least = max(max(LEAST_SHARE_SAVED, by_chance) * noise, LEAST_COSTLY_SAVING * is_costly)
        if noise > least and (gains := self._balancing_gains()) is not None:
            levels = self.levels(bits, gains)
            if (
                noise - levels.error - UNEVEN_WEIGHTS * self._weight_noise(weight_bits, gains)
                > least
            ):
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
        squares = gains.astype(np.float64) ** 2
        weights = (self.importance / squares).reshape(self._groups, -1).mean(axis=1)
        inputs = (self.powers * squares).reshape(self._groups, -1).sum(axis=1)
        return float(weights @ inputs) * WEIGHT_NOISE / 4.0**bits


def _ratio(above: Array, below: Array, otherwise: float = 0.0) -> Array:
    return np.asarray(np.divide(above, below, np.full(above.shape, otherwise), where=below > 0))
