"""The table and the chart of a run."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import mxops
from mxops._runtime import backend

import mxnet as mx
from matplotlib.figure import Figure

from targets import Target, targets
from timing import Samples, ratio, spread

PEERS = ("MXNet usual", "MXNet", "PyTorch", "NumPy", "Python op")
NAMES = {"MXNet usual": "MXNet, usual", "MXNet": "MXNet, fastest"}


def machine() -> str:
    cpu = re.findall(r"(?:model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{cpu[1]} (family {cpu[0]}), {os.cpu_count()} cores, {backend.current()} kernels. "
        f"mxops {mxops.__version__}, MXNet {mx.__version__}, PyTorch {version('torch')}, "
        f"NumPy {version('numpy')}, Python {platform.python_version()}."
    )


def _table(title: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _number(value: float) -> str:
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f}"


def _time(samples: Samples) -> str:
    return f"{_number(1e6 * median(samples))} ±{spread(samples):.0%}"


def _target(target: Target) -> list[str]:
    ends = sorted({min(target.ratios.values()), max(target.ratios.values())})
    misses = "; ".join(f"{name} {_number(x)}x".strip() for name, x in target.misses().items())
    return [
        target.what,
        f"{'≥' if target.at_least else '≤'} {target.limit}x",
        " to ".join(f"{_number(x)}x" for x in ends),
        f"**no**: {misses}" if misses else "yes",
    ]


def _cells(row: dict[str, Any], direction: str, peers: Sequence[str]) -> list[str]:
    timings = row[direction]
    cells = [_time(timings["mxops"]), _number(ratio(timings["mxops"], timings["copy"]))]
    for peer in peers:
        if peer in timings:
            cells.append(_number(ratio(timings[peer], timings["mxops"])))
        else:
            cells.append("wrong" if peer.split()[0] in row[f"{direction} disagreeing"] else "")
    return cells


def markdown(results: dict[str, Any]) -> str:
    parts = [
        f"{machine()}\n\n![Time of the six operators](benchmarks.png)\n",
        _table("Targets", ["", "Target", "Measured", "Met"], map(_target, targets(results))),
    ]
    backward_peers = ("MXNet", "PyTorch")
    headings = ["", "Forward, µs", "÷ copy", *(NAMES.get(peer, peer) for peer in PEERS)]
    headings += ["Backward, µs", "÷ copy", *backward_peers]
    for title, rows in {**results["two threads"], **results["one thread"]}.items():
        lines = [
            [row["label"], *_cells(row, "forward", PEERS), *_cells(row, "backward", backward_peers)]
            for row in rows
        ]
        parts.append(_table(title, headings, lines))

    calls = {
        "node in a bound graph": results["calls"]["node"],
        "imperative": results["calls"]["imperative"],
    }
    lines = [
        [f"{kind}, {who}", _time(s)]
        for kind, timings in calls.items()
        for who, s in timings.items()
    ]
    parts.append(_table("A call on 256 elements", ["", "µs"], lines))
    lines = [[kind, _time(samples)] for kind, samples in results["training"].items()]
    parts.append(_table("A training step", ["", "µs"], lines))
    lines = [
        [
            row["label"],
            *("" if row[k] is None else f"{max(row[k], 0):.2f}" for k in ("mxops", "MXNet")),
        ]
        for row in results["memory"]
    ]
    parts.append(_table("Peak extra memory, in inputs", ["", "mxops", "MXNet"], lines))
    return "\n".join(parts)


def chart(results: dict[str, Any]) -> Figure:
    six = next(iter(results["two threads"].values()))
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="Forward pass, ms (lower is better)")
    contenders = ("copy", "mxops", "PyTorch", "MXNet", "MXNet usual", "NumPy", "Python op")
    width = 0.85 / len(contenders)
    for place, name in enumerate(contenders):
        heights = [1e3 * median(row["forward"].get(name, [0])) for row in six]
        offset = (place - (len(contenders) - 1) / 2) * width
        colour = "0.7" if name == "copy" else None
        axes.bar(
            [i + offset for i in range(len(six))],
            heights,
            width,
            label=NAMES.get(name, name),
            color=colour,
        )
    axes.set_xticks(range(len(six)), [row["label"].replace(" ", "\n") for row in six])
    axes.set_title(f"float32, 32x64x56x56, two threads\n{machine()}", fontsize=8)
    figure.legend(loc="outside lower center", ncols=len(contenders), frameon=False, fontsize=9)
    return figure
