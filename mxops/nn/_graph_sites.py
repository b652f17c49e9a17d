"""Layers that are nodes of a graph: finding and changing them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from mxops._graph import VARIABLE, Graph, Node, Value
from mxops._graph.blocks import block_name, call_on_variables, graph_of, set_graph, working_nodes
from mxops._graph.kinds import Linear, Quantize, has_open_extent, weight_chain
from mxops.nn._learned import LearnedQuantizer, widest
from mxops.nn._sites import EMBEDDING, HAS_QUANTIZERS, Additions, Site, StoredNames
from mxops.nn._trees import has_weights
from mxops.ops.fake_quantize import StepQuantizer

from mxnet import gluon


@dataclass(eq=False)
class GraphSite(Site):
    graph: Graph | None = None
    """Shared by the block's sites. `set_graph` hands it to the block, once they are installed."""
    nodes: list[Node] = field(default_factory=list)
    """One for each call."""

    @property
    def reads(self) -> int:
        return len(self.nodes)

    def stored_names(self, path: str) -> StoredNames:
        assert self.weight is not None
        start, tied = re.escape(path + self.label), re.escape(path + self.weight.name)
        return StoredNames(
            f"(?:{start}_w|{tied})_", rf"{start}_x(\d*)_", f"{start}_x_gain", f"{start}_added_bias"
        )

    def install(self, additions: Additions) -> None:
        gain, quantizers = additions.input_gain, additions.input_quantizers
        for number, node in enumerate(self.nodes):
            x, weight, *bias = node.inputs
            # Such zeros learn their batch size from the layer, which a node between would hide.
            is_data = not has_open_extent(x.producer)
            if gain and is_data:
                factors = self._variable(gain)
                x = Node("broadcast_mul", f"{self.label}_x_scaled", [x, factors], {}).output
            if quantizers and is_data:
                x = self._quantized(x, quantizers.get(number) or widest(quantizers.values()))
            if additions.weight_quantizer:
                weight = self._quantized(weight, additions.weight_quantizer)
            if additions.bias:
                bias = [self._variable(additions.bias)]
                node.set(no_bias=False)
            node.rewire([x, weight, *bias])

    def _variable(self, parameter: gluon.Parameter) -> Value:
        self.block.params.update({parameter.name: parameter})
        return Graph.of(parameter.var().as_nd_ndarray()).outputs[0]

    def _quantized(self, source: Value, quantizer: LearnedQuantizer) -> Value:
        """Copies the quantizer's own graph in."""
        self.block.params.update(quantizer.params)
        moved: dict[Node, Value] = {}
        for node in Graph.of(call_on_variables(quantizer, "x")):
            inputs = (moved[value.producer] for value in node.inputs)
            is_source = (node.op, node.name) == (VARIABLE, "x")
            moved[node] = (
                source if is_source else Node(node.op, node.name, inputs, node.attributes).output
            )
        return moved[node]


def is_layer(node: Node) -> bool:
    return node.op == EMBEDDING or Linear.of(node) is not None


def graph_sites(block: gluon.SymbolBlock) -> Iterator[GraphSite]:
    graph = graph_of(block)
    sites: dict[tuple[str, ...], GraphSite] = {}
    for node, used in working_nodes(block, graph).items():
        name = block_name(node)
        if is_layer(node):
            key = (
                name,
                repr(node.attributes),
                *(weight_chain(v)[-1].name for v in node.inputs[1:]),
            )
            if key not in sites:
                sites[key] = _layer_site(block, graph, node)
                yield sites[key]
            sites[key].nodes.append(node)
        elif node.op == "RNN" or has_weights(used):
            yield GraphSite(name, block, f"{node.label} has no low-bit counterpart", graph=graph)


def _layer_site(block: gluon.SymbolBlock, graph: Graph, node: Node) -> GraphSite:
    x, weights, *biases = node.inputs
    chain, parameters = weight_chain(weights), dict(block.params.items())
    weight = parameters.get(chain[-1].name) if chain[-1].is_variable else None
    bias = parameters.get(biases[0].name) if biases and biases[0].is_variable else None
    obstacle = ""
    has_input_step = isinstance(x.producer.operator, StepQuantizer)
    if has_input_step or any(Quantize.of(value.producer) for value in chain):
        obstacle = HAS_QUANTIZERS
    elif weight is None:
        obstacle = "its weights are no parameter"
    elif node.settings.get("sparse_grad"):
        obstacle = "its gradient is sparse"
    attributes = {key: text for key, text in node.attributes.items() if key in node.settings}
    facts = (node.op, attributes, weight, bias, bool(biases))
    return GraphSite(block_name(node), block, obstacle, *facts, graph=graph)


def finish_installing(sites: list[Site]) -> None:
    graphs = {
        site.block: site.graph for site in sites if isinstance(site, GraphSite) and site.graph
    }
    for block, graph in graphs.items():
        # Parsing makes one variable of those that several calls have brought in.
        set_graph(block, Graph.of(graph.symbol()))
