"""Takes weights to whole levels. Arrays are by group, filter and input, in units of a step."""

from __future__ import annotations

from mxops._core import Array
from mxops.ops.fake_quantize import FakeQuantizeProp

import numpy as np

CANDIDATES = 16
SEARCHED_BITS = 6
"""With more, clipping gains next to nothing."""
BLOCK = 64
"""So many inputs are rounded one by one, between products of whole matrices."""
SLACK = 0.45
"""Of the way to the next level. Float weights keep so much of their place, for training."""


class Rounder:
    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.low, self.high = FakeQuantizeProp(bits=bits, signed=True).bounds

    def nearest(self, values: Array) -> Array:
        if self.bits == 1:
            return np.where(values < 0, np.float32(-1), np.float32(1))
        return np.asarray(np.minimum(np.maximum(np.rint(values), self.low), self.high))

    def steps(self, filters: Array, variances: Array) -> Array:
        """For each filter, that of the least error, where each input counts by its variance."""
        largest = np.maximum(filters.max(axis=2) / self.high, filters.min(axis=2) / self.low)
        largest = largest[..., None]
        if self.bits > SEARCHED_BITS:
            return np.asarray(largest)
        unclipped = filters / np.where(largest > 0, largest, 1)
        shares = np.geomspace(min(0.08 * self.bits, 0.3), 1, CANDIDATES, dtype=np.float32)
        errors = []
        for share in shares:
            scaled = unclipped / share
            errors.append(
                np.square(self.nearest(scaled) - scaled) @ variances[..., None] * share**2
            )
        return np.asarray(largest * shares[np.argmin(errors, axis=0)])

    def with_feedback(self, values: Array, factor: Array) -> Array:
        """Rounds the inputs from the last to the first. Each makes up for the errors before it.

        `factor` is the lower Cholesky factor of the inputs' covariance. This gives the levels of
        GPTQ (Frantar et al., arXiv 2210.17323) without an inverse.
        """
        exact = np.ascontiguousarray(values.swapaxes(1, 2))
        levels, errors = np.empty_like(exact), np.zeros_like(exact)
        diagonal = np.diagonal(factor, axis1=1, axis2=2)
        for start, end in _blocks(exact.shape[1]):
            shares = (factor[:, start:, start:end] / diagonal[:, None, start:end]).swapaxes(1, 2)
            aims = exact[:, start:end] + shares[:, :, end - start :] @ errors[:, end:]
            within = np.ascontiguousarray(shares[:, :, None, : end - start])
            for i in reversed(range(start, end)):
                owed = (within[:, i - start] @ errors[:, start:end])[:, 0]
                levels[:, i] = self.nearest(aims[:, i - start] + owed)
                errors[:, i] = exact[:, i] - levels[:, i]
        return levels.swapaxes(1, 2)

    def swept(self, levels: Array, values: Array, covariance: Array) -> Array:
        """Moves each level in turn to where the output's error is least, given all others."""
        levels = np.array(levels.swapaxes(1, 2), order="C")
        errors = np.ascontiguousarray(values.swapaxes(1, 2)) - levels
        diagonal = np.diagonal(covariance, axis1=1, axis2=2)
        for start, end in _blocks(levels.shape[1]):
            shares = covariance[:, start:end] / diagonal[:, start:end, None]
            aims = levels[:, start:end] + shares @ errors
            moves = np.zeros_like(aims)
            for i in reversed(range(start, end)):
                made_up = (shares[:, i - start, None, start:end] @ moves)[:, 0]
                moves[:, i - start] = self.nearest(aims[:, i - start] - made_up) - levels[:, i]
            levels[:, start:end] += moves
            errors[:, start:end] -= moves
        return levels.swapaxes(1, 2)

    def trainable(self, levels: Array, values: Array) -> Array:
        """Near `values`, yet rounding to `levels`, and inside the range that has a gradient."""
        reach = SLACK * (2 if self.bits == 1 else 1)
        near = levels + np.clip(values - levels, -reach, reach)
        return np.asarray(near.clip(self.low + SLACK / 16, self.high - SLACK / 16))

    def without_zeros(self, steps: Array) -> Array:
        """Any step keeps a filter of zeros, so it gets one to train with. One bit has no zero."""
        typical = np.median(steps[steps > 0]) if steps.any() else 2.0**-self.bits
        return np.where(steps > 0, steps, np.float32(typical * (1 if self.bits > 1 else 2**-20)))


def _blocks(count: int) -> list[tuple[int, int]]:
    return [(max(0, end - BLOCK), end) for end in range(count, 0, -BLOCK)]
