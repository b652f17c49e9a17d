"""A step for each channel of an input: a gain before the quantizer, undone in the weights."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from mxops._calibration.inputs import InputLevels, fit_levels, fit_step
from mxops._calibration.magnitudes import Magnitudes
from mxops._calibration.rounding import SEARCHED_BITS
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
BITS_WITH_OWN_ZEROS = range(2, 8)
"""ONNX has one zero point for all channels, and takes a bit more to hold all their levels."""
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

    def levels(self, bits: int, gains: Array | None, zeros: Array | None = None) -> InputLevels:
        gains = np.ones_like(self.peaks) if gains is None else gains
        given = self.pixels, bits, gains, self.importance / gains**2
        return fit_levels(*given) if zeros is None else fit_step(*given, zeros)

    def choose(
        self, weight_bits: int, bits: int, is_costly: bool = False, *, own_zeros: bool = False
    ) -> tuple[Array | None, InputLevels]:
        """The gains, if they are worth having, and the levels that go with the choice.

        `own_zeros` allows a zero point for each channel.
        """
        plain = self.levels(bits, None)
        before = self._weight_noise(weight_bits, np.ones_like(self.peaks))
        noise = plain.error + before
        share = max(LEAST_SHARE_SAVED, float(np.median(self.doubts)))
        least = max(share * noise, LEAST_COSTLY_SAVING * is_costly)
        own_zeros &= bits in BITS_WITH_OWN_ZEROS
        if noise > least and (best := self._best_gains(weight_bits, bits, own_zeros)):
            gains, zeros = best
            levels, after = self.levels(bits, gains, zeros), self._weight_noise(weight_bits, gains)
            after = UNEVEN_WEIGHTS * float(np.clip(before, after, WEIGHT_NOISE_DOUBT * after))
            if noise - levels.error - after > least:
                return gains, levels
        return None, plain

    def _best_gains(
        self, weight_bits: int, bits: int, own_zeros: bool
    ) -> tuple[Array, Array | None] | None:
        """Those of the least noise in the output, from the input's and the weights' rounding.

        Fine weights let a step follow its channel's range. Coarse ones must keep alike in size.
        With them come the channels' own zero points, if they are to have any.
        """
        sizes, top = np.sqrt(self.importance), 2**bits - 1
        if np.count_nonzero(influence := self.peaks * sizes) < 2:
            return None
        scales = sizes / influence.max()  # So a unit of any channel does the same to the output.
        magnitudes = Magnitudes(self.pixels, scales.astype(np.float32), top, self.doubts)
        if own_zeros and magnitudes.has_negatives:
            errors, zeros = magnitudes.with_own_zero_points()
            gains, chosen = self._balanced(weight_bits, top, scales, magnitudes.steps, errors)
            return gains, zeros[np.arange(len(gains)), chosen]
        errors, is_mirrored = magnitudes.with_one_zero_point()
        gains, _ = self._balanced(weight_bits, top, scales, magnitudes.steps, errors)
        return np.where(is_mirrored, -gains, gains), None

    def _balanced(
        self, weight_bits: int, top: int, scales: Array, steps: Array, errors: Array
    ) -> tuple[Array, Array]:
        """The gains, and which of the steps each channel has with them."""
        candidates, details = steps**2, self.details * scales**2
        rate = WEIGHT_NOISE / 4.0**weight_bits * self._groups / len(scales)
        chosen = errors.argmin(axis=1)
        for _ in range(ROUNDS):
            squares = candidates[chosen]
            # A wide step coarsens the others' weights, and a narrow one lifts its own input.
            from_weights = np.outer(self._of_others(details / squares), candidates)
            from_weights += np.outer(self._of_others(squares) * details, 1 / candidates)
            chosen = (errors + rate * from_weights).argmin(axis=1)
        gains = scales / steps[chosen]
        unused = np.minimum(np.median(gains[gains > 0]), _ratio(top, self.peaks, np.inf))
        gains = np.where(gains > 0, gains, unused)
        return (gains / np.exp(np.log(gains).mean())).astype(np.float32), chosen

    def _of_others(self, values: Array) -> Array:
        """For each channel, the sum over the rest of its group."""
        by_group = values.reshape(self._groups, -1)
        return np.asarray(by_group.sum(axis=1, keepdims=True) - by_group).ravel()

    def _weight_noise(self, bits: int, gains: Array) -> float:
        squares = gains.astype(np.float64) ** 2
        weights = (self.importance / squares).reshape(self._groups, -1).mean(axis=1)
        inputs = (self.details * squares).reshape(self._groups, -1).sum(axis=1)
        return float(weights @ inputs) * WEIGHT_NOISE / 4.0**bits


def filling_levels(gains: Array, levels: InputLevels, ceiling: float, weight_bits: int) -> Array:
    """After a ReLU6, no channel needs levels beyond the ceiling, and the top one can do its work.

    Coarse weights need their gains as they are.
    """
    least = np.float32((2**levels.bits - 1) * levels.step / ceiling)
    return np.maximum(gains, least) if weight_bits > SEARCHED_BITS else gains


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
