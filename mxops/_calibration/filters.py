"""Fits a layer's weights to sampled patches: refit, round, and restore each mean and spread."""

from __future__ import annotations

from dataclasses import dataclass

from mxops._calibration.covariance import Covariance
from mxops._calibration.geometry import Geometry
from mxops._calibration.rounding import Rounder
from mxops._core import Array

import numpy as np

FEWEST_PATCHES, MOST_PATCHES = 12_000, 64_000
USUAL_PATCH_VALUES, MOST_PATCH_VALUES = 2**25, 2**26
"""A narrow layer can afford more patches, and a very wide one only fewer."""
WIDEST = 8192
"""The covariance of more inputs would take too much memory and time."""
FEWEST_FOR_MOMENTS = 16
"""With fewer patches, a mean or a spread is mostly chance."""
SPREAD_GAINS = (0.7, 1.4)


@dataclass(frozen=True)
class Aim:
    """What the filters should give, without their bias. By group, patch and filter."""

    outputs: Array
    """The float net's."""
    counts: Array
    """How many pixels each patch stands for."""
    owed: Array | None = None
    """What a sum after the layer lacks in its other term."""
    keeps_spread: bool = True

    def mean(self, values: Array) -> Array:
        return np.asarray((self.counts / self.counts.sum())[None] @ values)

    @property
    def total(self) -> Array:
        if self.owed is None:
            return self.outputs
        # A filter that a BatchNorm has all but silenced must not turn into another.
        own = np.sqrt(self.mean(np.square(self.outputs - self.mean(self.outputs))))
        extra = np.sqrt(self.mean(np.square(self.owed)))
        share = np.divide(own, extra, np.ones_like(own), where=extra > own)
        return np.asarray(self.outputs + share * self.owed)


@dataclass(frozen=True)
class Filters:
    weights: Array
    """By group, filter and input."""
    shifts: Array
    """To add to the bias. By group and filter."""


@dataclass(frozen=True)
class FittedFilters:
    unrounded: Filters
    rounded: Filters
    trainable: Array
    """Float weights that `steps` take to the rounded ones."""
    steps: Array | None


def patches_wanted(geometry: Geometry, most_values: int = MOST_PATCH_VALUES) -> int:
    size = geometry.groups * geometry.fan_in + geometry.filter_count
    usual = min(max(USUAL_PATCH_VALUES // size, FEWEST_PATCHES), MOST_PATCHES)
    return max(FEWEST_FOR_MOMENTS, min(usual, min(most_values, MOST_PATCH_VALUES) // size))


def fit_filters(
    weights: Array, patches: Array, aim: Aim, bits: int | None, shifts: bool, shared_steps: bool
) -> FittedFilters:
    """`weights` is by group, filter, tap and channel. With no `bits`, nothing is rounded.

    `patches`, by group, patch and input, is overwritten. `shifts` says whether the bias may change.
    If not, the weights see to the means as well.
    """
    taps, weights = weights.shape[2], weights.reshape(*weights.shape[:2], -1)
    has_moments = patches.shape[1] >= FEWEST_FOR_MOMENTS
    unit = max(patches.max(), -patches.min()) or np.float32(1)  # Or squares might underflow.
    patches /= unit
    weights, wanted, spread_of = weights * unit, aim.total, aim.outputs
    means, wanted_means = np.zeros_like(patches[:, :1]), np.zeros_like(wanted[:, :1])
    if shifts and has_moments:
        means, wanted_means = aim.mean(patches), aim.mean(wanted)
        patches -= means
        wanted, spread_of = wanted - wanted_means, spread_of - aim.mean(spread_of)
    roots = np.sqrt(aim.counts / aim.counts.mean())[:, None]
    patches *= roots
    wanted, spread_of = wanted * roots, spread_of * roots

    def finished(weights: Array) -> Filters:
        return Filters(weights / unit, (wanted_means - means @ weights.swapaxes(1, 2))[:, 0])

    variances = np.einsum("gpi,gpi->gi", patches, patches)
    covariance = Covariance(patches, variances, taps) if weights.shape[2] <= WIDEST else None
    if covariance:
        weights = weights + covariance.refit(patches, wanted - patches @ weights.swapaxes(1, 2))
    if bits is None:
        return FittedFilters(finished(weights), finished(weights), weights / unit, None)

    rounder = Rounder(bits)
    steps = rounder.steps(weights, variances + 0.02 * variances.mean() + 1e-30)
    steps = rounder.without_zeros(steps.max(axis=0, keepdims=True) if shared_steps else steps)
    if covariance:
        steps, levels = covariance.round(weights, steps, rounder)
    else:
        levels = rounder.nearest(weights / steps)
    exact = weights / steps
    if has_moments and aim.keeps_spread and not shared_steps:
        steps = steps * _spread_gains(patches @ (levels * steps).swapaxes(1, 2), spread_of)
    trainable = rounder.trainable(levels, exact) * steps / unit
    return FittedFilters(
        finished(weights), finished(levels * steps), trainable, steps.ravel() / unit
    )


def nearest_steps(weight: Array, axis: int, bits: int) -> Array:
    """For weights that must stay as they are, and so go to their nearest levels."""
    rows = np.moveaxis(weight, axis, 0).reshape(1, weight.shape[axis], -1).astype(np.float32)
    rounder = Rounder(bits)
    return rounder.without_zeros(rounder.steps(rows, np.ones_like(rows[:, 0]))).ravel()


def _spread_gains(found: Array, wanted: Array) -> Array:
    """Rounding and least squares both shrink a signal, and layer upon layer it would fade."""
    has, needs = (np.square(each, dtype=np.float64).sum(axis=1) for each in (found, wanted))
    ratios = np.divide(needs, has, np.ones_like(has), where=has > 0)
    return np.asarray(np.sqrt(ratios).clip(*SPREAD_GAINS)[..., None], np.float32)
