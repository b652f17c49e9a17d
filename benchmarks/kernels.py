"""The other operators, dtypes, axes and layouts, summed up by group."""

from __future__ import annotations

from collections.abc import Iterator

from tqdm import tqdm

import contest
from rows import GROUPS
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, span

TITLE = "All kernels"
PROCESSES = [TWO_THREADS | WARM_HEAP]


def measure() -> Iterator[Case]:
    for row in tqdm([row for rows in GROUPS.values() for row in rows], TITLE):
        yield from contest.measure(row, rounds=9)


def table(results: Results) -> Table:
    lines = []
    for title, rows in GROUPS.items():
        forward, backward = (
            [results[row.case(direction)] for row in rows] for direction in contest.DIRECTIONS
        )
        ratios = [
            contest.against(forward, "copy"),
            contest.against(backward, "copy"),
            *(contest.against(forward + backward, peer) for peer in ("PyTorch", "MXNet")),
        ]
        lines.append([title, str(len(rows)), *map(span, ratios)])
    headings = ["", "Cases", "Copies, forward", "Copies, backward", "PyTorch", "MXNet, fastest"]
    behind = [
        name
        for name, samples in results.items()
        if min(contest.against([samples], "PyTorch"), default=1) < 1
    ]
    return Table(headings, lines, f"Slower than PyTorch: {', '.join(behind) or 'none'}.")
