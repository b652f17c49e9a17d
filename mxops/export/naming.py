"""Names by which a node of an export is matched with the original's."""

from __future__ import annotations

from mxops.export.graph import VARIABLE, Entry, Graph, Node

Point = tuple[str, int]
"""A node's name, and which of its outputs. Unlike an Entry, it survives a rewrite."""


def with_unique_names(graph: Graph) -> Graph:
    """A block that is called twice repeats its nodes' names. Inputs and outputs keep theirs."""
    names, outputs = graph.names(), {index for index, _ in graph.heads}
    taken = {*graph.variables(), *(graph.nodes[index]["name"] for index in outputs)}
    variables: dict[str, Entry] = {}

    def rename(copy: Graph, index: int, node: Node) -> Entry | None:
        if node["op"] == VARIABLE:
            if node["name"] not in variables:
                variables[node["name"]] = copy.add(node)
            return variables[node["name"]]
        if index not in outputs and node["name"] in taken:
            node["name"] = names.new(node["name"])
        taken.add(node["name"])
        return None

    return graph.rewrite(rename)


def with_unique_outputs(graph: Graph) -> Graph:
    """Numbers the outputs that share a name, in their order."""
    copy = graph.rewrite(lambda *_: None)
    names, taken = graph.names(), set(graph.variables())
    for index in dict.fromkeys(index for index, _ in copy.heads):
        node = copy.nodes[index]
        if node["op"] != VARIABLE and node["name"] in taken:
            node["name"] = names.new(node["name"])
        taken.add(node["name"])
    return copy


def points_of(graph: Graph) -> dict[Point, Entry]:
    """All values that are read, in the graph's order."""
    return {(graph.nodes[i]["name"], output): (i, output) for i, output in sorted(graph.readers())}
