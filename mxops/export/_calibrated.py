"""Export to ONNX with the user's data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from mxops._calibration.closeness import Closeness, closeness
from mxops._calibration.outliers import outlying_samples
from mxops._core import Array
from mxops._graph import Graph, Value
from mxops._graph.blocks import block_of
from mxops._graph.labels import drop_labels
from mxops._graph.model import widen_float16
from mxops._passes import after
from mxops._passes.health import check_parameters
from mxops._sources import Source, SourceBatches
from mxops._targets.onnx import export_onnx
from mxops._targets.result import Export
from mxops.export._rounding import Batches, with_roundings
from mxops.export._steps import run_target
from mxops.nn._samples import Samples

import mxnet as mx
import numpy as np


def read_batches(model: Graph, order: Sequence[str], data: Any) -> Batches:
    """A bounded part of the data, as `quantize` takes it. `order` is that of a batch's arrays."""
    graph = after([drop_labels, widen_float16], model)
    inputs = _inputs(graph, order)
    with mx.autograd.pause():
        samples = Samples(block_of(graph, [value.name for value in inputs]), data)
        first = inputs[0].shapes[0]
        largest = max(
            math.prod(v.shapes[0]) for v in graph.values() if v.shapes and v.constant is None
        )
        pieces = samples.keep(largest * samples.example[0].size // math.prod(first), verbose=False)
    peaks = np.array(
        [[np.abs(_dense(x).astype(float)).max() for x in each.inputs] for each in pieces]
    )
    if not np.isfinite(peaks).all():
        origin = pieces[int(np.isfinite(peaks).all(axis=1).argmin())].origin
        raise ValueError(f"{origin} of the data holds NaN or infinity")
    outliers = set(outlying_samples(peaks.T))
    usual = samples.batched(each for place, each in enumerate(pieces) if place not in outliers)
    return [
        {value.name: _dense(x).astype(value.dtype) for value, x in zip(inputs, batch.inputs)}
        for batch in usual
    ]


def read_source(model: Graph, source: Source) -> Batches:
    order = list(model.input_shapes)
    inputs = _inputs(after([drop_labels], model), order)
    return read_batches(model, order, SourceBatches(source, inputs))


def _inputs(graph: Graph, order: Sequence[str]) -> list[Value]:
    variables = graph.variables()
    return [variables[name] for name in order if name in variables]


def _dense(array: Any) -> Array:
    return np.asarray(array.asnumpy() if isinstance(array, mx.nd.NDArray) else array)


def export_calibrated(model: Graph, batches: Batches, verified: bool) -> tuple[Export, list[str]]:
    """As `run_target`. It warns if the roundings have ruined the model."""
    check_parameters(model)
    rounded = with_roundings(model, batches)
    export, report = run_target(lambda graph: export_onnx(graph, may_round=True), rounded, verified)
    result = closeness_on(batches, rounded, model)
    if result.is_ruined:
        warnings.warn(
            f"the added roundings change the model by {result.error_share:.0%} of what "
            "varies in its outputs. Check that the data is typical, or export without it.",
            stacklevel=3,
        )
    count = sum(len(next(iter(batch.values()))) for batch in batches)
    line = f"Closeness to the model: {result.decibels:.1f} dB, on {count} sample{'s' * (count > 1)}"
    return export, [*report, line]


def closeness_on(batches: Batches, changed: Graph, original: Graph) -> Closeness:
    """On MXNet, which takes the data at any size."""

    def outputs(model: Graph) -> list[list[Array]]:
        graph = after([drop_labels], model)
        run = Export(graph, []).runner(graph.outputs, (), fused=False)
        return [run(batch, {}) for batch in batches]

    firsts = [next(iter(batch.values())) for batch in batches]
    return closeness(outputs(changed), outputs(original), firsts)
