"""What an export has saved."""

from __future__ import annotations

import statistics
import timeit
from collections.abc import Callable

from mxops._graph import Graph
from mxops._graph.labels import is_loss
from mxops._targets.result import Export
from mxops._verify.trials import random_inputs

TIMING_SECONDS = 0.3
LEAST_CALLS = 3


def compare_costs(model: Graph, export: Export) -> list[str]:
    both = Export(model, []), export
    before, after = (each.stored_bytes() for each in both)
    lines = [f"Size: {before:,} bytes of parameters before, {after:,} after"]
    if any(value.dtype == "float16" for value in model.values()):
        return [*lines, "Time: not measured, since MXNet has no float16 layers on a CPU"]
    if all(map(is_loss, model.outputs)):
        return [*lines, "Time: not measured, since all outputs are losses"]
    inputs = random_inputs(model, model.input_shapes, signed=True)
    slow, fast = (1e3 * _median_seconds(each.caller(inputs)) for each in both)
    return [*lines, f"Time: {slow:.3f} ms per call before, {fast:.3f} ms after"]


def _median_seconds(call: Callable[[], object]) -> float:
    samples: list[float] = []
    while len(samples) <= LEAST_CALLS or sum(samples[1:]) < TIMING_SECONDS:
        samples.append(timeit.timeit(call, number=1))
    return statistics.median(samples[1:])
