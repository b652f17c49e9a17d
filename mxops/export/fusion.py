"""Keeps MXNet from merging nodes wrongly.

An inference bind, as ``Module`` and the C predict API make, lets oneDNN merge a layer with the
nodes after it. It does so even where something else reads a value in between, and then hands that
reader the merged result.
"""

from __future__ import annotations

from mxops.export.attributes import attributes_of
from mxops.export.graph import Entry, Graph, Node, make_node

MERGED = ("Convolution", "FullyConnected", "BatchNorm", "elemwise_add")
REMOVED = ("_copy", "Dropout")
"""The bind drops these, and their readers become their input's. It fails on a branch or a pair."""


def guard_fusions(graph: Graph) -> Graph:
    """Multiplies by 1 wherever a merge would be wrong. The product takes the node's name."""
    readers, names = graph.readers(), graph.names()

    def must_stay_apart(index: int) -> bool:
        following = readers[index, 0]
        if len(following) != 1 or following[0] < 0:
            return len(following) > 1
        reader = graph.nodes[following[0]]
        if reader["op"] == "BatchNorm":
            return bool(attributes_of(reader)["axis"] != 1)
        if reader["op"] not in REMOVED:
            return False
        return graph.nodes[index]["op"] in REMOVED or must_stay_apart(following[0])

    def guard(copy: Graph, index: int, node: Node) -> Entry | None:
        if node["op"] not in MERGED + REMOVED or not must_stay_apart(index):
            return None
        if attributes_of(node).get("output_mean_var"):
            return None
        inner = copy.add({**node, "name": names.new(f"{node['name']}_unmerged")})
        return copy.add(make_node("_mul_scalar", node["name"], [inner], scalar="1"))

    return graph.rewrite(guard)
