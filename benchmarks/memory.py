"""Peak memory of an imperative forward and backward pass, beyond the arrays that it must make."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx
from tqdm import tqdm

import peers
from rows import GROUPS, SIX, Row
from topic import LEAN_HEAP, TWO_THREADS, Case, Results, Table, span

TITLE = "Memory"
PROCESSES = [TWO_THREADS | LEAN_HEAP]

ROWS = {
    "Core operators": SIX,
    **{t: GROUPS[t] for t in ("Quantizers", "`fake_quantize`", "Rearrangements", "`cross`")},
}


def status_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _extra_inputs(build: Callable[..., Any], row: Row) -> float:
    """In units of one input's size."""
    inputs = [mx.nd.array(x) for x in row.inputs()]
    graph = mx.nd.CachedOp(build(*(mx.sym.var(f"x{i}") for i in range(len(inputs)))))
    for x in inputs:
        x.attach_grad()
    incoming = mx.nd.ones_like(graph(*inputs))
    mx.nd.waitall()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    with mx.autograd.record():
        output = graph(*inputs)
    output.backward(incoming)
    mx.nd.waitall()
    return max(
        0.0, float(status_bytes("VmHWM") - before - 4 * output.size) / int(4 * inputs[0].size)
    )


def measure() -> Iterator[Case]:
    for row in tqdm([row for rows in ROWS.values() for row in rows], TITLE):
        ours = functools.partial(getattr(mxops, row.operator), **row.params)
        peaks = {"mxops": [_extra_inputs(ours, row)]}
        if builtins := getattr(peers, row.operator)(row.shape, **row.params).builtins:
            peaks["MXNet"] = [min(_extra_inputs(build, row) for build in builtins)]
        yield Case(row.label, peaks, "inputs")


def table(results: Results) -> Table:
    def peaks(rows: list[Row], who: str) -> str:
        return span(peak for row in rows for peak in results[row.label].get(who, []))

    lines = [[title, peaks(rows, "mxops"), peaks(rows, "MXNet")] for title, rows in ROWS.items()]
    return Table(["", "mxops", "MXNet, leanest"], lines)
