"""Interleaved timing."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping

Runner = Callable[[int], object]
"""Does its work that many times, and returns when all is finished."""

SAMPLE_SECONDS = 0.02
SETTLE_SECONDS = 0.005
"""For the last contender's threads to stop spinning."""


Samples = list[float]
"""Seconds per call, one for each round."""


def spread(samples: Samples) -> float:
    """The interquartile range, as a share of the median."""
    low, median, high = statistics.quantiles(samples, n=4)
    return (high - low) / median


def ratio(above: Samples, below: Samples) -> float:
    """Round by round, so that a change in the machine's load touches both sides."""
    return statistics.median(a / b for a, b in zip(above, below))


def _seconds(runner: Runner, times: int) -> float:
    start = time.perf_counter()
    runner(times)
    return (time.perf_counter() - start) / times


def race(runners: Mapping[str, Runner], rounds: int) -> dict[str, Samples]:
    """Each round gives every contender a warm-up and one sample."""
    calls = {}
    for name, runner in runners.items():
        runner(1)
        calls[name] = 1
        while _seconds(runner, calls[name]) * calls[name] < SAMPLE_SECONDS:
            calls[name] *= 2
    samples: dict[str, Samples] = {name: [] for name in runners}
    for _ in range(rounds):
        for name, runner in runners.items():
            time.sleep(SETTLE_SECONDS)
            runner(calls[name] // 4)
            samples[name].append(_seconds(runner, calls[name]))
    return samples


def repeating(call: Callable[[], object], finish: Callable[[], object] = lambda: None) -> Runner:
    def run(times: int) -> None:
        for _ in range(times):
            call()
        finish()

    return run
