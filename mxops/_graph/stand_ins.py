"""Stand-ins for the nodes that MXNet cannot run on a CPU, or runs there against their definition.

They serve the verifier only. No export holds them.
"""

from __future__ import annotations

from mxops._graph.graph import Graph, Node
from mxops._graph.kinds import Linear
from mxops._graph.labels import predict_only
from mxops.ops.debug import DebugProp

LACK_FLOAT16 = ("LRN", "batch_dot", "dot")


def use_stand_ins(graph: Graph) -> None:
    predict_only(graph)
    for node in graph:
        dtypes = {value.dtype for value in (*node.inputs, *node.outputs)}
        if isinstance(node.operator, DebugProp):  # It would print.
            node.become("_mul_scalar", node.inputs[0], scalar=1)
        # oneDNN takes these on, and then knows neither float16 nor float64.
        elif node.op in ("amp_cast", "amp_multicast") and "bfloat16" not in dtypes:
            for source, value in zip(node.inputs, node.outputs):
                if value.readers:
                    graph.replace(value, graph.add("Cast", node.name, source, dtype=value.dtype))
        # It ignores a target_shape, and leaves float64 to MXNet's own code.
        elif node.op == "Deconvolution" and any(node.settings["target_shape"]):
            compute_in("float64", graph, node)
        elif (Linear.of(node) or node.op in LACK_FLOAT16) and node.output.dtype == "float16":
            compute_in("float32", graph, node)


def compute_in(dtype: str, graph: Graph, node: Node) -> None:
    inputs = (graph.add("Cast", f"{node.name}_input", x, dtype=dtype) for x in node.inputs)
    wide = graph.add(node.op, f"{node.name}_{dtype}", *inputs, **node.attributes)
    node.become("Cast", wide, dtype=node.output.dtype)
