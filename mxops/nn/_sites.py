"""A model's layers, be they blocks or the nodes of a `SymbolBlock`: find, watch and change them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mxops._core import Array
from mxops._graph import VARIABLE, Graph, Node, Value
from mxops._graph.blocks import block_name, call_on_variables, graph_of, probe, working_nodes
from mxops._graph.kinds import Linear
from mxops.nn._layers import COUNTERPARTS, QuantizedLayer
from mxops.nn._learned import LearnedQuantizer
from mxops.nn._trees import WEIGHTED, has_weights, on_arrays, predicting_block_by_block, walk

import mxnet as mx
import numpy as np
from mxnet import gluon

HAS_QUANTIZERS = "no change, as it has quantizers of its own"


@dataclass(eq=False)
class Site:
    """Something with weights."""

    name: str
    block: gluon.Block
    """The layer, or the `SymbolBlock` that holds it."""
    obstacle: str
    """Why it can't be quantized, if so."""
    weight: gluon.Parameter | None = None
    nodes: list[int] = field(default_factory=list)
    """In a `SymbolBlock`: the place in the graph of the node for each of the layer's calls."""
    channels_last: bool = False
    weight_quantizer: LearnedQuantizer | None = None
    input_quantizer: LearnedQuantizer | None = None

    def by_channel(self, array: Array, is_input: bool) -> Array:
        """The layer's input or its weights in three axes, with the input channels in the middle."""
        assert self.weight is not None
        if is_input and len(self.weight.shape) == 2:
            return array.reshape(-1, self.weight.shape[1], 1)
        array = np.moveaxis(array, -1, 1) if self.channels_last else array
        return array.reshape(*array.shape[:2], -1)


def find_sites(net: gluon.Block) -> list[Site]:
    sites = []
    for block, path in {block: path for path, block in walk(net)}.items():
        if isinstance(block, gluon.SymbolBlock):
            sites += _node_sites(block)
        elif isinstance(block, WEIGHTED) or has_weights(block.params.values()):
            weight = block.weight if isinstance(block, WEIGHTED) else None
            sites.append(Site(block.name or path, block, _obstacle(block), weight))
            if isinstance(block, gluon.nn.conv_layers._Conv):
                sites[-1].channels_last = block._kwargs["layout"].endswith("C")
    return sites


def _low_bit_class(block: gluon.Block) -> type | None:
    kind = type(block)
    for base, counterpart in COUNTERPARTS.items():
        runs_alike = kind.forward is base.forward and kind.hybrid_forward is base.hybrid_forward
        if issubclass(kind, base) and runs_alike:
            return counterpart if kind is base else type(kind.__name__, (counterpart, kind), {})
    return None


def _obstacle(block: gluon.Block) -> str:
    if isinstance(block, QuantizedLayer):
        own = (block.weight_quantizer, block.input_quantizer)
        replaceable = all(each is None or isinstance(each, LearnedQuantizer) for each in own)
        return "" if replaceable and not block.has_dorefa_weights else HAS_QUANTIZERS
    return "" if _low_bit_class(block) else f"{type(block).__name__} has no low-bit counterpart"


def _node_sites(block: gluon.SymbolBlock) -> list[Site]:
    graph = graph_of(block)
    places = {node: place for place, node in enumerate(graph)}
    sites: dict[tuple[str, str | None], Site] = {}
    for node, used in working_nodes(block, graph).items():
        name, obstacle = block_name(node), f"{node.label} has no low-bit counterpart"
        if linear := Linear.of(node):
            variable = linear.weight_chain[-1].name
            weight = next((each for each in used if each.name == variable), None)
            if linear.weight_quantizer or linear.data.producer.label == "mxops_fake_quantize":
                obstacle = HAS_QUANTIZERS
            elif weight is None:
                obstacle = "its weights are no parameter"
            elif not linear.is_transposed:
                obstacle = ""
            site = sites.setdefault((name, variable), Site(name, block, obstacle, weight))
            site.nodes.append(places[node])
            site.channels_last = linear.has_channels_last
        elif node.op == "RNN" or has_weights(used):
            sites[name, None] = Site(name, block, obstacle)
    return list(sites.values())


def _by_symbol_block(sites: list[Site]) -> dict[gluon.SymbolBlock, dict[int, Site]]:
    found: dict[gluon.SymbolBlock, dict[int, Site]] = {}
    for site in sites:
        for index in site.nodes:
            found.setdefault(site.block, {})[index] = site
    return found


@contextmanager
def watching(
    net: gluon.Block, sites: list[Site], see: Callable[[Site, Any], None]
) -> Iterator[None]:
    """Calls `see` with each dense or convolution layer that runs, and its input."""

    def see_block(site: Site, block: gluon.Block, inputs: Any, output: Any) -> None:
        see(site, inputs[0])

    def node_watcher(block: gluon.SymbolBlock, layers: dict[int, Site]) -> Callable[..., None]:
        graph = graph_of(block)
        read = {place: node.inputs[0] for place, node in enumerate(graph) if place in layers}
        arrays_at = probe(block, graph, list(read.values()))

        def see_nodes(block: gluon.Block, inputs: Any, output: Any) -> None:
            arrays = arrays_at(inputs)
            for place, value in read.items():
                see(layers[place], arrays[value])

        return see_nodes

    hooks: dict[gluon.Block, Callable[..., None]] = {
        site.block: partial(see_block, site) for site in sites if isinstance(site.block, WEIGHTED)
    }
    for block, layers in _by_symbol_block(sites).items():
        hooks[block] = node_watcher(block, layers)
    with predicting_block_by_block(net), ExitStack() as attached:
        for block, hook in hooks.items():
            attached.enter_context(block.register_forward_hook(on_arrays(hook)))
        yield


def install_quantizers(sites: list[Site]) -> None:
    for site in sites:
        block = site.block
        if not site.nodes and not site.obstacle:
            if site.weight_quantizer or site.input_quantizer:
                # Every reference to the layer, in whatever container, then leads to the new one.
                block.__class__ = _low_bit_class(block) or type(block)
            if isinstance(block, QuantizedLayer):
                block.set_quantizers(site.weight_quantizer, site.input_quantizer)
    for block, layers in _by_symbol_block(sites).items():
        _rewire(block, layers)


def _rewire(block: gluon.SymbolBlock, layers: dict[int, Site]) -> None:
    variables: dict[str, Value] = {}

    def insert(quantizer: LearnedQuantizer, source: Value) -> Value:
        """Copies the quantizer's own graph in. The calls of a shared layer share its variable."""
        variables["x"] = source
        moved: dict[Node, Value] = {}
        for node in Graph.of(call_on_variables(quantizer, "x")):
            inputs = (moved[value.producer] for value in node.inputs)
            moved[node] = Node(node.op, node.name, inputs, node.attributes).output
            if node.op == VARIABLE:
                moved[node] = variables.setdefault(node.name, moved[node])
        block.params.update(quantizer.params)
        return moved[node]

    graph = graph_of(block)
    for place, node in enumerate(graph):
        if site := layers.get(place):
            pairs = zip((site.input_quantizer, site.weight_quantizer), node.inputs)
            node.rewire([*(x if q is None else insert(q, x) for q, x in pairs), *node.inputs[2:]])

    (inputs, old), new = block._cached_graph, graph.symbol()
    block._cached_graph = inputs, new if type(old) is mx.sym.Symbol else new.as_np_ndarray()
    # Gluon cuts the names' common prefix from these keys, and then can't load what it saves.
    block._reg_params = dict(block.params.items())
    block._clear_cached_op()
