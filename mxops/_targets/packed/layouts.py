"""Chooses the floats that pass with their channels last, as the packed kernels like them.

A stock operator between two packed nodes would cost two changes of layout. Those that don't care
where the channels are, or can be told, therefore work with the channels last too.
"""

from __future__ import annotations

from collections.abc import Mapping

from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import Clip, Concat, Pool, Quantize
from mxops._targets.packed.plan import PackedNode, can_pool

POINTWISE = ("Activation", "sigmoid", "tanh", "_mul_scalar", "_plus_scalar", "_div_scalar")
POINTWISE_OF_SEVERAL = ("elemwise_add", "elemwise_mul", "elemwise_sub", "add_n")


def arrays_read(node: Node) -> tuple[Value, ...]:
    """The inputs of such an operator that have a layout, unlike a quantizer's step."""
    return node.inputs if node.op in (*POINTWISE_OF_SEVERAL, "Concat") else node.inputs[:1]


def with_channels_last(graph: Graph, packed: Mapping[Node, PackedNode]) -> set[Value]:
    """The packed nodes are wired into the graph."""
    ordinary = {node for node, each in packed.items() if each.is_ordinary}
    able = {node for node in ordinary if not packed[node].output_coding}
    for node in graph:
        follows = node not in packed and any(v.producer in able for v in arrays_read(node))
        if follows and _takes_any_layout(node):
            able.add(node)

    chosen: set[Node] = set()
    for node in reversed([node for node in graph if node in able]):
        gains = [reader in ordinary or reader in chosen for reader in node.output.readers]
        # A packed node can write either layout at no cost. After another, a transposition follows.
        if all(gains) if node in packed else any(gains) and not node.output.is_output:
            chosen.add(node)
    return {node.output for node in chosen}


def _takes_any_layout(node: Node) -> bool:
    if node.op == "LeakyReLU":
        return node.settings["act_type"] in ("leaky", "elu", "selu", "gelu")
    if quantizer := Quantize.of(node):
        return quantizer.is_pointwise
    is_pointwise = node.op in POINTWISE + POINTWISE_OF_SEVERAL or Clip.of(node)
    return bool(is_pointwise or Concat.of(node) == Concat(1) or can_pool(Pool.of(node)))
