"""The command's ``builtin`` targets."""

from __future__ import annotations

from mxops.export.builtin import to_builtin
from mxops.export.folding import fold_constants
from mxops.export.fusion import guard_fusions
from mxops.export.graph import Graph
from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport, SymbolExport


def _lowered(model: Model) -> Graph:
    lowered = to_builtin(model.graph.symbol(), model.input_shapes, model.dtypes)
    return guard_fusions(Graph.of(lowered))


def export_builtin(model: Model) -> MXNetExport:
    return SymbolExport(_lowered(model), model.params)


def export_folded(model: Model) -> MXNetExport:
    folded = model.replace(*fold_constants(model.graph, model.params))
    return MXNetExport(_lowered(folded), folded.params)
