"""Export to MXNet's own operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxops._core import Operator, Rearrangement, Tensor
from mxops._core.mxnet_dialect import MXNetDialect
from mxops._runtime.protocol import UNKNOWN
from mxops.export.graph import VARIABLE, Entry, Graph, Node, make_node
from mxops.export.inference import Value, infer

import mxnet as mx


def to_builtin(
    sym: mx.sym.Symbol,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
) -> mx.sym.Symbol:
    """Returns an inference graph of stock operators, with the same argument and output names.

    `input_shapes` is by input name. The batch size stays free. An input that has no dtype on its
    variable or in `dtypes` gets that of the parameters, or float32.
    """
    graph = Graph.of(sym)
    operators = graph.custom_nodes()
    values = infer(graph, input_shapes, dtypes or {})
    is_rigid = any(isinstance(prop, Rearrangement) for prop in operators.values())

    def lower(copy: Graph, index: int, node: Node) -> Entry | None:
        is_output = (index, 0) in graph.heads
        if index in operators:
            value = values[graph.nodes[index]["inputs"][0]]
            return _splice(copy, node, operators[index], value, is_output)
        if node["op"] != VARIABLE:
            return None
        shape = values[index, 0].shape
        if node["name"] in input_shapes:
            return _add_checked_input(copy, node, shape) if is_rigid and not is_output else None
        if UNKNOWN not in shape:
            # A weight's shape can't be inferred backwards through a formula.
            node["attrs"]["__shape__"] = str(shape)
        return None

    return graph.rewrite(lower).symbol()


def _add_checked_input(graph: Graph, variable: Node, shape: Sequence[int]) -> Entry:
    """A formula's reshapes would take a larger image for a larger batch. This makes it an error."""
    wanted = str(tuple(max(extent, 0) for extent in shape))
    name = f"{variable['name']}_must_have_its_exported_shape"
    data = graph.add(variable)
    model = graph.add(make_node("broadcast_to", f"{name}_model", [data], shape=wanted))
    # The broadcast alone would let an extent of 1 through.
    return graph.add(make_node("_identity_with_attr_like_rhs", name, [data, model]))


def _splice(graph: Graph, node: Node, prop: Operator, value: Value, is_output: bool) -> Entry:
    """Adds the nodes of an operator's formula. The last takes the Custom node's name."""
    dialect = MXNetDialect(mx.sym)
    inputs = [Tensor(dialect, mx.sym.var(arg), value.shape, value.dtype) for arg in prop.arguments]
    try:
        result = prop.forward_formula(*inputs).cast(value.dtype)
    except ValueError as error:
        raise ValueError(f"node {node['name']!r}: {error}") from None
    if result is inputs[0] and not is_output:
        entry: Entry = node["inputs"][0]
        return entry
    symbol = mx.sym.identity(result.value) if result is inputs[0] else result.value
    if not result.shape and mx.is_np_shape():
        symbol = mx.sym.np.reshape(symbol.as_np_ndarray(), ())

    formula = Graph.of(symbol).nodes
    placed: list[Entry] = []
    for number, part in enumerate(formula):
        if part["op"] == VARIABLE:
            placed.append(node["inputs"][prop.arguments.index(part["name"])])
        else:
            name = node["name"] if part is formula[-1] else f"{node['name']}_step{number}"
            wired = [placed[index] for index, _ in part["inputs"]]
            placed.append(graph.add({**part, "name": name, "inputs": wired}))
    return placed[-1]
