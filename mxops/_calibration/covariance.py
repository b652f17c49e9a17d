"""How a layer's inputs vary together, and so what errors in its weights do to its output."""

from __future__ import annotations

from mxops._calibration.rounding import SEARCHED_BITS, Rounder
from mxops._core import Array

import numpy as np
import scipy.linalg

WIDENINGS = (0.9, 1.03, 1.18)
"""Error feedback pushes weights outwards, so it takes a trial to know a filter's best step."""
DOUBT = 0.6
"""The weight of the prior against the patches, when there are as many of those as inputs."""
LEAST_DAMPING = 0.001
SHARE_OF_TYPICAL = 0.4
"""In an input's variance under the prior. A channel that was quiet may be busy on other data."""
LEAST_INDEPENDENCE = 0.02
"""Of the taps, under the prior."""


class Covariance:
    """That of the patches, plus a prior that counts the more the fewer they are.

    The prior has unrelated channels, whose neighbouring pixels are alike. A diagonal one would keep
    a channel's taps from making up for each other's errors, which they do on any data.
    """

    def __init__(self, patches: Array, variances: Array, taps: int) -> None:
        groups, count, inputs = patches.shape
        self.matrix = patches.swapaxes(1, 2) @ patches
        by_tap = self.matrix.reshape(groups, taps, inputs // taps, taps, inputs // taps)
        within_channels = np.einsum("gacbc->gabc", by_tap)  # A view.
        typical = variances.mean(axis=1, keepdims=True)
        typical = np.where(typical > 1e-20, typical, 1)
        sizes = np.sqrt(variances + SHARE_OF_TYPICAL * (typical - variances))
        sizes = sizes.reshape(groups, taps, 1, -1)
        likeness = _likeness(within_channels.sum(axis=(0, 3)), groups * count * inputs // taps)
        prior = sizes * likeness[..., None] * sizes.swapaxes(1, 2)
        within_channels += DOUBT * (inputs / count) ** 1.5 * prior
        np.einsum("gii->gi", self.matrix)[:] += LEAST_DAMPING * (0.9 * variances + 0.1 * typical)

        self.order = variances.argsort(axis=1, kind="stable")[:, None]
        self.factor = np.empty_like(self.matrix)
        for matrix, factor, (order,) in zip(self.matrix, self.factor, self.order):
            matrix[order].take(order, axis=1, out=matrix, mode="clip")
            # The transpose is the same matrix, in the layout that LAPACK wants.
            factor[:] = scipy.linalg.cholesky(matrix.T, check_finite=False).T

    def refit(self, patches: Array, errors: Array) -> Array:
        """The change of the weights that takes the most away from the output's `errors`."""
        slopes = self._sorted(errors.swapaxes(1, 2) @ patches)
        changes = [
            scipy.linalg.cho_solve((factor.T, False), slope.T, check_finite=False).T
            for factor, slope in zip(self.factor, slopes)
        ]
        return self._unsorted(np.stack(changes))

    def round(self, weights: Array, steps: Array, rounder: Rounder) -> tuple[Array, Array]:
        """The best of some steps near those given, and the levels. Groups may share the steps."""
        weights = self._sorted(weights)
        if not 1 < rounder.bits <= SEARCHED_BITS:
            levels = rounder.with_feedback(weights / steps, self.factor)
        else:
            least, levels = np.full_like(steps, np.inf), np.zeros_like(weights)
            for tried in [steps * widening for widening in WIDENINGS]:
                found = rounder.with_feedback(weights / tried, self.factor)
                errors = np.square((found * tried - weights) @ self.factor, dtype=np.float64)
                errors = errors.sum(axis=2).reshape(-1, *steps.shape).sum(axis=0)
                is_better = errors < least
                least = np.minimum(least, errors)
                steps, levels = (
                    np.where(is_better, tried, steps),
                    np.where(is_better, found, levels),
                )
        return steps, self._unsorted(rounder.swept(levels, weights / steps, self.matrix))

    def _sorted(self, values: Array) -> Array:
        return np.take_along_axis(values, self.order, axis=2)

    def _unsorted(self, values: Array) -> Array:
        return np.take_along_axis(values, self.order.argsort(axis=2), axis=2)


def _likeness(covariance: Array, samples: int) -> Array:
    """The taps' correlations, as far as so many samples can tell."""
    sizes = np.sqrt(covariance.diagonal()) + 1e-15
    trust = (1 - LEAST_INDEPENDENCE) * samples / (samples + 4 * len(sizes))
    likeness = trust * covariance / np.outer(sizes, sizes)
    np.fill_diagonal(likeness, 1)
    return np.asarray(likeness)
