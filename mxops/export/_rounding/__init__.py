"""Adds the roundings with which ONNX Runtime keeps a low-bit model on integers throughout.

The result is a model like any other. So it is exported as it is, and the file is verified against it.
"""

from __future__ import annotations

from mxops._graph import Graph
from mxops._graph.kinds import Linear
from mxops._targets.onnx import simplified
from mxops._targets.onnx.plan import input_grid
from mxops.export._rounding.activations import Rounding, values_to_watch
from mxops.export._rounding.statistics import Batches, gather
from mxops.export._rounding.weights import narrow_weights


def with_roundings(model: Graph, batches: Batches) -> Graph:
    graph = simplified(model)
    if not any((linear := Linear.of(node)) and linear.weight.grid for node in graph):
        raise ValueError(
            "data is for a model with weights of 8 bits or fewer, and this one has none; pass the "
            "net from mxops.nn.quantize, or run mxops quantize --to onnx"
        )
    if inputs := {node: node.inputs[0] for node in graph if input_grid(node)}:
        statistics = gather(graph, [*inputs.values(), *values_to_watch(graph)], batches)
        input_gains = Rounding(graph, statistics).run()
        for node, value in inputs.items():
            narrow_weights(graph, node, statistics[value].means, input_gains.get(node))
    return graph
