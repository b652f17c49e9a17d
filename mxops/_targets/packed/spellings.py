"""Writes as one node what the engine does as one step, and the reverse."""

from __future__ import annotations

import math
from collections.abc import Mapping

from mxops._core import UNKNOWN
from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.kinds import RESHAPES
from mxops._graph.running import evaluate
from mxops._graph.sizes import Probe
from mxops.ops.pixel_shuffle import PixelShuffleProp

import numpy as np

TRANSPOSITIONS = {"transpose", "_np_transpose", "SwapAxis"}
ODD_SIZE = (3, 5, 7)
"""Images, rows and columns at which a chain shows that it holds no size of its own."""


def respell_for_engine(graph: Graph) -> None:
    for node in graph:
        if node.op == "FullyConnected" and node.settings["flatten"]:
            _flatten_first(graph, node)
        elif node.op == "SliceChannel" and not node.settings["squeeze_axis"]:
            _slice_each(graph, node)
        elif node.op in RESHAPES and len(node.output.shape) == 4:
            _find_pixel_shuffle(graph, node)


def _flatten_first(graph: Graph, node: Node) -> None:
    data, *parameters = node.inputs
    if len(data.shape) > 2:
        flat = graph.add("Flatten", f"{node.name}_flat", data)
        flat.dtype, flat.shapes = data.dtype, tuple((s[0], math.prod(s[1:])) for s in data.shapes)
        flat.grid = data.grid if data.grid and data.grid.axis is None else None
        node.rewire([flat, *parameters])


def _slice_each(graph: Graph, node: Node) -> None:
    (data,), axis = node.inputs, node.settings["axis"]
    if axis != 1 or UNKNOWN in data.shape[1:2] or any(v.is_output for v in node.outputs):
        return
    size = data.shape[1] // node.settings["num_outputs"]
    for value in node.outputs:
        ends = {"begin": value.index * size, "end": (value.index + 1) * size}
        part = graph.add("slice_axis", f"{node.name}_{value.index}", data, axis=1, **ends)
        graph.replace(value, part.typed_like(value))


def _find_pixel_shuffle(graph: Graph, node: Node) -> None:
    """Among reshapings and transpositions, by what they do to numbered elements."""
    data = node.inputs[0]
    while (
        len(data.shape) > 4 and data.sole_reader and data.producer.op in RESHAPES | TRANSPOSITIONS
    ):
        data = data.producer.inputs[0]
    if data is node.inputs[0] or len(data.shape) != 4 or data.shape[1] == UNKNOWN:
        return
    (_, channels, *before), (*_, rows, columns) = data.shapes[0], node.output.shapes[0]
    factors, shape = (
        (rows // before[0], columns // before[1]),
        (ODD_SIZE[0], channels, *ODD_SIZE[1:]),
    )
    chain = graph.copy([node.output], {data: "numbered"})
    if (
        not min(factors)
        or channels % math.prod(factors)
        or not Probe(chain).fitting([{"numbered": shape}])
    ):
        return
    numbered = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    (found,) = evaluate(chain, {"numbered": numbered})
    for order in ("CRD", "DCR"):
        settings = {"op_type": PixelShuffleProp.op_type, "factor": factors, "order": order}
        _shuffle(chain.outputs[0].producer, chain.variables()["numbered"], settings)
        if np.array_equal(found, evaluate(chain, {"numbered": numbered})[0]):
            _shuffle(node, data, settings)
            return


def _shuffle(node: Node, data: Value, settings: Mapping[str, object]) -> None:
    node.become(CUSTOM, data, **settings)
