"""What a graph's values are like on the user's data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mxops._core import Array
from mxops._graph import Grid, Node, Value
from mxops._graph.grid import MAX_BITS

import numpy as np

BINS = 4096
TOP = 2**MAX_BITS - 1
SHARES = np.geomspace(1, 1 / 32, 64)
CLIPPING_COST = 64
"""Far more than for a layer's input, since no refit makes up for it, and sums hand it on."""


@dataclass(frozen=True)
class Statistics:
    """A histogram of the values that are not zero, and the range of each slice of axis 1."""

    values: Array
    counts: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, value: Value, array: Array) -> Statistics:
        """What is not finite, as behind a mask, counts as zero."""
        array = array if np.isfinite(array).all() else np.nan_to_num(array, posinf=0, neginf=0)
        channels = (
            array.reshape(len(array), array.shape[1], -1) if array.ndim > 1 else array[None, None]
        )
        lows, highs = channels.min(axis=(0, 2)), channels.max(axis=(0, 2))
        kept, weights = channels[channels != 0], None
        if (slopes := slopes_of(value.sole_reader)).size in (1, len(lows)):
            # What a PReLU all but silences may as well be clipped.
            weights = np.where(channels < 0, np.square(slopes).reshape(-1, 1), 1)[channels != 0]
        low, width = lows.min(), (highs.max() - lows.min()) / BINS or np.float32(1)
        counts = np.bincount(((kept - low) / width).astype(np.intp), weights)
        (bins,) = counts.nonzero()
        values = np.minimum(low + (bins + 0.5) * float(width), highs.max())
        return cls(values, counts[bins], lows, highs)

    @classmethod
    def joined(cls, parts: Sequence[Statistics]) -> Statistics:
        values = np.concatenate([part.values for part in parts])
        counts = np.concatenate([part.counts for part in parts])
        alike = [part for part in parts if part.lows.shape == parts[0].lows.shape]
        lows = np.min([part.lows for part in alike], axis=0)
        return cls(values, counts, lows, np.max([part.highs for part in alike], axis=0))

    def byte_grid(self) -> Grid:
        """That of the least error, where each end of the range may be cut short."""

        def reaches(sizes: Array, extreme: float) -> tuple[Array, Array]:
            ends = max(extreme, 0) * SHARES
            return ends, np.square(np.maximum(sizes - ends[:, None], 0)) @ self.counts

        below, lost_below = reaches(-self.values, -self.lows.min())
        above, lost_above = reaches(self.values, self.highs.max())
        steps = (below[:, None] + above) / (TOP - (below[0] > 0 < above[0]))
        errors = steps**2 / 12 * self.counts.sum() + CLIPPING_COST * (
            lost_below[:, None] + lost_above
        )
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        step = np.array(np.float32(steps[low, high]), float)
        return Grid(MAX_BITS, step, min(math.ceil(below[low] / step), TOP))

    def error_on(self, grid: Grid) -> float:
        """The mean squared error, in squared steps."""
        errors = (grid.decode(grid.encode(self.values)) - self.values) / grid.spacing
        return float(np.square(errors) @ self.counts / (self.counts.sum() or 1))


def slopes_of(node: Node | None) -> Array:
    """Those of a leaky ReLU or a PReLU. Other nodes have none."""
    kind = node and node.op == "LeakyReLU" and node.settings["act_type"]
    if node and kind == "prelu" and node.inputs[1].constant is not None:
        return node.inputs[1].constant
    return np.array([node.settings["slope"]] if node and kind == "leaky" else [])
