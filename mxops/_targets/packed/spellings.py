"""Writes as one node what the engine does as one step, and the reverse."""

from __future__ import annotations

import math

from mxops._core import UNKNOWN
from mxops._graph import CUSTOM, Graph, Node
from mxops._graph.kinds import RESHAPES
from mxops._graph.running import evaluate
from mxops._graph.sizes import Probe
from mxops.ops.pixel_shuffle import PixelShuffleProp

import numpy as np

MOVES = RESHAPES | {"transpose", "_np_transpose", "SwapAxis"}
ODD_BATCH, ODD_IMAGE = 3, (5, 7)
"""At which a chain shows that it holds no size of its own."""


def respell_for_engine(graph: Graph) -> None:
    for node in graph:
        if node.op == "FullyConnected" and node.settings["flatten"]:
            _flatten_first(graph, node)
        elif node.op == "SliceChannel" and not node.settings["squeeze_axis"]:
            _slice_each(graph, node)
        elif node.op in RESHAPES and len(node.output.shape) == 4:
            _find_shuffle(graph, node)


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


def _find_shuffle(graph: Graph, node: Node) -> None:
    """Of pixels or channels, among reshapings and transpositions, by what they do to numbers."""
    data = node.inputs[0]
    while len(data.shape) > 4 and data.sole_reader and data.producer.op in MOVES:
        data = data.producer.inputs[0]
    if data is node.inputs[0] or len(data.shape) != 4 or data.shape[1] == UNKNOWN:
        return
    sizes = zip(node.output.shapes[0][2:], data.shapes[0][2:])
    factors = tuple(after // before for after, before in sizes)
    if not min(factors) or data.shape[1] % math.prod(factors):
        return
    shape = ODD_BATCH, data.shape[1], *ODD_IMAGE
    chain = graph.copy([node.output], {data: "numbered"})
    if not Probe(chain).fitting([{"numbered": shape}]):
        return
    numbered = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    (found,) = evaluate(chain, {"numbered": numbered})
    if factors == (1, 1) and found.shape == shape:
        channels = found[0, :, 0, 0].astype(np.int32) // math.prod(ODD_IMAGE)
        if np.array_equal(found, numbered.take(channels, 1, mode="clip")):
            node.become("take", data, graph.add_parameter(f"{node.name}_order", channels), axis=1)
        return
    for order in ("CRD", "DCR"):
        settings = {"op_type": PixelShuffleProp.op_type, "factor": factors, "order": order}
        chain.outputs[0].producer.become(CUSTOM, chain.variables()["numbered"], **settings)
        if np.array_equal(found, evaluate(chain, {"numbered": numbered})[0]):
            node.become(CUSTOM, data, **settings)
            return
