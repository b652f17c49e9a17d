"""Runs simulated and packed graphs."""

import json

import mxnet as mx


def run(graph, params, x):
    arrays = {**params, "data": mx.nd.array(x, dtype=x.dtype)}
    outputs = mx.nd.CachedOp(graph)(*(arrays[name] for name in graph.list_inputs()))
    return [each.asnumpy() for each in (outputs if isinstance(outputs, list) else [outputs])]


def operators(graph):
    nodes = [node for node in json.loads(graph.tojson())["nodes"] if node["op"] != "null"]
    kinds = (node.get("attrs", {}).get("op_type", node["op"]) for node in nodes)
    return [kind.removeprefix("mxops_") for kind in kinds]


def program_of(graph, params):
    """The text and the numbers of a graph that is one program."""
    assert operators(graph) == ["program"]
    return graph.attr("steps"), params["packed_numbers"].asnumpy()
