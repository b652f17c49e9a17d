"""Keeps MXNet from merging nodes wrongly.

An inference bind, as ``Module`` and the C predict API make, lets oneDNN merge a layer with the
nodes after it. It does so even where something else reads a value in between, and then hands that
reader the merged result.
"""

from __future__ import annotations

from mxops._graph import Graph, Node

MERGED = ("Convolution", "FullyConnected", "BatchNorm", "elemwise_add")
REMOVED = ("_copy", "Dropout")
"""The bind drops these, and their readers become their input's. It fails on a branch or a pair."""


def guard_fusions(graph: Graph) -> None:
    """Multiplies by 1 wherever a merge would be wrong."""
    for node in graph:
        # A merged layer's output of 1x1 keeps oneDNN's layout, and fails here at the second call.
        is_flattening = node.op == "FullyConnected" and node.settings["flatten"]
        if is_flattening and max(node.inputs[0].shape[2:], default=2) <= 1:
            data, *parameters = node.inputs
            node.rewire([graph.add("Flatten", f"{node.name}_rows", data), *parameters])
        if node.op in MERGED + REMOVED and not node.outputs[1:] and _must_stay_apart(node):
            node.become("_mul_scalar", graph.add_twin(node, f"{node.name}_unmerged"), scalar=1)


def _must_stay_apart(node: Node) -> bool:
    reader = node.output.sole_reader
    if reader is None:
        return len(node.output.readers) > 1
    if reader.op == "BatchNorm":
        return bool(reader.settings["axis"] != 1)
    return reader.op in REMOVED and (node.op in REMOVED or _must_stay_apart(reader))
