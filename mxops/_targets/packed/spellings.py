"""Takes a node apart where the engine does it in several steps."""

from __future__ import annotations

import math

from mxops._core import UNKNOWN
from mxops._graph import Graph, Node


def respell_for_engine(graph: Graph) -> None:
    for node in graph:
        if node.op == "FullyConnected" and node.settings["flatten"]:
            _flatten_first(graph, node)
        elif node.op == "SliceChannel" and not node.settings["squeeze_axis"]:
            _slice_each(graph, node)


def _flatten_first(graph: Graph, node: Node) -> None:
    data, *parameters = node.inputs
    if len(data.shape) > 2:
        flat = graph.add("Flatten", f"{node.name}_flat", data)
        flat.dtype, flat.shapes = data.dtype, tuple((s[0], math.prod(s[1:])) for s in data.shapes)
        flat.grid = data.grid.without_windows if data.grid and data.grid.axis is None else None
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
