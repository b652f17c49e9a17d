"""Reads a model's graph: that of a `SymbolBlock`, or the one that a net makes of symbols."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, Node
from mxops.nn._trees import count_inputs

import mxnet as mx
from mxnet import gluon
from mxnet.gluon.block import _flatten

LAYER_OPERATORS = ("FullyConnected", "Convolution", "Deconvolution")
QUANTIZERS = (
    "mxops_sign",
    "mxops_quantize_activation",
    "mxops_quantize_weight",
    "mxops_fake_quantize",
)
SHAPE_TIE = "_identity_with_attr_like_rhs"


def kind_of(node: Node) -> str:
    return str(node["attrs"]["op_type"] if node["op"] == CUSTOM else node["op"])


def name_of(node: Node) -> str:
    """That of the block which made the node, if Gluon named it."""
    return str(node["name"].removesuffix("_fwd"))


def bits_of(node: Node) -> int | None:
    """None unless the node is a quantizer."""
    return int(node["attrs"].get("bits", 1)) if kind_of(node) in QUANTIZERS else None


def weight_of(graph: Graph, layer: Node) -> tuple[str | None, Node | None]:
    """The variable that holds a layer's weights unless they are computed, and its quantizer."""
    node, quantizer = graph.nodes[layer["inputs"][1][0]], None
    while node["op"] == SHAPE_TIE or bits_of(node):
        if quantizer is None and bits_of(node):
            quantizer = node
        node = graph.nodes[node["inputs"][0][0]]
    return node["name"] if node["op"] == VARIABLE else None, quantizer


def graph_of(block: gluon.SymbolBlock) -> Graph:
    return Graph.of(block._cached_graph[1])


def working_nodes(block: gluon.SymbolBlock, graph: Graph) -> dict[int, set[gluon.Parameter]]:
    """The nodes that work on the data, each with the parameters that it brings in.

    A node that depends on parameters alone counts as a part of those that use it.
    """
    behind: dict[int, set[gluon.Parameter]] = {}
    working = {}
    for index, node in enumerate(graph.nodes):
        sources = [behind.get(source) for source, _ in node["inputs"]]
        parameters = {parameter for source in sources for parameter in source or ()}
        if node["op"] == VARIABLE:
            if node["name"] in block.params:
                behind[index] = {block.params[node["name"]]}
        elif None in sources or node["op"] in LAYER_OPERATORS:
            working[index] = parameters
        else:
            behind[index] = parameters
    return working


def probe(
    block: gluon.SymbolBlock, graph: Graph, entries: Sequence[Entry]
) -> Callable[[Any], dict[Entry, Any]]:
    """A function from the block's inputs to the values at these entries of its graph."""
    entries = list(dict.fromkeys(entries))
    symbol = graph.symbol(entries)
    run, names = mx.nd.CachedOp(symbol), symbol.list_inputs()

    def values(inputs: Any) -> dict[Entry, Any]:
        arrays = _flatten(inputs, "input")[0]
        given = {variable.name: x for variable, x in zip(block._cached_graph[0], arrays)}
        device = arrays[0].context
        outputs = run(*(given[n] if n in given else block.params[n].data(device) for n in names))
        return dict(zip(entries, _flatten(outputs, "output")[0]))

    return values


def trace(net: gluon.Block) -> Graph | None:
    """None if the net does not run on symbols."""
    inputs = [mx.sym.var(f"data{index}") for index in range(count_inputs(net)[0])]
    try:
        outputs = net(*(x.as_np_ndarray() if mx.is_np_array() else x for x in inputs))
        flat = _flatten(outputs, "output")[0]
        return Graph.of(mx.sym.Group([y.as_nd_ndarray() for y in flat if y is not None]))
    except Exception:  # A user's block can fail on symbols in any way.
        return None
