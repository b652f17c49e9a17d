"""A step for each channel of an input: a gain before the quantizer, undone in the weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mxops._calibration.inputs import InputLevels, fit_levels
from mxops._calibration.magnitudes import Magnitudes
from mxops._core import Array

import numpy as np

LEAST_SHARE_SAVED = 0.05
"""Of the noise, for gains to be worth having."""
DOUBTFUL_PIXELS = 64
"""With so few, channels that are alike differ enough for gains to seem to halve the noise."""
LEAST_COSTLY_SAVING = 5e-4
"""Of the output's power. Gains are costly if others read the input without them."""
WEIGHT_NOISE = 1
"""Roughly what error feedback leaves: of what the inputs' detail gives, times ``4**bits``."""
LEAST_DETAIL = 0.01
"""Of a channel's power."""
UNEVEN_WEIGHTS = 1.5
"""Gains give a filter's weights longer tails, and so more noise than their power tells."""
WEIGHT_NOISE_DOUBT = 2
"""An estimate that gains lower the weights' noise is believed only beyond this factor."""
ROUNDS = 5
"""Of choosing each channel's step, given those of the others."""


class Channels:
    """How large each channel of an input is, and how much the layer makes of it."""

    def __init__(self, pixels: Sequence[Array], filters: Array) -> None:
        """`filters` is by group, filter, tap and channel."""
        self.pixels = pixels
        self.peaks = np.max([np.abs(part).max(axis=0) for part in pixels], axis=0)
        powers = _mean_squares(pixels, self.peaks)
        self.doubts = DOUBTFUL_PIXELS / (DOUBTFUL_PIXELS + _telling_pixels(pixels, self.peaks))
        # Error feedback hides the weights' noise in what neighbours have in common.
        changes = (part - np.roll(part, 1, axis=0) for part in pixels)
        self.details = _mean_squares(changes, self.peaks) / 2 + LEAST_DETAIL * powers

        # All filters count alike, as a BatchNorm or the next weights may undo their sizes.
        energies = np.einsum("gftc,gftc->gfc", filters, filters, dtype=np.float64)
        outputs = energies @ powers.reshape(len(filters), -1, 1)
        scales = _ratio(1, outputs) / outputs.size
        self.importance = (energies * scales).sum(axis=1).ravel()
        if not self.importance.any():
            self.importance += 1
        self._groups = len(filters)

    def levels(self, bits: int, gains: Array | None) -> InputLevels:
        gains = np.ones_like(self.peaks) if gains is None else gains
        return fit_levels(self.pixels, bits, gains, self.importance / gains**2)

    def choose(
        self, weight_bits: int, bits: int, is_costly: bool = False
    ) -> tuple[Array | None, InputLevels]:
        """The gains, if they are worth having, and the levels that go with the choice."""
        plain = self.levels(bits, None)
        before = self._weight_noise(weight_bits, np.ones_like(self.peaks))
        noise = plain.error + before
        share = max(LEAST_SHARE_SAVED, float(np.median(self.doubts)))
        least = max(share * noise, LEAST_COSTLY_SAVING * is_costly)
        if noise > least and (gains := self._best_gains(weight_bits, bits)) is not None:
            levels, after = self.levels(bits, gains), self._weight_noise(weight_bits, gains)
            after = UNEVEN_WEIGHTS * float(np.clip(before, after, WEIGHT_NOISE_DOUBT * after))
            if noise - levels.error - after > least:
                return gains, levels
        return None, plain

    def _best_gains(self, weight_bits: int, bits: int) -> Array | None:
        """Those of the least noise in the output, from the input's and the weights' rounding.

        Fine weights let a step follow its channel's range. Coarse ones must keep alike in size.
        """
        sizes, top = np.sqrt(self.importance), 2**bits - 1
        if np.count_nonzero(influence := self.peaks * sizes) < 2:
            return None
        scales = sizes / influence.max()  # So a unit of any channel does the same to the output.
        magnitudes = Magnitudes(self.pixels, scales.astype(np.float32), top, self.doubts)
        errors, candidates = magnitudes.errors, magnitudes.steps**2
        details = self.details * scales**2
        rate = WEIGHT_NOISE / 4.0**weight_bits * self._groups / len(sizes)
        squares = candidates[errors.argmin(axis=1)]
        for _ in range(ROUNDS):
            # A wide step coarsens the others' weights, and a narrow one lifts its own input.
            from_weights = np.outer(self._of_others(details / squares), candidates)
            from_weights += np.outer(self._of_others(squares) * details, 1 / candidates)
            squares = candidates[(errors + rate * from_weights).argmin(axis=1)]
        gains = scales / np.sqrt(squares)
        unused = np.minimum(np.median(gains[gains > 0]), _ratio(top, self.peaks, np.inf))
        gains = np.where(gains > 0, gains, unused)
        gains /= np.exp(np.log(gains).mean())
        return np.where(magnitudes.is_mirrored, -gains, gains).astype(np.float32)

    def _of_others(self, values: Array) -> Array:
        """For each channel, the sum over the rest of its group."""
        by_group = values.reshape(self._groups, -1)
        return np.asarray(by_group.sum(axis=1, keepdims=True) - by_group).ravel()

    def _weight_noise(self, bits: int, gains: Array) -> float:
        squares = gains.astype(np.float64) ** 2
        weights = (self.importance / squares).reshape(self._groups, -1).mean(axis=1)
        inputs = (self.details * squares).reshape(self._groups, -1).sum(axis=1)
        return float(weights @ inputs) * WEIGHT_NOISE / 4.0**bits


def _mean_squares(parts: Iterable[Array], peaks: Array) -> Array:
    units, total, count = np.where(peaks > 0, peaks, 1), np.zeros(len(peaks)), 0
    for part in parts:
        total += np.square(part / units).sum(axis=0, dtype=np.float64)  # Or they might underflow.
        count += len(part)
    return np.asarray(total / count * np.square(units, dtype=np.float64))


def _telling_pixels(parts: Sequence[Array], peaks: Array) -> Array:
    """How many normal values would tell a channel's size as well. Of a sparse one, few count."""
    units = np.where(peaks > 0, peaks, 1)
    squares, fourths = np.zeros((2, len(peaks)))
    for part in parts:
        powers = np.square(part / units)
        squares += powers.sum(axis=0, dtype=np.float64)
        fourths += np.einsum("pc,pc->c", powers, powers)
    return np.asarray(3 * np.square(squares) * _ratio(1, fourths))


def _ratio(above: float, below: Array, otherwise: float = 0.0) -> Array:
    return np.asarray(np.divide(above, below, np.full(below.shape, otherwise), where=below > 0))
