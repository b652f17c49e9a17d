"""Finds what `convert` missed or spoiled: in the graph if the net has one, else in its blocks."""

from __future__ import annotations

import re

from mxops.export.graph import Graph
from mxops.nn._graphs import LAYER_OPERATORS, bits_of, kind_of, name_of, weight_of
from mxops.nn._inline_relu import words_in
from mxops.nn._layers import QuantizedLayer
from mxops.nn._trees import blocks_in

from mxnet import gluon
from mxnet.gluon import nn

ACTIVATION = re.compile(
    r"(_np[ix]_|_|mxops_)?(Activation|LeakyReLU|leaky_relu|clip|erf|(hard_|log_)?sigmoid|mish"
    r"|(max|min)imum(_scalar)?|relu|softsign|tanh)"
)
"""The operators and functions from which people write activations."""
NORMALIZATION = re.compile(r"(Batch|Group|Instance|Layer)Norm")


def float_activations(net: gluon.Block, graph: Graph | None) -> list[tuple[str, str]]:
    """The name of each, and what it is."""
    if graph is not None:
        nodes = [node for node in graph.nodes if ACTIVATION.fullmatch(kind_of(node))]
        found = [(node["name"], node["attrs"].get("act_type", kind_of(node))) for node in nodes]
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
    upstream: list[set[int]] = []
    found: set[int] = set()
    for index, node in enumerate(graph.nodes):
        arriving = {layer for source, _ in node["inputs"] for layer in upstream[source]}
        is_layer = node["op"] in LAYER_OPERATORS
        if is_layer or bits_of(node):
            found |= arriving
        if is_layer or bits_of(node) or NORMALIZATION.search(node["op"]):
            arriving = set()
        quantizer = weight_of(graph, node)[1] if is_layer else None
        if quantizer and kind_of(quantizer) == "mxops_quantize_weight":
            arriving = {index}
        upstream.append(arriving)
    found.update(*(upstream[index] for index, _ in graph.heads))
    return list(dict.fromkeys(name_of(graph.nodes[index]) for index in sorted(found)))


def _after_the_last_normalization(net: gluon.Block) -> list[str]:
    found: list[str] = []
    for block in blocks_in(net):
        if NORMALIZATION.search(type(block).__name__):
            found.clear()
        elif isinstance(block, QuantizedLayer) and block.has_dorefa_weights:
            found.append(block.name)
    return found
