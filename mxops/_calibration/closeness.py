"""How near a quantized net's outputs are to the float net's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mxops._core import Array

import numpy as np

RUINED_BELOW = 3.0
"""In dB of the variation. The error then has half the power of all that the net has to say."""


@dataclass(frozen=True)
class Closeness:
    """Signal over error in dB, of the output where that is least."""

    decibels: float
    of_variation: float
    """With only what varies as the signal. A large constant part would hide any error."""

    @property
    def error_share(self) -> float:
        """The root mean square of the error, over that of the variation."""
        return float(10 ** (-self.of_variation / 20))

    @property
    def is_ruined(self) -> bool:
        return not self.of_variation >= RUINED_BELOW


def closeness(
    found: Sequence[Sequence[Array]], wanted: Sequence[Sequence[Array]], inputs: Sequence[Array]
) -> Closeness:
    """The outputs are by batch. `inputs` has each batch's first, which a net may only touch up."""
    plain, varying = [math.inf], [math.inf]
    for got, exact in zip(zip(*found), zip(*wanted)):
        error = sum(map(_squared_error, got, exact))
        plain.append(_decibels(sum(map(_energy, exact)), error))
        signals = [_variation(exact)]
        if all(y.shape == x.shape for y, x in zip(exact, inputs)):
            signals.append(_variation([y - x for y, x in zip(exact, inputs)]))
        # What is constant, or the input itself, can only be judged by its size.
        signals = [each for each in signals if each > 1e-6 * sum(map(_energy, exact))]
        varying.append(_decibels(min(signals), error) if signals else plain[-1])
    return Closeness(min(plain), min(varying))


def relative_error(found: Sequence[Sequence[Array]], wanted: Sequence[Sequence[Array]]) -> float:
    """The squared error over the signal, summed over the outputs. They are by batch."""
    return sum(
        sum(map(_squared_error, got, exact)) / (sum(map(_energy, exact)) or 1)
        for got, exact in zip(zip(*found), zip(*wanted))
    )


def are_alike(found: Sequence[Array], wanted: Sequence[Array]) -> bool:
    """As the outputs of two ways to compute one float net are."""
    has_shapes = [each.shape for each in found] == [each.shape for each in wanted]
    return has_shapes and relative_error([found], [wanted]) < 1e-6


def _energy(values: Array) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())


def _squared_error(found: Array, wanted: Array) -> float:
    """Where the float net is finite: it may mask scores with infinity."""
    if found.shape != wanted.shape:
        return _energy(wanted)
    counts = np.isfinite(wanted)
    error = np.square(found[counts].astype(np.float64) - wanted[counts]).sum()
    return float(error) if np.isfinite(error) else math.inf


def _variation(batches: Sequence[Array]) -> float:
    """About the mean of all values."""
    values = np.concatenate([each[np.isfinite(each)] for each in batches]).astype(np.float64)
    return float(values.var() * values.size) if values.size else 0.0


def _decibels(signal: float, error: float) -> float:
    if error == 0:
        return math.inf
    return 10 * math.log10(signal / error) if signal / error > 0 else -math.inf
