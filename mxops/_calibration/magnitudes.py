"""Histograms of each channel's values, which tell what any step would cost that channel."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._calibration.inputs import clipping_cost
from mxops._core import Array

import numpy as np

OCTAVES, BINS_PER_OCTAVE = 14, 8
BINS = OCTAVES * BINS_PER_OCTAVE
ZERO_POINTS = 17
"""So many are tried, from the lowest level to the middle."""
DRIFT = 0.25
"""How much a channel's size may differ on other data: the deviation of its logarithm."""
LEAST_SAVING = 0.1
"""Of a channel's error, for it to be mirrored."""


class Magnitudes:
    """Of `pixels` times `scales`, which are at most 1, for codes from 0 to `top`."""

    def __init__(self, pixels: Sequence[Array], scales: Array, top: int, doubts: Array) -> None:
        """A channel's doubt is the chance that on other data it will be like any other."""
        self._top, self._doubts = top, doubts
        self.steps = 4 * 2 ** (-np.arange(BINS) / BINS_PER_OCTAVE) / top
        """The candidates."""
        counts = sum(_counted(part * scales) for part in pixels)
        self._shares = np.asarray(counts / sum(map(len, pixels)))
        self.has_negatives = bool(self._shares[:, 1].any())
        last = top // 2 if self.has_negatives else 0
        self._zeros = np.unique(np.linspace(0, last, ZERO_POINTS).round())
        self._by_zero = np.array([[*self._costs(top - z), *self._costs(z)] for z in self._zeros])
        both_ways = self._shares, self._shares[:, ::-1]
        self._least = np.array([self._errors(shares).min(axis=2) for shares in both_ways])
        """The errors at the best step: plain and mirrored, by zero point and channel."""

    def with_one_zero_point(self) -> tuple[Array, Array]:
        """The errors by channel and step, and which channels to mirror for that.

        With their long tails on the same side, channels make the most of the one zero point.
        """
        best = self._least.min(axis=0).sum(axis=1).argmin()
        is_mirrored = self._least[1, best] < (1 - LEAST_SAVING) * self._least[0, best]
        return self._doubted_errors(is_mirrored)[best], is_mirrored

    def with_own_zero_points(self) -> tuple[Array, Array]:
        """By channel and step: the errors, and the zero points that give those."""
        is_mirrored = self._least.min(axis=1).argmin(axis=0) == 1
        errors = self._doubted_errors(is_mirrored)
        zeros = self._zeros[errors.argmin(axis=0)]
        return errors.min(axis=0), np.where(is_mirrored[:, None], self._top - zeros, zeros)

    def _doubted_errors(self, is_mirrored: Array) -> Array:
        shares = np.where(is_mirrored[:, None, None], self._shares[:, ::-1], self._shares)
        return self._errors(shares + self._doubts[:, None, None] * (shares.mean(axis=0) - shares))

    def _errors(self, shares: Array) -> Array:
        """By zero point, channel and step."""
        return np.asarray(shares.reshape(len(shares), -1) @ self._by_zero)

    def _costs(self, levels: float) -> Array:
        """By bin and step, with so many levels on that side of zero."""
        deviations = np.linspace(-2.5, 2.5, 11)
        chances = np.exp(-(deviations**2) / 2)
        middles = np.append(2 ** (-(np.arange(BINS - 1) + 0.5) / BINS_PER_OCTAVE), 0)
        values = np.multiply.outer(np.exp(DRIFT * deviations), middles)[..., None]
        kept = np.minimum(values, levels * self.steps)
        rounding = np.minimum(kept**2, self.steps**2 / 12)
        costs = rounding + clipping_cost(self._top) * (values - kept) ** 2
        return np.asarray(np.average(costs, axis=0, weights=chances))


def _counted(values: Array) -> Array:
    """By channel, sign and bin. The largest come first, and the last bin stands for zero."""
    channels = values.shape[1]
    octaves = np.log2(np.abs(values).clip(2.0**-OCTAVES, 1))
    bins = np.minimum(octaves * -BINS_PER_OCTAVE, BINS - 1).astype(np.int16)
    bins += (values < 0) * np.int16(BINS)
    places = (bins + 2 * BINS * np.arange(channels)).ravel()
    return np.bincount(places, minlength=channels * 2 * BINS).reshape(channels, 2, BINS)
