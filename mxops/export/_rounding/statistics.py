"""What a graph's values are like on the user's data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from mxops._core import Array
from mxops._graph import Graph, Grid, Value
from mxops._graph.running import evaluate

import numpy as np

Batches = Sequence[Mapping[str, Array]]

BINS = 4096


@dataclass(frozen=True)
class Statistics:
    """A histogram of the values that are not zero, and three numbers for each slice of axis 1."""

    values: Array
    counts: Array
    means: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, array: Array) -> Statistics:
        channels = (
            array.reshape(len(array), array.shape[1], -1) if array.ndim > 1 else array[None, None]
        )
        lows, highs = channels.min(axis=(0, 2)), channels.max(axis=(0, 2))
        counts, edges = np.histogram(array[array != 0], BINS, (lows.min(), highs.max()))
        values = (edges[1:] + edges[:-1])[counts > 0] / 2
        return cls(values, counts[counts > 0], channels.mean(axis=(0, 2), dtype=float), lows, highs)

    @classmethod
    def joined(cls, parts: Sequence[Statistics]) -> Statistics:
        values = np.concatenate([part.values for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        alike = [part for part in parts if part.means.shape == parts[0].means.shape]
        means = np.mean([part.means for part in alike], axis=0)
        lows = np.min([part.lows for part in alike], axis=0)
        return cls(values, counts, means, lows, np.max([part.highs for part in alike], axis=0))

    def error_on(self, grid: Grid) -> float:
        """The mean squared error, in squared steps."""
        errors = (grid.decode(grid.encode(self.values)) - self.values) / grid.spacing
        return float(np.square(errors) @ self.counts / max(self.counts.sum(), 1))


def gather(graph: Graph, values: Iterable[Value], batches: Batches) -> dict[Value, Statistics]:
    """Those that are not finite, as behind a mask, count as zero."""
    parts: dict[Value, list[Statistics]] = {value: [] for value in values}
    for batch in batches:
        for found, array in zip(parts.values(), evaluate(graph, batch, list(parts))):
            is_finite = np.isfinite(array)
            found.append(Statistics.of(array if is_finite.all() else np.where(is_finite, array, 0)))
    return {value: Statistics.joined(found) for value, found in parts.items()}
