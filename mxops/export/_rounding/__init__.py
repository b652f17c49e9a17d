"""Adds the roundings with which ONNX Runtime keeps a low-bit model on integers throughout.

The result is a model like any other. It is exported as it is, and the file is verified against it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxops._core import Array
from mxops._graph import Graph, Value
from mxops._graph.kinds import Concat, Linear
from mxops._targets.onnx import simplified
from mxops._targets.onnx.paths import takes_codes
from mxops._targets.result import Export
from mxops.export._rounding.activations import Rounding, values_to_watch
from mxops.export._rounding.statistics import Statistics
from mxops.export._rounding.weights import SampledLayer, narrow_weights

Batches = Sequence[Mapping[str, Array]]


def with_roundings(model: Graph, batches: Batches) -> Graph:
    graph = simplified(model)
    if not any((linear := Linear.of(node)) and linear.weight.grid for node in graph):
        raise ValueError(
            "data is for a model with weights of 8 bits or fewer, and this one has none; pass the "
            "net from mxops.nn.quantize, or run mxops quantize --to onnx"
        )
    _flatten_concatenations(graph)
    if layers := [SampledLayer(node, len(batches)) for node in graph if takes_codes(node)]:
        statistics = _observe(graph, layers, batches)
        narrow_weights(graph, layers, Rounding(graph, statistics).run())
    return graph


def _flatten_concatenations(graph: Graph) -> None:
    """A branch would be rounded once more for each that it passes."""
    for node in graph:
        if kind := Concat.of(node):
            branches = kind.pieces(node.output)
            node.become("Concat", *branches, dim=kind.axis, num_args=len(branches))


def _observe(
    graph: Graph, layers: Sequence[SampledLayer], batches: Batches
) -> dict[Value, Statistics]:
    parts: dict[Value, list[Statistics]] = {value: [] for value in values_to_watch(graph)}
    watched = list(dict.fromkeys([*parts, *(value for each in layers for value in each.watched)]))
    run = Export(graph, []).runner(watched, (), fused=False)
    for batch in batches:
        arrays = dict(zip(watched, run(batch, {})))
        for value, found in parts.items():
            found.append(Statistics.of(value, arrays[value]))
        for layer in layers:
            layer.see(arrays)
    return {value: Statistics.joined(found) for value, found in parts.items()}
