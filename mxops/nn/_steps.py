"""Finds the step that quantizes given values with the least squared error."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mxops._core import Array
from mxops.ops.fake_quantize import FakeQuantizeProp, fake_quantize

import numpy as np

BINS = 2**16
POINTS_PER_BIN = 16
SEARCH_BUDGET = 2**22
"""Values times candidates. The error of few values is jagged, so they get more candidates."""
ZOOMS = 2
NEIGHBOURS = 1 + np.arange(-10, 11) / 400
TOLERANCE = 1.04
"""Squared errors within this factor of the least count as a tie."""


class Histogram:
    """Of any number of values, in bounded memory, with no range to know beforehand.

    The upper half of a float32 names its bin, so a bin is less than 1% of its values wide.
    """

    def __init__(self) -> None:
        self.least = self.most = 0.0
        self._bins = np.zeros(0, np.intp)
        self._moments: Array = np.zeros((3, 0))
        """For each bin in use: the count, the sum, and the sum of squares."""

    def add(self, values: Array) -> None:
        """The values must be finite."""
        values = values.astype(np.float32, copy=False).ravel()
        self.least, self.most = values.min(initial=self.least), values.max(initial=self.most)
        bins, wide = (values.view(np.uint32) >> 16).astype(np.intp), values.astype(np.float64)
        moments: Array = np.stack(
            [np.bincount(bins, each, BINS) for each in (None, wide, wide * wide)]
        )
        moments[:, self._bins] += self._moments
        self._bins = np.flatnonzero(moments[0])
        self._moments = moments[:, self._bins]

    def sample(self) -> tuple[Array, Array]:
        """Points with each bin's mean and variance, and how many values each stands for."""
        counts, sums, squares = self._moments[:, :, None]
        means = sums / counts
        deviations = np.sqrt(np.maximum(squares / counts - means**2, 0))
        # Evenly spaced points could all lie on the levels of some step.
        places = np.arange(POINTS_PER_BIN) + np.arange(POINTS_PER_BIN) * np.sqrt(2) % 1
        points = means + deviations * (places - places.mean()) / places.std()
        shares = np.broadcast_to(counts / POINTS_PER_BIN, points.shape)
        points = np.append(points.clip(self.least, self.most), [self.least, self.most])
        return points, np.append(shares, [0, 0])


class ChannelMoments:
    """The mean and the variance of each channel of a layer's input."""

    def __init__(self) -> None:
        self._count, self._sums = 0, np.zeros((2, 1))

    def add(self, values: Array) -> None:
        """`values` has three axes, with the channels in the middle."""
        self._count += values.shape[0] * values.shape[2]
        sums = values.sum(axis=(0, 2), dtype=np.float64)
        squares = np.einsum("ijk,ijk->j", values, values, dtype=np.float64)
        self._sums = self._sums + np.stack([sums, squares])

    def output_error(self, change: Array) -> Array:
        """The mean squared change of each filter's output, were the inputs uncorrelated.

        `change` is that of the weights, by filter, channel and position.
        """
        means, squares = self._sums / self._count
        channels = change.shape[1]
        means, variances = (each.reshape(-1, channels, 1) for each in (means, squares - means**2))
        by_group = (len(means), -1, channels)
        shift = np.einsum("ijk->ij", change).reshape(by_group) @ means
        noise = np.einsum("ijk,ijk->ij", change, change).reshape(by_group) @ variances
        return np.ravel(shift**2 + noise)


@dataclass
class Fit:
    steps: Array
    """One per row. 0 for a row of zeros."""
    error: float
    """The root mean square of the change, over that of the values."""


def fit_input(seen: Histogram, bits: int, signed: bool) -> Fit:
    points, counts = seen.sample()
    search = _Search(points[None], bits, signed, counts)
    return search.result(search.least_squares())


def fit_weights(weights: Array, bits: int, inputs: ChannelMoments) -> Fit:
    """`weights` is by filter, channel and position. A tie goes to the better output.

    Rounding errors that happen not to cancel shift the output, as inputs seldom have a mean of 0.
    In a ResNet at 8 bits, that would be most of the damage.
    """
    search = _Search(weights.reshape(len(weights), -1), bits, signed=True)
    candidates = search.least_squares() * NEIGHBOURS[:, None]
    own, output = np.empty((2, *candidates.shape))
    for index, change in enumerate(map(search.change, candidates)):
        own[index] = search.summed_squares(change)
        output[index] = inputs.output_error(change.reshape(weights.shape))
    output[own > TOLERANCE * own.min(axis=0)] = np.inf
    return search.result(_least(candidates, output))


def _least(candidates: Array, errors: Array) -> Array:
    return np.take_along_axis(candidates, errors.argmin(axis=0)[None], axis=0).ravel()


class _Search:
    """For a step per row. Rows are scaled to a largest magnitude of 1, or squares may underflow."""

    def __init__(self, rows: Array, bits: int, signed: bool, counts: Array | None = None) -> None:
        """`counts` says how often each column occurs."""
        self.scales = np.abs(rows).max(axis=1).astype(np.float64)
        self.rows = (rows / np.where(self.scales == 0, 1, self.scales)[:, None]).astype(np.float32)
        self.bits, self.signed, self.counts = bits, signed, counts

    def change(self, steps: Array) -> Any:
        rounded = fake_quantize(self.rows, steps.astype(np.float32), self.bits, self.signed, 0)
        return np.subtract(rounded, self.rows, out=rounded)

    def summed_squares(self, values: Array) -> Any:
        if self.counts is None:
            return np.einsum("ij,ij->i", values, values)
        return values**2 @ self.counts

    def least_squares(self) -> Array:
        """Tries steps evenly on a log scale, up to a little more than clips nothing, then zooms."""
        low, high = FakeQuantizeProp(bits=self.bits, signed=self.signed).bounds
        unclipped = np.maximum(self.rows.max(axis=1) / high, self.rows.min(axis=1) / (low or -1))
        finest = np.average(np.abs(self.rows), axis=1, weights=self.counts) / (high - low)
        finest, best = (np.where(self.scales == 0, 1, each) for each in (finest, unclipped))
        count = np.clip(SEARCH_BUDGET // self.rows.size, 12, 128)
        spacing, offsets = np.log(best / finest) / count, np.arange(-count, count // 4)
        for _ in range(1 + ZOOMS):
            candidates = best * np.exp(offsets[:, None] * spacing)
            errors = [self.summed_squares(self.change(steps)) for steps in candidates]
            best = _least(candidates, np.array(errors))
            spacing, offsets = spacing / 5, np.arange(-4, 5)
        return best

    def result(self, steps: Array) -> Fit:
        lost, total = (
            self.summed_squares(x) @ self.scales**2 for x in (self.change(steps), self.rows)
        )
        return Fit(steps * self.scales, float(np.sqrt(lost / total)) if total else 0.0)
