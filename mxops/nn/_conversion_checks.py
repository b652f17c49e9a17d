"""Finds what `convert` missed or spoiled: in the graph if the net has one, else in its blocks."""

from __future__ import annotations

import re

from mxops._graph import Graph, Node
from mxops._graph.blocks import block_name, call_on_variables, gluon_input_names
from mxops._graph.kinds import Linear, Quantize
from mxops.nn._inline_relu import words_in
from mxops.nn._layers import QuantizedLayer
from mxops.nn._trees import blocks_in, count_inputs
from mxops.ops.quantize import QuantizeWeightProp

from mxnet import gluon
from mxnet.gluon import nn

ACTIVATION = re.compile(
    r"(_np[ix]_|_|mxops_)?(Activation|LeakyReLU|leaky_relu|clip|erf|(hard_|log_)?sigmoid|mish"
    r"|(max|min)imum(_scalar)?|relu|softsign|tanh)"
)
"""The operators and functions from which people write activations."""
NORMALIZATION = re.compile(r"(Batch|Group|Instance|Layer)Norm")


def trace(net: gluon.Block) -> Graph | None:
    """None if the net does not run on symbols."""
    try:
        return Graph.of(call_on_variables(net, gluon_input_names(count_inputs(net)[0])))
    except Exception:  # A user's block can fail on symbols in any way.
        return None


def float_activations(net: gluon.Block, graph: Graph | None) -> list[tuple[str, str]]:
    """The name of each, and what it is."""
    if graph is not None:
        nodes = [node for node in graph if ACTIVATION.fullmatch(node.label)]
        found = [(node.name, node.attributes.get("act_type", node.label)) for node in nodes]
    else:
        found = [
            (block.name, word)
            for block in blocks_in(net)
            if not type(block).__module__.startswith(("mxnet.", "mxops."))
            or isinstance(block, nn.HybridLambda)
            for word in sorted(map(str, words_in(block) - {"relu", "Activation", *block._children}))
            if ACTIVATION.fullmatch(word)
        ]
    return [(name, "a ReLU" if kind in ("relu", "_npx_relu") else kind) for name, kind in found]


def unnormalized_layers(net: gluon.Block, graph: Graph | None) -> list[str]:
    """The DoReFa layers whose output reaches a quantizer, a layer or the end at its new scale."""
    if graph is None:
        return _after_the_last_normalization(net)
    behind: dict[Node, set[Node]] = {}
    found: set[Node] = set()
    for node in graph:
        arriving = {layer for value in node.inputs for layer in behind[value.producer]}
        linear = Linear.of(node)
        if linear or Quantize.of(node):
            found |= arriving
        if linear or Quantize.of(node) or NORMALIZATION.search(node.op):
            arriving = set()
        quantizer = linear.weight_quantizer if linear else None
        is_dorefa = quantizer and isinstance(quantizer.operator, QuantizeWeightProp)
        behind[node] = {node} if is_dorefa else arriving
    found.update(*(behind[value.producer] for value in graph.outputs))
    return list(dict.fromkeys(block_name(node) for node in graph if node in found))


def _after_the_last_normalization(net: gluon.Block) -> list[str]:
    found: list[str] = []
    for block in blocks_in(net):
        if NORMALIZATION.search(type(block).__name__):
            found.clear()
        elif isinstance(block, QuantizedLayer) and block.has_dorefa_weights:
            found.append(block.name)
    return found
