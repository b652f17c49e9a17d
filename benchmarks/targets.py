"""The project's speed targets, held against a run."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

from rows import GROUPS
from timing import ratio

COPY_LIMITS = {"tanh": 3, "amax": 1.5, "channel_mean": 1.5}
"""The others may take 1.25 times as long as the copy."""


class Target(NamedTuple):
    what: str
    ratios: dict[str, float]
    limit: float
    at_least: bool

    def misses(self) -> dict[str, float]:
        sign = 1 if self.at_least else -1
        return {name: x for name, x in self.ratios.items() if sign * x < sign * self.limit}


def _against(rows: list[Any], peer: str, direction: str = "forward") -> dict[str, float]:
    """How many times as fast as the peer, or how many times as slow as the copy."""
    pairs = {
        r["label"]: (r[direction][peer], r[direction]["mxops"])
        for r in rows
        if peer in r[direction]
    }
    return {
        label: ratio(*(pair[::-1] if peer == "copy" else pair)) for label, pair in pairs.items()
    }


def targets(results: dict[str, Any]) -> Iterator[Target]:
    groups = results["two threads"]
    six = groups[next(iter(GROUPS))]
    yield Target(
        "The six: speed against MXNet's usual operators", _against(six, "MXNet usual"), 8, True
    )
    yield Target(
        "The six: speed against MXNet's fastest composition", _against(six, "MXNet"), 8, True
    )
    torch = _against(six, "PyTorch")
    yield Target("The six: speed against PyTorch", torch, 0.95, True)
    yield Target("Their geometric mean", {"": statistics.geometric_mean(torch.values())}, 1.5, True)
    for limit in (1.25, 1.5, 3):
        rows = [row for row in six if COPY_LIMITS.get(row["operator"], 1.25) == limit]
        names = ", ".join(row["operator"] for row in rows)
        yield Target(f"{names}: time against the copy", _against(rows, "copy"), limit, False)
    yield Target(
        "The six, backward: time against the copy", _against(six, "copy", "backward"), 1.5, False
    )

    others = [row for title, rows in groups.items() if title != "Sizes" for row in rows]
    yield Target(
        "Every operator, dtype, layout, factor and axis, forward: speed against MXNet",
        _against(others, "MXNet"),
        1,
        True,
    )
    yield Target("The same, against PyTorch", _against(others, "PyTorch"), 0.5, True)

    node, call = results["calls"]["node"], results["calls"]["imperative"]
    step = results["training"]
    for what, above, below, limit, at_least in (
        (
            "A node: speed against an empty Python CustomOp",
            node["Python op"],
            node["mxops"],
            8,
            True,
        ),
        ("An imperative call: time against `mx.nd.clip`", call["mxops"], call["MXNet"], 2, False),
        ("A W2A2 training step: time against float32", step["mxops"], step["float32"], 1.3, False),
        ("The same: speed against chained built-ins", step["chained"], step["mxops"], 2, True),
    ):
        yield Target(what, {"": ratio(above, below)}, limit, at_least)
