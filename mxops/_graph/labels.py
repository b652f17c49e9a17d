"""Losses, and the labels that only they read."""

from __future__ import annotations

import math

from mxops._graph.graph import Graph, Value, upstream

LOSS_OUTPUTS = {
    "LinearRegressionOutput": "_copy",
    "LogisticRegressionOutput": "sigmoid",
    "MAERegressionOutput": "_copy",
    "SVMOutput": "_copy",
    "SoftmaxOutput": "softmax",
}
"""They pass on this prediction. Their second input matters to the gradient alone."""
LOSSES = ("CTCLoss", "MakeLoss", "make_loss", "softmax_cross_entropy")


def predict_only(graph: Graph) -> None:
    """Turns each loss output into its prediction, which needs no label."""
    for node in graph:
        if node.op not in LOSS_OUTPUTS:
            continue
        data = node.inputs[0]
        if node.op != "SoftmaxOutput":
            node.become(LOSS_OUTPUTS[node.op], data)
        elif node.settings["multi_output"] and len(data.shape) != 1:
            node.become("softmax", data, axis=1)
        elif node.settings["preserve_shape"] or len(data.shape) in (1, 2):
            node.become("softmax", data)
        else:  # As MXNet defines and trains it. Its own inference takes only the last axis.
            rows = graph.add("Flatten", f"{node.name}_rows", data).typed_like(data)
            rows.shapes = tuple((shape[0], math.prod(shape[1:])) for shape in data.shapes)
            shares = graph.add("softmax", f"{node.name}_shares", rows).typed_like(rows)
            node.become("reshape_like", shares, data)


def is_loss(value: Value) -> bool:
    return value.producer.op in LOSSES


def predictions(graph: Graph) -> list[Value]:
    """The outputs that are no losses, unless all are."""
    return [value for value in graph.outputs if not is_loss(value)] or list(graph.outputs)


def find_labels(graph: Graph) -> set[str]:
    part = graph.copy(predictions(graph))
    predict_only(part)
    return graph.variables().keys() - part.variables().keys()


def is_supplied(graph: Graph, variable: Value) -> bool:
    return variable.constant is not None or variable.name in graph.input_shapes


def drop_labels(graph: Graph) -> None:
    """With the losses that need one that is not supplied, unless no output would be left."""
    predict_only(graph)

    def can_stay(output: Value) -> bool:
        needed = (node.output for node in upstream([output])) if is_loss(output) else ()
        return all(is_supplied(graph, value) for value in needed if value.is_variable)

    graph.set_outputs(list(filter(can_stay, graph.outputs)) or graph.outputs)
