"""Forward passes from tiny arrays to ones far beyond the cache, and on one thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from tqdm import tqdm

import contest
from rows import MAIN, SIX, extents
from topic import ONE_THREAD, TWO_THREADS, WARM_HEAP, Case, Results, Table, span

TITLE = "Sizes and threads"
PROCESSES = [TWO_THREADS | WARM_HEAP, ONE_THREAD | WARM_HEAP]

ROWS = [row for row in SIX if row.operator in ("tanh", "channel_mean", "pixel_shuffle")]
SHAPES = {2: [(1, 4, 8, 8), (1, 16, 32, 32), (1, 64, 56, 56), (160, 64, 56, 56)], 1: [MAIN]}
"""By the number of threads."""


def measure() -> Iterator[Case]:
    threads = contest.threads()
    for row in tqdm([replace(r, shape=shape) for shape in SHAPES[threads] for r in ROWS], TITLE):
        (case,) = contest.measure(row, rounds=5, directions=["forward"], with_numpy=True)
        yield case._replace(name=f"{row.label} threads={threads}")


def table(results: Results) -> Table:
    lines = []
    for threads, shapes in SHAPES.items():
        for shape in shapes:
            cases = [results[f"{replace(r, shape=shape).label} threads={threads}"] for r in ROWS]
            ratios = [contest.against(cases, peer) for peer in ("PyTorch", "MXNet", "NumPy")]
            lines.append([extents(shape), str(threads), *map(span, ratios)])
    return Table(["Shape", "Threads", "PyTorch", "MXNet, fastest", "NumPy"], lines)
