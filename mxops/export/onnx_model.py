"""Export to ONNX. Nothing here imports onnx until it is needed."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxops.export.files import plain_parameters, write_atomically
from mxops.export.graph import VARIABLE, Graph
from mxops.export.inference import check_parameters, infer
from mxops.export.onnx_preparation import fold_weights, work_around_converters

import mxnet as mx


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
    _require_onnx()
    arrays = {k: v for k, v in plain_parameters(params).items() if k not in input_shapes}
    dtypes = {**{name: array.dtype for name, array in arrays.items()}, **dtypes}
    graph = Graph.of(sym)
    graph.custom_nodes()
    check_parameters(graph, infer(graph, input_shapes, dtypes), arrays)
    graph = fold_weights(work_around_converters(graph, arrays), arrays)

    inputs = {}
    for node in graph.nodes:
        name = node["name"]
        if node["op"] != VARIABLE:
            continue
        if name in arrays:
            node["attrs"]["__shape__"] = str(arrays[name].shape)
        elif name in input_shapes:
            inputs[name] = input_shapes[name]
        else:
            raise ValueError(f"{name!r} is neither among the parameters nor an input")
    values = infer(graph, inputs, dtypes)

    from mxops.export.onnx_conversion import build_model

    return bytes(build_model(graph, values, arrays).SerializeToString())


def _require_onnx() -> None:
    advice = "Install mxops with its [onnx] extra, or run pip install 'onnx<1.19' onnxruntime."
    try:
        import onnx
    except ImportError as error:
        raise ImportError(f"Export to ONNX needs the onnx package. {advice}") from error
    version = onnx.version.version
    if tuple(map(int, version.split(".")[:2])) >= (1, 19):
        raise ImportError(f"mx.onnx does not work with onnx {version}. {advice}")
