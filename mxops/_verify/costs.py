"""What an export has saved."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping

from mxops._core import Array
from mxops._graph import Graph
from mxops._graph.labels import drop_labels, is_supplied
from mxops._graph.running import bind
from mxops._passes.guard import guard_fusions
from mxops._verify.trials import random_inputs

TIMING_SECONDS = 0.3
LEAST_CALLS = 3


def compare_costs(before: Graph, after: Graph) -> list[str]:
    sizes = [sum(array.nbytes for array in each.parameters().values()) for each in (before, after)]
    lines = ["Size: {:,} bytes of parameters before, {:,} after".format(*sizes)]
    graphs = before.copy(), after.copy()
    for graph in graphs:
        drop_labels(graph)
    guard_fusions(graphs[0])
    if any(value.dtype == "float16" for value in before.values()):
        return [*lines, "Time: not measured, since MXNet has no float16 layers on a CPU"]
    if not all(is_supplied(before, value) for value in graphs[0].variables().values()):
        return [*lines, "Time: not measured, since the outputs need labels"]
    inputs = random_inputs(before, before.input_shapes, signed=True)
    slow, fast = (1e3 * _seconds_per_call(graph, inputs) for graph in graphs)
    return [*lines, f"Time: {slow:.3f} ms per call before, {fast:.3f} ms after"]


def _seconds_per_call(graph: Graph, inputs: Mapping[str, Array]) -> float:
    executor = bind(graph, inputs)
    samples: list[float] = []
    while len(samples) <= LEAST_CALLS or sum(samples[1:]) < TIMING_SECONDS:
        start = time.perf_counter()
        for output in executor.forward():
            output.wait_to_read()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])
