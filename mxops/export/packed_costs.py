"""What packing saved, for the command to print."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from typing import Any

from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.running import as_ndarray, without_logging
from mxops.export.trials import random_inputs

import mxnet as mx

TIMING_SECONDS = 0.3
LEAST_CALLS = 3


def stored_bytes(params: Mapping[str, Any]) -> int:
    return sum(array.asnumpy().nbytes for array in params.values())


def seconds_per_call(symbol: mx.sym.Symbol, arrays: Mapping[str, Any]) -> float:
    """The median, through an inference bind. `arrays` has the parameters and the inputs."""
    arrays = {name: as_ndarray(array) for name, array in arrays.items()}
    given = {name: arrays[name] for name in symbol.list_arguments() if name in arrays}
    shapes = {name: array.shape for name, array in given.items()}
    types = {name: array.dtype for name, array in given.items()}
    with without_logging():
        executor = symbol.simple_bind(mx.cpu(), "null", types, **shapes)
    executor.copy_params_from(arrays, arrays, allow_extra_params=True)
    samples: list[float] = []
    while len(samples) <= LEAST_CALLS or sum(samples[1:]) < TIMING_SECONDS:
        start = time.perf_counter()
        for output in executor.forward():
            output.wait_to_read()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples[1:])


def compare_costs(model: Model, export: MXNetExport) -> list[str]:
    inputs = random_inputs(model, model.input_shapes, signed=True)
    both = (MXNetExport(model.graph, model.params), export)
    before, after = (stored_bytes(each.params) for each in both)
    lines = [f"Size: {before:,} bytes of parameters before, {after:,} after"]
    if any(value.dtype == "float16" for value in model.values.values()):
        return [*lines, "Time: not measured, since MXNet has no float16 layers on a CPU"]
    slow, fast = (seconds_per_call(e.runnable.symbol(), {**e.params, **inputs}) for e in both)
    return [*lines, f"Time: {1e3 * slow:.3f} ms per call before, {1e3 * fast:.3f} ms after"]
