"""The six core operators beside all their peers."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import contest
from rows import SIX
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, duration, span

TITLE = "Core operators"
PROCESSES = [TWO_THREADS | WARM_HEAP]


def measure() -> Iterator[Case]:
    for row in tqdm(SIX, TITLE):
        yield from contest.measure(row, rounds=21, with_numpy=True)


def table(results: Results) -> Table:
    rows = []
    for direction in contest.DIRECTIONS:
        for row in SIX:
            samples = results[row.case(direction)]
            ratios = [
                contest.against([samples], peer)
                for peer in ("copy", "PyTorch", "MXNet", "MXNet usual")
            ]
            rows.append(
                [f"`{row.operator}` {direction}", duration(samples["mxops"]), *map(span, ratios)]
            )
    return Table(["", "Time", "Copies", "PyTorch", "MXNet, fastest", "MXNet, usual"], rows)


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="Forward pass, ms (lower is better)")
    labels = {"MXNet": "MXNet, fastest", "MXNet usual": "MXNet, usual"}
    contenders = ("copy", "mxops", "PyTorch", "MXNet", "MXNet usual", "NumPy", "Python op")
    width = 0.85 / len(contenders)
    for place, name in enumerate(contenders):
        axes.bar(
            np.arange(len(SIX)) + (place - (len(contenders) - 1) / 2) * width,
            [1e3 * median(results[row.case("forward")].get(name, [0])) for row in SIX],
            width,
            label=labels.get(name, name),
            color="0.7" if name == "copy" else None,
        )
    axes.set_xticks(range(len(SIX)), [row.label.replace(" ", "\n") for row in SIX])
    figure.legend(loc="outside lower center", ncols=len(contenders), frameon=False, fontsize=9)
    return figure
