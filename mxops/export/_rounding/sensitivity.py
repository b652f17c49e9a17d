"""How coarsely a value may be rounded before the model's own quantizers would notice."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mxops._core import UNKNOWN, Array
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import Add, Affine, Clip, Concat
from mxops._targets.onnx.paths import linear_grid, moves_codes

import numpy as np

ENOUGH_BITS = 5
"""An added rounding must leave so many to each quantizer after it, or all that it has."""


def coarsest_steps(graph: Graph) -> dict[Value, float]:
    """For the values that lead to a quantizer. Gains on the way show channels of unlike range."""
    fineness: dict[Value, Array] = {}
    for node in reversed(list(graph)):
        if grid := linear_grid(node):
            step = grid.spacing * 2 ** max(grid.bits - ENOUGH_BITS, 0)
            needs = [(node.inputs[0], 1 / step)]
        else:
            needs = (
                list(_passed_back(node, fineness[node.output])) if node.output in fineness else []
            )
        for value, need in needs:
            fineness[value] = np.maximum(need, fineness.get(value, 0))
    return {value: 1 / _typical(need) for value, need in fineness.items() if need.any()}


def _passed_back(node: Node, need: Array) -> Iterator[tuple[Value, Array]]:
    """`need` is the inverse of a step: a scalar, or a vector along axis 1."""
    concat = Concat.of(node)
    if affine := Affine.of(node):
        yield affine.data, need * np.abs(affine.gain)
    elif concat == Concat(1) and need.ndim and UNKNOWN not in node.output.shape[1:2]:
        ends = np.cumsum([value.shape[1] for value in node.inputs])
        yield from zip(node.inputs, np.split(need, ends[:-1]))
    elif concat or Add.of(node):
        yield from ((value, need) for value in node.inputs)
    elif Clip.of(node) or node.op == "LeakyReLU":
        yield node.inputs[0], need
    elif moves_codes(node) or node.op == "Pooling":
        has_same_channels = node.inputs[0].shape[1:2] == node.output.shape[1:2]
        need = need if has_same_channels else np.array(_typical(need))
        yield node.inputs[0], need / math.sqrt(_averaged(node))


def _averaged(node: Node) -> int:
    """How many values share an output. Their errors partly cancel."""
    if node.op != "Pooling" or node.settings["pool_type"] != "avg":
        return 1
    is_global = node.settings["global_pool"]
    return math.prod(node.inputs[0].shapes[0][2:] if is_global else node.settings["kernel"])


def _typical(need: Array) -> float:
    return float(np.sqrt(np.mean(np.square(need))))
