"""Rewrites a graph into one that ``mx.onnx`` converts correctly."""

from __future__ import annotations

from typing import Any

from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, Node, evaluate, make_node

import mxnet as mx

SOURCES_OF_CONSTANTS = ("_zeros", "_ones", "_full", "_arange")
FLAGS = ("no_bias", "global_pool", "flatten", "fix_gamma", "preserve_shape", "multi_output")
LOSS_OUTPUTS = {
    "SoftmaxOutput": "softmax",
    "LinearRegressionOutput": "_copy",
    "MAERegressionOutput": "_copy",
    "LogisticRegressionOutput": "sigmoid",
}


def fold_weights(graph: Graph, params: dict[str, Any]) -> Graph:
    """Evaluates what Custom nodes make of parameters alone, and adds the results to `params`."""
    constant: set[int] = set()
    folded: set[int] = set()
    for index, node in enumerate(graph.nodes):
        sources = {source for source, _ in node["inputs"]}
        if node["op"] == VARIABLE:
            is_constant = node["name"] in params
        else:
            is_constant = sources <= constant if sources else node["op"] in SOURCES_OF_CONSTANTS
        if is_constant:
            constant.add(index)
            if node["op"] == CUSTOM or sources & folded:
                folded.add(index)

    variables: dict[Entry, Entry] = {}

    def use_results(copy: Graph, index: int, node: Node) -> None:
        for place, entry in enumerate([] if index in constant else graph.nodes[index]["inputs"]):
            if entry[0] not in folded:
                continue
            if entry not in variables:
                name = f"{graph.nodes[entry[0]]['name']}_folded{len(variables)}"
                params[name] = evaluate(graph.symbol([entry]), params)[0]
                dtype = str(mx.nd.ndarray._DTYPE_NP_TO_MX[params[name].dtype])
                variable = make_node(VARIABLE, name, __dtype__=dtype)
                variable["attrs"]["__shape__"] = str(params[name].shape)
                variables[entry] = copy.add(variable)
            node["inputs"][place] = variables[entry]

    return Graph.of(graph.rewrite(use_results).symbol())


def work_around_converters(graph: Graph, params: dict[str, Any]) -> Graph:
    """Drops labels, states what the converters would assume wrongly, and makes names unique."""
    outputs = {index for index, _ in graph.heads}
    taken = {n["name"] for i, n in enumerate(graph.nodes) if n["op"] == VARIABLE or i in outputs}

    def adjust(copy: Graph, index: int, node: Node) -> Entry | None:
        attrs = node["attrs"]
        for flag in set(FLAGS).intersection(attrs):
            attrs[flag] = str(attrs[flag].lower() in ("true", "1"))
        if node["op"] != VARIABLE and index not in outputs:
            while node["name"] in taken:
                node["name"] += f"_{index}"
            taken.add(node["name"])

        if node["op"] in LOSS_OUTPUTS:
            axis = "-1" if attrs.get("preserve_shape") == "True" else "1"
            options = {"axis": axis} if node["op"] == "SoftmaxOutput" else {}
            plain = make_node(LOSS_OUTPUTS[node["op"]], node["name"], node["inputs"][:1], **options)
            return copy.add(plain)
        if node["op"] == "FullyConnected":
            attrs.setdefault("flatten", "True")
        if node["op"] in ("Convolution", "Pooling") and attrs.get("layout") in ("NCW", "None"):
            del attrs["layout"]
        if node["op"] == "BatchNorm" and attrs.get("fix_gamma", "True") == "True":
            gamma = copy.nodes[node["inputs"][1][0]]["name"]
            if gamma in params:
                params[gamma] = mx.nd.ones_like(params[gamma])
        return None

    return Graph.of(graph.rewrite(adjust).symbol())
