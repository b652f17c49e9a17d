"""Runs exported models."""

import json

import mxnet as mx
import onnx
import onnxruntime


def run_builtin(graph, **arrays):
    assert "Custom" not in {node["op"] for node in json.loads(graph.tojson())["nodes"]}
    arrays = {
        k: x if isinstance(x, mx.nd.NDArray) else mx.nd.array(x, dtype=x.dtype)
        for k, x in arrays.items()
    }
    arguments, states = (
        [arrays[name] for name in names]
        for names in (graph.list_arguments(), graph.list_auxiliary_states())
    )
    executor = graph.bind(mx.cpu(), arguments, aux_states=states, grad_req="null")
    return [output.asnumpy() for output in executor.forward()]


def session(path, optimized="", optimize=True):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.optimized_model_filepath = str(optimized)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(str(path), options)


def run_onnx(path, optimize=True, **arrays):
    onnx.checker.check_model(str(path), full_check=True)
    return session(path, optimize=optimize).run(None, arrays)


def onnx_operators(path):
    return [node.op_type for node in onnx.load(str(path)).graph.node]
