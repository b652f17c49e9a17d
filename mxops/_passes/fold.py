"""Computes once what depends on parameters alone."""

from __future__ import annotations

from mxops._graph import CUSTOM, VARIABLE, Graph, Node
from mxops._graph.kinds import has_open_extent, is_random
from mxops._graph.running import cause_of, evaluate

import mxnet as mx

EXPANDING = ("broadcast_to", "broadcast_axis", "tile", "repeat")
"""Their results would be larger than the parameters that they replace."""


def compute_constants(graph: Graph) -> None:
    """Gives each value that is the same at every call its `constant`."""
    constant = {value.producer for value in graph.values() if value.constant is not None}
    for node in graph:
        if all(value.producer in constant for value in node.inputs) and _is_repeatable(node):
            constant.add(node)
    values = [v for v in graph.values() if v.producer in constant and v.constant is None]
    try:
        for value, array in zip(values, evaluate(graph, {}, values) if values else ()):
            value.constant = array
    except mx.MXNetError as error:
        raise ValueError(f"the parameters don't fit the graph: {cause_of(error)}") from None


def fold_constants(graph: Graph) -> None:
    """What is computed from parameters becomes a parameter, on the same grid."""
    compute_constants(graph)
    folded: dict[Node, None] = {}
    for node in graph:
        is_derived = any(value.is_variable or value.producer in folded for value in node.inputs)
        if is_derived and any(value.constant is not None for value in node.outputs):
            folded[node] = None
    for node in reversed(list(folded)):
        if node.op in EXPANDING and folded.keys().isdisjoint(node.output.readers):
            del folded[node]
    for value in (value for node in reversed(folded) for value in node.outputs):
        if value.readers and value.constant is not None:
            parameter = graph.add_parameter(f"{value.name}_folded", value.constant)
            parameter.grid, parameter.shapes = value.grid, value.shapes
            graph.replace(value, parameter)


def _is_repeatable(node: Node) -> bool:
    if node.op == CUSTOM:  # Packed weights are to stay packed.
        return node.operator is not None and not node.operator.for_inference_only
    return not (node.op == VARIABLE or is_random(node) or has_open_extent(node) or node.subgraphs)
