"""Refuses a model whose training has diverged. Integer codes would hide that."""

from __future__ import annotations

from mxops._graph import Graph, Node, Value
from mxops._graph.graph import upstream
from mxops._graph.kinds import BATCH_NORM_WITH_RELU, BATCH_NORMS, Linear, Quantize
from mxops._passes.fold import compute_constants
from mxops.ops.fake_quantize import FakeQuantizeChannelsProp, StepQuantizer

import numpy as np


def check_parameters(graph: Graph) -> None:
    """An infinity may be meant elsewhere, as in a mask, but not in weights."""
    for name, array in graph.parameters().items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise ValueError(f"parameter {name!r} holds NaN; has the training diverged?")
    compute_constants(graph)
    for node in graph:
        is_norm = node.op in (*BATCH_NORMS, BATCH_NORM_WITH_RELU)
        # Not a bias, which may mask a class.
        weights = node.inputs[1:2] if Linear.of(node) else ()
        checked = node.inputs if is_norm or Quantize.of(node) else weights
        for source in upstream(value for value in checked if value.constant is not None):
            _require_above(-np.inf, source.output, f"node {node.name!r} an infinity or NaN")
        if isinstance(node.operator, StepQuantizer):
            _require_above(0, node.inputs[1], f"node {node.name!r} a step that is not positive")
        if isinstance(node.operator, FakeQuantizeChannelsProp):
            _require_codes(node, node.operator.top)
        if is_norm:
            least = -node.settings["eps"]
            _require_above(least, node.inputs[4], f"node {node.name!r} a negative variance")


def _require_codes(node: Node, top: int) -> None:
    lows = node.inputs[2].constant
    if lows is not None and not np.isin(-lows, range(top + 1)).all():
        raise ValueError(
            f"the lowest levels of node {node.name!r} must be whole numbers from {-top} to 0"
        )


def _require_above(least: float, value: Value, fault: str) -> None:
    array = value.constant
    if (
        array is not None
        and array.dtype.kind == "f"
        and not ((least < array) & (array < np.inf)).all()
    ):
        names = [repr(node.name) for node in upstream([value]) if node.output.is_variable]
        culprit = f"parameter {' or '.join(names)}" if names else "a constant"
        raise ValueError(f"{culprit} gives {fault}; has the training diverged?")
