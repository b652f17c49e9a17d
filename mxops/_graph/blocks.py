"""Between Gluon's blocks and graphs."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mxops._graph.graph import VARIABLE, Graph, Node
from mxops._graph.kinds import Linear
from mxops._graph.running import as_ndarray

import mxnet as mx
from mxnet import gluon
from mxnet.gluon.block import _flatten


def call_on_variables(net: gluon.Block, names: Iterable[str]) -> mx.sym.Symbol:
    variables = map(mx.sym.var, names)
    outputs = net(*(each.as_np_ndarray() if mx.is_np_array() else each for each in variables))
    flat = _flatten(outputs, "output")[0]
    return mx.sym.Group([each.as_nd_ndarray() for each in flat if each is not None])


def as_symbol(sym: Any, input_shapes: Mapping[str, Any]) -> mx.sym.Symbol:
    names = input_order(sym, input_shapes)
    return call_on_variables(sym, names) if isinstance(sym, gluon.HybridBlock) else sym


def input_order(sym: Any, input_shapes: Mapping[str, Any]) -> list[str]:
    """A block takes the inputs by name if it knows their names, and else in their order."""
    if not isinstance(input_shapes, Mapping):
        raise TypeError(f"input_shapes must be like {{'data': (1, 3, 8, 8)}}, got {input_shapes!r}")
    given = list(input_shapes)
    if not isinstance(sym, gluon.HybridBlock):
        return given
    if isinstance(sym, gluon.SymbolBlock):
        own = [variable.name for variable in sym._cached_graph[0]]
    else:
        own = list(inspect.signature(type(sym).hybrid_forward).parameters)[2 : 2 + len(given)]
    for names in (own, gluon_input_names(len(given))):
        if sorted(names) == sorted(given):
            return names
    is_misplaced = any(name in own and own.index(name) != i for i, name in enumerate(given))
    if is_misplaced or (isinstance(sym, gluon.SymbolBlock) and len(own) != len(given)):
        raise ValueError(f"the block's inputs are {', '.join(own)}, but got {', '.join(given)}")
    return given


def gluon_input_names(count: int) -> list[str]:
    return ["data"] if count == 1 else [f"data{index}" for index in range(count)]


def block_name(node: Node) -> str:
    """That of the block which made the node, if Gluon named it."""
    return node.name.removesuffix("_fwd")


def block_of(
    graph: Graph, inputs: Sequence[str], kind: type[gluon.SymbolBlock] = gluon.SymbolBlock
) -> gluon.SymbolBlock:
    """With the graph's parameters, on the CPU."""
    symbols = [graph.symbol(), *map(mx.sym.var, inputs)]
    outputs, *variables = (x.as_np_ndarray() if mx.is_np_array() else x for x in symbols)
    with warnings.catch_warnings():  # That the inputs state no dtype.
        warnings.simplefilter("ignore", UserWarning)
        block = kind(outputs, variables)
    for name, value in graph.variables().items():
        if (array := value.constant) is not None:
            parameter = block.params[name]
            parameter.dtype, parameter.shape = array.dtype.type, array.shape
            parameter.grad_req = parameter.grad_req if array.dtype.kind == "f" else "null"
            data = as_ndarray(array)
            parameter._load_init(data.as_np_ndarray() if mx.is_np_array() else data, mx.cpu())
    key_by_full_names(block)
    return block


def graph_of(block: gluon.SymbolBlock) -> Graph:
    return Graph.of(block._cached_graph[1])


def set_graph(block: gluon.SymbolBlock, graph: Graph) -> None:
    """It must have the block's inputs and parameters as its variables."""
    (inputs, old), new = block._cached_graph, graph.symbol()
    block._cached_graph = inputs, new if type(old) is mx.sym.Symbol else new.as_np_ndarray()
    key_by_full_names(block)
    block._clear_cached_op()


def key_by_full_names(block: gluon.SymbolBlock) -> None:
    """Gluon cuts the names' common prefix from these keys, and then can't load what it saves."""
    block._reg_params = dict(block.params.items())


def working_nodes(block: gluon.SymbolBlock, graph: Graph) -> dict[Node, set[gluon.Parameter]]:
    """The nodes that work on the data, each with the parameters that it brings in.

    A node that depends on parameters alone counts as a part of those that use it.
    """
    behind: dict[Node, set[gluon.Parameter]] = {}
    working = {}
    for node in graph:
        sources = [behind.get(value.producer) for value in node.inputs]
        parameters = {parameter for source in sources for parameter in source or ()}
        if node.op == VARIABLE:
            if node.name in block.params:
                behind[node] = {block.params[node.name]}
        elif None in sources or Linear.of(node):
            working[node] = parameters
        else:
            behind[node] = parameters
    return working
