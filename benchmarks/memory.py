"""Peak memory of an imperative forward and backward pass, beyond the arrays that it must make."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx

import peers
from rows import Row


def _status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def _extra_inputs(build: Callable[..., Any], row: Row) -> float:
    """In units of one input's size."""
    inputs = [mx.nd.random.normal(shape=row.shape) for _ in range(1 + (row.operator == "cross"))]
    graph = mx.nd.CachedOp(build(*(mx.sym.var(f"x{i}") for i in range(len(inputs)))))
    for x in inputs:
        x.attach_grad()
    incoming = mx.nd.ones_like(graph(*inputs))
    mx.nd.waitall()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status("VmRSS")
    with mx.autograd.record():
        output = graph(*inputs)
    output.backward(incoming)
    mx.nd.waitall()
    return float((_status("VmHWM") - before - 4 * output.size) / (4 * inputs[0].size))


def measure(row: Row) -> dict[str, Any]:
    builtins = getattr(peers, row.operator)(row.shape, **row.params).builtins
    ours = functools.partial(getattr(mxops, row.operator), **row.params)
    return {
        "label": row.label,
        "mxops": _extra_inputs(ours, row),
        "MXNet": min((_extra_inputs(build, row) for build in builtins), default=None),
    }
