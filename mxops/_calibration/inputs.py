"""The step and the zero point that quantize a layer's input with the least squared error."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import Array

import numpy as np

SAMPLED_VALUES = 2**16
SEARCHED_BITS = 10
"""With more, clipping gains next to nothing."""
CANDIDATES = 96
CLIPPING_COST = 4
"""Rounding errors are noise. Clipping errors follow the signal, and add up from layer to layer."""


@dataclass(frozen=True)
class InputLevels:
    bits: int
    step: float
    error: float
    """The mean squared error of each channel times its importance, summed."""
    signed: bool = False
    zero_point: int = 0
    zero_points: Array | None = None
    """For each channel, in place of the one."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of `fake_quantize`, after the step."""
        return {"bits": self.bits, "signed": self.signed, "zero_point": self.zero_point}


def fit_levels(pixels: Sequence[Array], bits: int, gains: Array, importance: Array) -> InputLevels:
    """For `pixels` times `gains`, not all zero. A channel's errors count by its `importance`."""
    values, channels, shares = _sample(pixels, gains.astype(np.float32))
    scale = float(np.abs(values).max())
    sums = _RunningSums(values.astype(np.float64) / scale, shares * importance[channels])
    step, zero, error = _least_squares(sums, 2**bits - 1)
    if bits == 1:
        magnitude, sign_error = sums.of_signs()
        if sign_error < error:
            return InputLevels(1, magnitude * scale, sign_error * scale**2, signed=True)
    is_signed = bits > 1 and zero == 2 ** (bits - 1)
    return InputLevels(bits, step * scale, error * scale**2, is_signed, 0 if is_signed else zero)


def fit_step(
    pixels: Sequence[Array], bits: int, gains: Array, importance: Array, zero_points: Array
) -> InputLevels:
    """The same, where each channel has its zero point already."""
    values, channels, shares = _sample(pixels, gains.astype(np.float32))
    top, weights = 2**bits - 1, shares * importance[channels]
    low, high = -zero_points[channels], top - zero_points[channels]

    def error(step: float) -> float:
        scaled = values / step
        squares = np.square(np.rint(scaled.clip(low, high)) - scaled)
        return float(weights @ np.where(squares > 1 / 4, clipping_cost(top) * squares, squares))

    best = float(np.abs(values).max()) / top
    for octaves in (np.arange(-5.0, 2), np.arange(-3, 4) / 4, np.arange(-2, 3) / 16):
        best = min(best * 2**octaves, key=lambda step: error(step) * step**2)
    return InputLevels(bits, best, error(best) * best**2, zero_points=zero_points)


def clipping_cost(top: int) -> float:
    """With few levels, much has to be clipped, and the next layer's refit makes up for it."""
    return CLIPPING_COST if top > 7 else 1


def _sample(pixels: Sequence[Array], gains: Array) -> tuple[Array, Array, Array]:
    """Values, their channels, and the share of a channel's values that each stands for.

    The largest are all there, since a few peaks may be the whole signal.
    """
    total, random = sum(part.size for part in pixels), np.random.default_rng(0)
    rate = SAMPLED_VALUES / total
    drawn = [random.integers(part.size, size=int(part.size * rate) + 1) for part in pixels]
    threshold = -1.0
    if rate < 1 / 2:
        common = [part.ravel()[at] * gains[at % len(gains)] for part, at in zip(pixels, drawn)]
        threshold = np.quantile(np.abs(np.concatenate(common)), 1 - rate / 2)
    values, channels, counts = [], [], []
    for part, at in zip(pixels, drawn):
        scaled = (part * gains).ravel()
        large = np.flatnonzero(np.abs(scaled) > threshold)
        small = at[np.abs(scaled[at]) <= threshold]
        for places, count in ((large, 1.0), (small, part.size / len(at))):
            values.append(scaled[places])
            channels.append(places % len(gains))
            counts.append(np.full(len(places), count * len(gains) / total))
    return np.concatenate(values), np.concatenate(channels), np.concatenate(counts)


class _RunningSums:
    """Over the sorted values, so that the error of a level takes two look-ups."""

    def __init__(self, values: Array, weights: Array) -> None:
        order = values.argsort(kind="stable")
        self.values, weights = values[order], weights[order]
        powers = np.stack([weights, weights * self.values, weights * self.values**2])
        self.sums: Array = np.pad(powers.cumsum(axis=1), ((0, 0), (1, 0)))

    def below(self, bounds: Array) -> Array:
        return self.sums[:, self.values.searchsorted(bounds)]

    def of_signs(self) -> tuple[float, float]:
        """The best magnitude for two levels of opposite sign, and its error."""
        count, total, squares = self.sums[:, -1]
        magnitude = (total - 2 * self.below(np.zeros(1))[1, 0]) / count
        return magnitude, squares - count * magnitude**2

    def errors(self, steps: Array, top: int) -> Array:
        """By step and zero point, for the codes from 0 to `top`."""
        levels = steps[:, None] * np.arange(-top, top + 1)

        def error(sums: Array) -> Array:
            return np.asarray(sums[2] - 2 * levels * sums[1] + levels**2 * sums[0])

        cost = clipping_cost(top)
        before, through = (self.below(levels + side * steps[:, None]) for side in (-0.5, 0.5))
        inner = error(through - before)
        running = inner.cumsum(axis=1)
        lowest = top - np.arange(top + 1)
        from_below = cost * error(before) + inner - running
        from_above = cost * error(self.sums[:, -1, None, None] - through) + running
        return np.asarray(from_below[:, lowest] + from_above[:, lowest + top])


def _least_squares(sums: _RunningSums, top: int) -> tuple[float, int, float]:
    """Tries steps on a log scale, from one that clips nothing downwards, then looks closer."""
    least, most = min(sums.values[0], 0), max(sums.values[-1], 0)
    whole = (most - least) / top
    if top >= 2**SEARCHED_BITS:
        step = (most - least) / (top - (least < 0 < most))
        return step, min(int(np.ceil(-least / step)), top), sums.sums[0, -1] * step**2 / 12
    best, spacing = whole, np.log(256) / CANDIDATES
    own = _own_step(sums.values, top)
    for offsets in (np.arange(-CANDIDATES, 8), np.arange(-8, 9) / 8):
        steps = np.append(best * np.exp(offsets * spacing), own)
        # Levels below zero that nothing uses would tie, and rounding would decide.
        errors = sums.errors(steps, top)[:, : top + 1 if least < 0 else 1]
        index, zero = np.unravel_index(errors.argmin(), errors.shape)
        best = steps[index]
    return float(best), int(zero), max(float(errors.min()), 0.0)


def _own_step(values: Array, top: int) -> list[float]:
    """Sorted values may already lie on levels, as pixels do. No search would hit those."""
    gaps, span = np.diff(values), values[-1] - values[0]
    gaps = gaps[gaps > 0]
    return [span / np.rint(span / gaps.min())] if 0 < len(gaps) <= top else []
