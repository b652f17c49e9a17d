"""Stand-ins for the nodes that MXNet cannot run on a CPU, or runs there against their definition.

They serve the verifier only. No export holds them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxops._core.specs import dtype_name
from mxops.export.attributes import attributes_of
from mxops.export.graph import CUSTOM, Entry, Graph, Node, make_node, operator_of
from mxops.ops.debug import DebugProp

LACK_FLOAT16 = ("Convolution", "Deconvolution", "FullyConnected", "LRN", "batch_dot", "dot")


def entry_dtypes(graph: Graph, arrays: Mapping[str, Any]) -> dict[Entry, str]:
    entries = graph.entries()
    known = {name: array.dtype for name, array in arrays.items()}
    types = graph.symbol(entries).infer_type_partial(**known)[1]
    return {entry: dtype_name(dtype or "float32") for entry, dtype in zip(entries, types)}


def with_cpu_stand_ins(graph: Graph, dtypes: Mapping[Entry, str]) -> Graph:
    def replace(copy: Graph, index: int, node: Node) -> Entry | list[Entry] | None:
        op, name, inputs, dtype = node["op"], node["name"], node["inputs"], dtypes[index, 0]

        def add(op: str, *sources: Entry, **attrs: str) -> Entry:
            return copy.add(make_node(op, f"{name}_stand_in{len(copy.nodes)}", sources, **attrs))

        def computed_in(wide: str) -> Entry:
            node["inputs"] = [add("Cast", entry, dtype=wide) for entry in inputs]
            return add("Cast", copy.add(node), dtype=dtype)

        if op == CUSTOM and isinstance(operator_of(node), DebugProp):  # It would print.
            return add("_mul_scalar", inputs[0], scalar="1")
        # oneDNN takes these on, and then knows neither float16 nor float64.
        if op in ("amp_cast", "amp_multicast"):
            wanted = (dtypes.get((index, output), dtype) for output in range(len(inputs)))
            if "bfloat16" not in {dtypes[entry] for entry in graph.nodes[index]["inputs"]} | {
                dtype
            }:
                return [add("Cast", entry, dtype=to) for entry, to in zip(inputs, wanted)]
        # It ignores a target_shape, and leaves float64 to MXNet's own code.
        if op == "Deconvolution" and any(attributes_of(node)["target_shape"]):
            return computed_in("float64")
        if op in LACK_FLOAT16 and dtype == "float16":
            return computed_in("float32")
        # At inference it takes the last axis, where training takes all but the first.
        if op == "SoftmaxOutput":
            attributes = attributes_of(node)
            if not attributes["multi_output"] and not attributes["preserve_shape"]:
                return add("reshape_like", add("softmax", add("Flatten", inputs[0])), inputs[0])
        return None

    return graph.rewrite(replace)
