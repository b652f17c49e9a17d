"""Writes each kind of node in the one spelling that the runtimes know best."""

from __future__ import annotations

from mxops._graph import Graph, Node
from mxops._graph.kinds import BATCH_NORM_WITH_RELU, BATCH_NORMS, RELU, Add, Clip, Concat, Linear

BATCH_NORM_SETTINGS = ("eps", "fix_gamma", "axis", "output_mean_var")


def respell(graph: Graph) -> None:
    for node in graph:
        if node.op == BATCH_NORM_WITH_RELU and not node.outputs[1:]:
            linear = graph.add_twin(node, f"{node.name}_linear")
            _batch_norm(linear.producer)
            node.become("Activation", linear, act_type="relu")
        elif node.op in BATCH_NORMS - {"BatchNorm"} and not node.outputs[1:]:
            _batch_norm(node)
        elif clip := Clip.of(node):
            _clip(node, clip)
        elif node.output.is_output:  # NumPy's operators name their outputs otherwise.
            continue
        elif node.op == "_npi_concatenate" and (concat := Concat.of(node)):
            node.become("Concat", *node.inputs, dim=concat.axis, num_args=len(node.inputs))
        elif Add.of(node) and node.output.dtype == "float32":
            node.become("elemwise_add", *node.inputs)


def _batch_norm(node: Node) -> None:
    settings = {key: node.settings[key] for key in BATCH_NORM_SETTINGS if key in node.settings}
    node.become("BatchNorm", *node.inputs, **settings)


def _clip(node: Node, clip: Clip) -> None:
    (data,) = node.inputs
    if data.dtype != "float32":  # The bounds of `clip` are always that.
        return
    source = data.producer
    if (earlier := Clip.of(source)) and data.sole_reader and not source.operator:
        clip, (data,) = earlier.then(clip), source.inputs
    # Ours keeps a NaN. It gives way only where a runtime can merge it with a layer.
    elif node.operator and not (Linear.of(source) or source.op in ("BatchNorm", "elemwise_add")):
        return
    if clip == RELU:
        node.become("Activation", data, act_type="relu")
    else:
        node.become("clip", data, a_min=float(clip.low), a_max=float(clip.high))
