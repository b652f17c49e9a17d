"""Export to MXNet's own operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mxops._core import Rearrangement
from mxops.export.graph import Graph
from mxops.export.inference import infer
from mxops.export.lowering import lower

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
    graph = Graph.of(sym)
    operators = graph.custom_nodes()
    values = infer(graph, input_shapes, dtypes or {}, dynamic_axes)
    is_rigid = any(isinstance(prop, Rearrangement) for prop in operators.values())
    return lower(graph, operators, values, input_shapes, rigid=is_rigid).symbol()
