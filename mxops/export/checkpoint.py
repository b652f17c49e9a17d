"""Exports a checkpoint, and compares the result with the original."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mxops._core import Shape
from mxops._runtime.protocol import UNKNOWN, Array
from mxops.export import onnx_model
from mxops.export.builtin import to_builtin
from mxops.export.files import load_parameters, load_symbol, saved_in_numpy_mode, write_atomically
from mxops.export.graph import VARIABLE, Graph, evaluate
from mxops.export.inference import check_parameters, infer

import mxnet as mx
import numpy as np


def export_checkpoint(
    prefix: str, epoch: int, input_shapes: Mapping[str, Shape], target: str, out: Path
) -> list[str]:
    """Returns a line per output on how far the two differ. Writes nothing unless both ran."""
    sources = Path(f"{prefix}-symbol.json"), Path(f"{prefix}-{epoch:04}.params")
    for source in sources:
        if out.exists() and out.samefile(source):
            raise ValueError(f"--out would overwrite the input {source}")
    with mx.np_shape(saved_in_numpy_mode(sources[1])):
        content, report = _export(*sources, input_shapes, target)
    write_atomically(out, content)
    return report


def _export(
    symbol_path: Path, parameters_path: Path, input_shapes: Mapping[str, Shape], target: str
) -> tuple[bytes, list[str]]:
    symbol, params = load_symbol(symbol_path), load_parameters(parameters_path)
    dtypes = {name: array.dtype for name, array in params.items()}
    arrays = {**params, **_random_inputs(symbol, params, input_shapes, parameters_path)}
    if target == "builtin":
        text = to_builtin(symbol, input_shapes, dtypes).tojson(remove_amp_cast=False)
        content = text.encode()
        results = [output.asnumpy() for output in evaluate(mx.sym.load_json(text), arrays)]
    else:
        content = onnx_model.serialize(symbol, params, input_shapes, dtypes)
        results = _run_onnx(content, arrays)
    originals = [output.asnumpy() for output in evaluate(symbol, arrays)]
    return content, [_compare(*each) for each in zip(symbol.list_outputs(), originals, results)]


def _random_inputs(
    symbol: mx.sym.Symbol, params: dict[str, Any], input_shapes: Mapping[str, Shape], source: Path
) -> dict[str, Any]:
    """For the inputs, and for labels, which the graph's outputs don't depend on."""
    graph = Graph.of(symbol)
    values = infer(graph, input_shapes, {name: array.dtype for name, array in params.items()})
    check_parameters(graph, values, {k: v for k, v in params.items() if k not in input_shapes})
    random = np.random.default_rng(0)
    arrays = {}
    for index, node in enumerate(graph.nodes):
        name = node["name"]
        if node["op"] != VARIABLE or (name in params and name not in input_shapes):
            continue
        value = values[index, 0]
        if name not in input_shapes and not name.endswith("label"):
            if UNKNOWN in value.shape:
                raise ValueError(f"the shape of input {name!r} is missing")
            raise ValueError(f"{source} lacks the parameter {name!r}")
        scale = 1 if value.dtype.startswith("float") else 100
        arrays[name] = mx.nd.array(scale * random.random(value.example_shape), dtype=value.dtype)
    return arrays


def _run_onnx(model: bytes, arrays: dict[str, Any]) -> list[Array]:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("Checking the model needs pip install onnxruntime.") from error
    try:
        session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        feed = {each.name: arrays[each.name].asnumpy() for each in session.get_inputs()}
        return list(session.run(None, feed))
    except Exception as error:  # Its errors have no base class of their own.
        raise ValueError(f"ONNX Runtime cannot run the exported model: {error}") from error


def _compare(name: str, original: Array, exported: Array) -> str:
    original, exported = original.astype(float), exported.astype(float)
    alike = (original == exported) | (np.isnan(original) & np.isnan(exported))
    difference = np.abs(original[~alike] - exported[~alike]).max(initial=0)
    return (
        f"{name}: largest difference {difference:.3g} on random input, "
        f"where the largest value is {np.abs(original).max():.3g}"
    )
