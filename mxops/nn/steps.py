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


@dataclass
class Fit:
    steps: Array
    """One per row. 0 for a row of zeros."""
    error: float
    """The root mean square of the change, over that of the values."""


def fit(rows: Array, bits: int, signed: bool, counts: Array | None = None) -> Fit:
    """`counts` says how often each column occurs."""
    scales = np.abs(rows).max(axis=1).astype(np.float64)
    rows = (rows / np.where(scales == 0, 1, scales)[:, None]).astype(np.float32)

    def summed_squares(values: Array) -> Any:
        return np.einsum("ij,ij->i", values, values) if counts is None else values**2 @ counts

    def errors(steps: Array) -> Any:
        return summed_squares(fake_quantize(rows, steps.astype(np.float32), bits, signed, 0) - rows)

    low, high = FakeQuantizeProp(bits=bits, signed=signed).bounds
    unclipped = np.maximum(rows.max(axis=1) / high, rows.min(axis=1) / (low or -1))
    magnitudes = np.average(np.abs(rows), axis=1, weights=counts)
    least, most = (np.where(scales == 0, 1, s) for s in (magnitudes / (high - low), unclipped))
    count = np.clip(SEARCH_BUDGET // rows.size, 12, 128)
    spacing = np.log(most / least) / count
    best, offsets = most, np.arange(-count, count // 4)
    for _ in range(1 + ZOOMS):
        candidates = best * np.exp(offsets[:, None] * spacing)
        table = np.array([errors(steps) for steps in candidates])
        best = candidates[table.argmin(axis=0), np.arange(len(rows))]
        spacing, offsets = spacing / 5, np.arange(-4, 5)
    lost, total = (each @ scales**2 for each in (table.min(axis=0), summed_squares(rows)))
    return Fit(best * scales, float(np.sqrt(lost / total)) if total else 0.0)
