"""Swaps a quantizer and the max pooling after it, which leaves fewer values to quantize.

The result is the same, because a quantizer never puts a larger value on a lower level.
"""

from __future__ import annotations

from mxops.export.attributes import attributes_of
from mxops.export.graph import Entry, Graph, Node
from mxops.ops.quantize import QuantizeActivationProp, SignProp


def pool_first(graph: Graph) -> Graph:
    readers, names, operators = graph.readers(), graph.names(), graph.custom_nodes()

    def swap(copy: Graph, index: int, node: Node) -> Entry | None:
        if node["op"] != "Pooling" or attributes_of(node)["pool_type"] != "max":
            return None
        (source,) = graph.nodes[index]["inputs"]
        is_quantizer = isinstance(operators.get(source[0]), (QuantizeActivationProp, SignProp))
        if not is_quantizer or readers[source] != [index]:
            return None
        quantizer = copy.nodes[node["inputs"][0][0]]
        name = names.new(f"{node['name']}_unquantized")
        pooled = copy.add({**node, "name": name, "inputs": quantizer["inputs"]})
        return copy.add({**quantizer, "name": node["name"], "inputs": [pooled]})

    return graph.rewrite(swap).pruned()
