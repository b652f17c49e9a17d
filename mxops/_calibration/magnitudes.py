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
        self._top = top
        self.steps = 4 * 2 ** (-np.arange(BINS) / BINS_PER_OCTAVE) / top
        """The candidates."""
        counts = sum(_counted(part * scales) for part in pixels)
        shares = np.asarray(counts / sum(map(len, pixels)))
        zeros = np.unique(np.linspace(0, top // 2, ZERO_POINTS).round())
        costs = [
            np.concatenate([self._costs(top - zero), self._costs(zero)])
            for zero in (zeros if shares[:, 1].any() else [0])
        ]
        both_ways = np.stack([shares, shares[:, ::-1]]).reshape(2, len(shares), -1)
        least = np.array([(both_ways @ each).min(axis=2) for each in costs])
        best = least.min(axis=1).sum(axis=1).argmin()
        self.is_mirrored: Array = least[best, 1] < (1 - LEAST_SAVING) * least[best, 0]
        """With their long tails on the same side, channels make the most of one zero point."""
        shares = np.where(self.is_mirrored[:, None], both_ways[1], both_ways[0])
        shares += doubts[:, None] * (shares.mean(axis=0) - shares)
        self.errors: Array = shares @ costs[best]
        """By channel and step, at the zero point that suits them all best."""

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
