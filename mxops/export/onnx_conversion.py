"""Builds an ONNX model. ``mx.onnx`` converts the stock nodes, and our formulas the rest.

The loop over the nodes is ours, because that of ``mx.onnx`` checks the result against the newest
opset, whichever was asked for, and tells a converter no shapes.
"""

from __future__ import annotations

import re
import warnings
from typing import Any, NamedTuple

from mxops._core import Tensor
from mxops._runtime.protocol import UNKNOWN
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, Node, operator_of
from mxops.export.inference import Value
from mxops.export.onnx_dialect import OnnxDialect

import numpy as np
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
from onnx import ModelProto, NodeProto, checker, helper, numpy_helper

OPSET = 13
"""The newest that ``mx.onnx`` was written for."""
IR_VERSION = 7


class Output(NamedTuple):
    """What the converters look up about their inputs."""

    name: str
    dtype: np.dtype[Any]


def build_model(graph: Graph, values: dict[Entry, Value], params: dict[str, Any]) -> ModelProto:
    weights = {name: array.asnumpy() for name, array in params.items()}
    nodes: list[Any] = []
    initializers: list[Any] = []
    inputs = []
    outputs: list[list[Output]] = []
    known = {"mx_graph": graph.nodes, "weights": weights, "proc_nodes": nodes}
    for index, node in enumerate(graph.nodes):
        name = node["name"]
        if node["op"] == VARIABLE:
            if name in weights:
                initializers.append(numpy_helper.from_array(weights[name], name))
            else:
                inputs.append(_declare(name, values[index, 0]))
            outputs.append([Output(name, np.dtype(values[index, 0].dtype))])
            continue
        sources = [outputs[source][output] for source, output in node["inputs"]]
        if node["op"] == CUSTOM:
            converted, dtypes = _convert_custom(node, sources, values[node["inputs"][0]]), None
        else:
            context = {**known, "initializer": initializers, "outputs_lookup": outputs}
            converted, dtypes = _convert_stock(node, idx=index, **context)
        # Some converters also return a declaration for each of their constants.
        converted = [part for part in converted if isinstance(part, NodeProto)]
        nodes += converted
        names = _output_names(name, converted)
        dtypes = dtypes or [sources[0].dtype] * len(names)
        outputs.append([Output(each, np.dtype(dtype)) for each, dtype in zip(names, dtypes)])

    results = [_declare(outputs[i][k].name, values[i, k]) for i, k in graph.heads]
    model = helper.make_model(
        helper.make_graph(nodes, "mxops", inputs, results, initializers),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="mxops",
    )
    try:
        checker.check_model(model)
    except checker.ValidationError as error:
        raise ValueError(f"the converted graph is not valid ONNX: {error}") from None
    return model


def _convert_stock(node: Node, **context: Any) -> Any:
    failure = f"node {node['name']!r}: mx.onnx cannot convert {node['op']}"
    if not any(node["op"] in converters for converters in MXNetGraph.registry_.values()):
        raise ValueError(failure)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return MXNetGraph.convert_layer(node, is_input=False, opset_version=OPSET, **context)
    except Exception as error:  # The converters raise all kinds.
        raise ValueError(f"{failure}: {error}") from error


def _convert_custom(node: Node, sources: list[Output], value: Value) -> list[Any]:
    dialect = OnnxDialect(node["name"])
    inputs = [Tensor(dialect, source.name, value.shape, value.dtype) for source in sources]
    result = dialect.apply(operator_of(node), inputs)
    if result == sources[0].name:
        dialect.emit("Identity", result)
    dialect.nodes[-1].output[0] = node["name"]
    return dialect.nodes


def _output_names(name: str, converted: list[Any]) -> list[str]:
    """A converter gives its outputs the node's name, with a number if there are several."""
    pattern = re.compile(f"{re.escape(name)}[0-9]*")
    names = [output for part in converted for output in part.output if pattern.fullmatch(output)]
    names.sort(key=lambda output: (len(output), output))
    return names or [converted[-1].output[0] if converted else name]


def _declare(name: str, value: Value) -> Any:
    shape = ["batch" if extent == UNKNOWN else extent for extent in value.shape]
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_value_info(name, dtype, shape)
