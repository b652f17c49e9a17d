"""Export to MXNet's own operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxops.export.folding import fold_constants
from mxops.export.fusion import guard_fusions
from mxops.export.graph import Graph
from mxops.export.inference import infer
from mxops.export.lowering import lower
from mxops.export.model import Model, as_symbol
from mxops.export.mxnet_export import MXNetExport, SymbolExport
from mxops.export.pooling_first import pool_first
from mxops.export.rescaling import rescale

import mxnet as mx


def to_builtin(
    sym: mx.sym.Symbol,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
) -> mx.sym.Symbol:
    """Returns an inference graph of stock operators, with the same argument and output names.

    `input_shapes` is by input name. The batch size stays free, and so do `dynamic_axes`, such as
    ``{"data": (2, 3)}``. An input that has no dtype on its variable or in `dtypes` gets that of
    the parameters, or float32.
    """
    graph = Graph.of(as_symbol(sym, input_shapes))
    return guard_fusions(_lowered(graph, input_shapes, dtypes or {}, dynamic_axes)).symbol()


def export_builtin(model: Model) -> MXNetExport:
    graph = _lowered(model.graph, model.input_shapes, model.dtypes, model.dynamic_axes)
    return SymbolExport(guard_fusions(graph), model.params)


def export_folded(model: Model) -> MXNetExport:
    """Folds first, so that the kernels quantize the weights, and again for the formulas' parts."""
    original_names = {node["name"] for node in model.graph.nodes}
    model = model.replace(*fold_constants(model.graph, model.params))
    graph = _lowered(model.graph, model.input_shapes, model.dtypes, model.dynamic_axes)
    export = rescale(model.replace(*fold_constants(graph, model.params)), original_names)
    return MXNetExport(guard_fusions(export.graph), export.params, export.codecs)


def _lowered(
    graph: Graph,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any],
    dynamic_axes: Mapping[str, Sequence[int]] | None,
) -> Graph:
    graph = pool_first(graph)
    operators = graph.custom_nodes()
    values = infer(graph, input_shapes, dtypes, dynamic_axes)
    is_rigid = not all(prop.fits_any_size for prop in operators.values())
    return lower(graph, operators, values, input_shapes, rigid=is_rigid)
