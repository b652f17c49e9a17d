"""Computes once what depends on parameters alone."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

from mxops._core import Array, registry
from mxops.export.attributes import attributes_of
from mxops.export.graph import (
    CUSTOM,
    VARIABLE,
    Entry,
    Graph,
    Node,
    cause_of,
    make_node,
    make_variable,
)
from mxops.export.model import plain_parameters
from mxops.export.naming import with_unique_names
from mxops.export.running import as_ndarray, evaluate

import mxnet as mx

RANDOM_PREFIXES = ("_random_", "_sample_", "_shuffle", "_npi_uniform", "_npi_normal", "_npi_choice")
EXPANDING = ("broadcast_to", "broadcast_axis", "tile", "repeat")
"""Their results would be larger than the parameters that they replace."""


def fold(sym: mx.sym.Symbol, params: Any) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """Computes what depends on `params` alone, such as quantized weights, once and for all.

    Returns a graph for inference with the same inputs and outputs, and its parameters by name.
    """
    graph, arrays = fold_constants(with_unique_names(Graph.of(sym)), plain_parameters(params))
    return graph.symbol(), arrays


def fold_constants(graph: Graph, params: Mapping[str, Any]) -> tuple[Graph, dict[str, Any]]:
    """Nodes and parameters that are no longer needed are dropped."""
    graph = graph.pruned()
    constant = constant_nodes(graph, params)
    folded = _worth_folding(graph, constant)
    entries = [
        entry
        for entry, readers in graph.readers().items()
        if entry[0] in folded and not folded.issuperset(readers)
    ]
    names, arrays, variables = graph.names(), dict(params), {}
    for entry, values in zip(entries, constant_values(graph, params, entries)):
        name = names.new(f"{graph.nodes[entry[0]]['name']}_folded")
        arrays[name], variables[entry] = as_ndarray(values), make_variable(name, values)
    placed: dict[Entry, Entry] = {}

    def variable_for(copy: Graph, entry: Entry) -> Entry:
        if entry not in placed:
            placed[entry] = copy.add(variables[entry])
        return placed[entry]

    def use_results(copy: Graph, index: int, node: Node) -> None:
        for place, entry in enumerate(graph.nodes[index]["inputs"]):
            if entry in variables:
                node["inputs"][place] = variable_for(copy, entry)

    result = graph.rewrite(use_results)
    for place, head in enumerate(graph.heads):
        if head in variables:
            name = graph.nodes[head[0]]["name"]
            result.heads[place] = result.add(make_node("_copy", name, [variable_for(result, head)]))
    result = result.pruned()
    return result, {name: arrays[name] for name in result.variables() if name in arrays}


def constant_nodes(graph: Graph, params: Container[str]) -> set[int]:
    """Those that have the same value at every call."""
    constant: set[int] = set()
    for index, node in enumerate(graph.nodes):
        if node["op"] == VARIABLE:
            is_constant = node["name"] in params
        else:
            is_constant = all(i in constant for i, _ in node["inputs"]) and _is_repeatable(node)
        if is_constant:
            constant.add(index)
    return constant


def constant_values(
    graph: Graph, params: Mapping[str, Any], entries: Sequence[Entry]
) -> list[Array]:
    try:
        return evaluate(graph, entries, params) if entries else []
    except mx.MXNetError as error:
        raise ValueError(f"the parameters don't fit the graph: {cause_of(error)}") from None


def is_random(node: Node) -> bool:
    if node["op"] == "Dropout":
        return bool(attributes_of(node)["mode"] == "always")
    return bool(node["op"].startswith(RANDOM_PREFIXES))


def has_open_extent(node: Node) -> bool:
    """For a source such as ``zeros``, which may leave its batch size to be inferred."""
    if node["op"] == VARIABLE or node["inputs"]:
        return False
    return bool(min(attributes_of(node).get("shape") or (1,)) <= 0)


def _is_repeatable(node: Node) -> bool:
    if node["op"] == CUSTOM:
        return node["attrs"].get("op_type") in registry.operators
    return not is_random(node) and not has_open_extent(node) and "subgraphs" not in node


def _worth_folding(graph: Graph, constant: set[int]) -> set[int]:
    """What is computed from a parameter, short of copies at the end that only take up room."""
    derived: set[int] = set()
    for index in sorted(constant):
        node = graph.nodes[index]
        if node["op"] == VARIABLE or any(source in derived for source, _ in node["inputs"]):
            derived.add(index)
    folded = {index for index in derived if graph.nodes[index]["op"] != VARIABLE}
    readers = graph.readers()
    for index in sorted(folded, reverse=True):
        if graph.nodes[index]["op"] in EXPANDING and folded.isdisjoint(readers[index, 0]):
            folded.remove(index)
    return folded
