"""Tells a rare, huge value from a peak that carries the signal, which many samples have."""

from __future__ import annotations

import math

from mxops._core import Array

import numpy as np

RARE = 0.05
HUGE = 4


def outlying_samples(peaks: Array) -> Array:
    """The samples that dwarf the others. `peaks` has largest magnitudes, by place and sample."""
    count = peaks.shape[1]
    if count < 3:
        return np.zeros(0, np.intp)
    most = math.ceil(RARE * count)
    usual = np.sort(peaks, axis=1)[:, -most - 1, None]
    ratios = np.divide(peaks, usual, np.zeros_like(peaks), where=usual > 0).max(axis=0, initial=0)
    largest = ratios.argsort(kind="stable")[-most:]
    return np.sort(largest[ratios[largest] > HUGE])
