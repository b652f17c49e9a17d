"""The exports, from Python."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from mxops._graph import Graph
from mxops._graph.blocks import input_order
from mxops._graph.model import give_parameters, model_of, plain
from mxops._graph.running import as_ndarray
from mxops._graph.sizes import Axes
from mxops._graph.writing import write_together
from mxops._passes.fold import fold_constants
from mxops._passes.health import check_parameters
from mxops._targets.builtin import export_builtin
from mxops._targets.onnx import export_onnx
from mxops._targets.packed import export_packed
from mxops.export._calibrated import export_calibrated, read_batches
from mxops.export._steps import costs_of, files_of, run_target

import mxnet as mx


def to_builtin(
    sym: mx.sym.Symbol,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Axes | None = None,
) -> mx.sym.Symbol:
    """Returns an inference graph of stock operators, with the same argument and output names.

    `input_shapes` is by input name. The batch size stays free, and so do `dynamic_axes`, such as
    ``{"data": (2, 3)}``. An input that has no dtype on its variable or in `dtypes` gets that of
    the parameters, or float32.
    """
    return export_builtin(model_of(sym, None, input_shapes, dtypes, dynamic_axes)).graph.symbol()


def fold(sym: mx.sym.Symbol, params: Any) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """Computes what depends on `params` alone, such as quantized weights, once and for all.

    Returns a graph for inference with the same inputs and outputs, and its parameters by name.
    """
    graph = Graph.of(sym)
    give_parameters(graph, plain(params))
    check_parameters(graph)
    fold_constants(graph)
    return _with_parameters(graph)


def to_packed(
    sym: mx.sym.Symbol,
    params: Any,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Axes | None = None,
    verify: bool = True,
    *,
    verbose: bool = True,
) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """Returns a graph for inference on the CPU, with integer kernels, and its parameters by name.

    Low-bit weights are stored at their bit width. The graph loads wherever mxops is imported, and
    takes any batch size. Raises ValueError if there is nothing to pack, or if the result differs
    from `sym` by more than rounding. It prints each layer's fate, and what was saved.
    """
    model = model_of(sym, plain(params), input_shapes, dtypes, dynamic_axes)
    export, report = run_target(export_packed, model, verify)
    if verbose:
        print(*report, *costs_of(export_packed, model, export), sep="\n")
    return _with_parameters(export.graph)


def to_onnx(
    sym: mx.sym.Symbol,
    params: Any,
    input_shapes: Mapping[str, Sequence[int]],
    path: str | os.PathLike[str],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Axes | None = None,
    verify: bool = True,
    *,
    data: Any = None,
    force: bool = False,
    verbose: bool = True,
) -> None:
    """Writes an ONNX model with a free batch size, and with low-bit weights as integers.

    `params` is a block, its ``collect_params()``, or arrays by name, with or without a
    checkpoint's ``arg:`` and ``aux:`` prefixes. `input_shapes`, `dtypes` and `dynamic_axes` are as
    in `to_builtin`. With `verify`, a model that differs from the original raises ValueError and is
    not written. A file that no export wrote is replaced only with `force`. It needs the ``[onnx]``
    extra.

    With `data`, as for `mxops.nn.quantize`, it adds the roundings that keep a low-bit model on
    integers throughout, and prints how close the file is to the model.
    """
    model = model_of(sym, plain(params), input_shapes, dtypes, dynamic_axes)
    if data is None:
        export, report = run_target(export_onnx, model, verify)
    else:
        batches = read_batches(model, input_order(sym, input_shapes), data)
        export, report = export_calibrated(model, batches, verify)
    write_together(files_of(export, path, force))
    if verbose and report:
        print(*report, sep="\n")


def _with_parameters(graph: Graph) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    return graph.symbol(), {name: as_ndarray(array) for name, array in graph.parameters().items()}
