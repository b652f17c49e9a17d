"""Export to ONNX. ``mx.onnx`` converts the stock nodes, and our formulas the rest."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxops._core import Tensor
from mxops._runtime.protocol import UNKNOWN
from mxops.export.files import plain_parameters, write_atomically
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, Node, last_line, operator_of
from mxops.export.inference import Value, check_parameters, infer
from mxops.export.onnx_preparation import fold_weights, work_around_converters

import mxnet as mx
import numpy as np

OPSET = 13
"""The newest that ``mx.onnx`` was written for."""
IR_VERSION = 7
INPUT_ATTRIBUTE = "__mxops_input__"
"""Carries the input's shape and dtype to the converter, which is not told them otherwise."""


def to_onnx(
    sym: mx.sym.Symbol,
    params: Mapping[str, Any],
    input_shapes: Mapping[str, Sequence[int]],
    path: str | os.PathLike[str],
    dtypes: Mapping[str, Any] | None = None,
) -> None:
    """Writes an ONNX model with a free batch size, and with quantized weights as constants.

    The names in `params` may have a checkpoint's ``arg:`` and ``aux:`` prefixes. `input_shapes`
    and `dtypes` are as in `to_builtin`. It needs the ``[onnx]`` extra.
    """
    write_atomically(Path(path), serialize(sym, params, input_shapes, dtypes or {}))


def serialize(
    sym: mx.sym.Symbol,
    params: Mapping[str, Any],
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any],
) -> bytes:
    onnx = _import_onnx()
    arrays = {k: v for k, v in plain_parameters(params).items() if k not in input_shapes}
    dtypes = {**{name: array.dtype for name, array in arrays.items()}, **dtypes}
    graph = Graph.of(sym)
    graph.custom_nodes()
    check_parameters(graph, infer(graph, input_shapes, dtypes), arrays)
    graph = fold_weights(work_around_converters(graph, arrays), arrays)

    inputs = {}
    for index, node in enumerate(graph.nodes):
        if node["op"] == VARIABLE and node["name"] in arrays:
            node["attrs"]["__shape__"] = str(arrays[node["name"]].shape)
        elif node["op"] == VARIABLE and node["name"] in input_shapes:
            inputs[node["name"]] = (index, 0)
        elif node["op"] == VARIABLE:
            raise ValueError(f"{node['name']!r} is neither among the parameters nor an input")
    values = infer(graph, {name: input_shapes[name] for name in inputs}, dtypes)
    proto = _convert(graph, values, arrays, [values[entry] for entry in inputs.values()])

    # mx.onnx lists the weights as inputs, and the outputs in the order of their nodes.
    produced = {output.name for output in proto.output}
    outputs = [_output_name(graph.nodes[i]["name"], k, produced) for i, k in graph.heads]
    del proto.input[:], proto.output[:]
    proto.input.extend(_declare(name, values[entry]) for name, entry in inputs.items())
    proto.output.extend(_declare(name, values[entry]) for name, entry in zip(outputs, graph.heads))
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(
        proto, opset_imports=opsets, ir_version=IR_VERSION, producer_name="mxops"
    )
    onnx.checker.check_model(model)
    return bytes(model.SerializeToString())


def _import_onnx() -> Any:
    advice = "Install mxops with its [onnx] extra, or run pip install 'onnx<1.19' onnxruntime."
    try:
        import onnx
    except ImportError as error:
        raise ImportError(f"Export to ONNX needs the onnx package. {advice}") from error
    version = onnx.version.version
    if tuple(map(int, version.split(".")[:2])) >= (1, 19):
        raise ImportError(f"mx.onnx does not work with onnx {version}. {advice}")
    return onnx


def _convert(
    graph: Graph, values: dict[Entry, Value], arrays: dict[str, Any], inputs: list[Value]
) -> Any:
    from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
    from onnx import checker, helper

    MXNetGraph.register(CUSTOM, OPSET)(_convert_custom)
    convertible = {op for converters in MXNetGraph.registry_.values() for op in converters}
    for node in graph.nodes:
        if node["op"] not in convertible:
            raise ValueError(f"node {node['name']!r}: mx.onnx cannot convert {node['op']}")
        if node["op"] == CUSTOM:
            value = values[node["inputs"][0]]
            node["attrs"][INPUT_ATTRIBUTE] = json.dumps([value.shape, value.dtype])
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            return MXNetGraph().create_onnx_graph_proto(
                graph.symbol(),
                arrays,
                [value.example_shape for value in inputs],
                [helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)) for value in inputs],
                opset_version=OPSET,
                dynamic=False,
            )
    except (NotImplementedError, AssertionError, checker.ValidationError) as error:
        raise ValueError(f"mx.onnx cannot convert this graph: {last_line(error)}") from error


def _convert_custom(node: Node, outputs_lookup: Any, **_: Any) -> list[Any]:
    from mxops.export.onnx_dialect import OnnxDialect

    prop = operator_of(node)
    if INPUT_ATTRIBUTE not in node["attrs"]:
        raise ValueError(f"node {node['name']!r} has to be exported with mxops.export.to_onnx")
    shape, dtype = json.loads(node["attrs"][INPUT_ATTRIBUTE])
    dialect = OnnxDialect(node["name"])
    names = [outputs_lookup[entry[0]][entry[1]].name for entry in node["inputs"]]
    result = dialect.apply(prop, [Tensor(dialect, name, tuple(shape), dtype) for name in names])
    if result in names:
        dialect.emit("Identity", result)
    dialect.nodes[-1].output[0] = node["name"]
    return dialect.nodes


def _output_name(node: str, output: int, produced: set[str]) -> str:
    numbered = f"{node}{output}"
    return numbered if output or (node not in produced and numbered in produced) else node


def _declare(name: str, value: Value) -> Any:
    from onnx import helper

    shape = ["batch" if extent == UNKNOWN else extent for extent in value.shape]
    dtype = helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype))
    return helper.make_tensor_value_info(name, dtype, shape)
