"""Export to MXNet's own operators."""

from __future__ import annotations

from mxops._graph import Graph
from mxops._passes import COMMON, SIMPLIFY, after
from mxops._passes.fold import fold_constants
from mxops._passes.guard import guard_fusions
from mxops._passes.lower import lower
from mxops._passes.rescale import rescale
from mxops._targets.result import Export, SymbolExport


def export_builtin(model: Graph) -> Export:
    return SymbolExport(after([*SIMPLIFY, lower, guard_fusions], model), [])


def export_folded(model: Graph) -> Export:
    """The kernels quantize the weights, before lowering. Formulas and gains make more constants."""
    passes = [*COMMON, lower, fold_constants, rescale, fold_constants, guard_fusions]
    return Export(after(passes, model), [])
