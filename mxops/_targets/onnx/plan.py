"""Decides what ONNX holds and computes as integers. It adds no rounding but that of a bias.

ONNX Runtime runs a convolution or a sum on integers if its inputs are dequantized codes, and its
output is quantized at once. So the quantizer moves up to it, and the nodes that it passes work on
the codes. A dense layer needs only the first.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from mxops._core import Array
from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.kinds import Add, Affine, Concat, Linear
from mxops._targets.onnx.paths import grid_of_codes, linear_grid, path_from
from mxops._targets.onnx.weights import IntegerWeights, bias_of, is_low_bit, safe_code

import numpy as np

BIAS_PRECISION = 0.01
"""An integer convolution rounds its bias. This is the most, in steps of the quantizer after it."""


@dataclass(frozen=True)
class Kernel:
    """A layer that runs on integers."""

    weights: IntegerWeights
    can_saturate: bool
    bias: Array | None = None
    """A convolution's, in units of its sums."""


@dataclass
class IntegerPlan:
    bias_precision: float
    on_codes: dict[Node, Grid] = field(default_factory=dict)
    """The nodes whose outputs are codes: quantizers, and those that codes pass."""
    kernels: dict[Node, Kernel] = field(default_factory=dict)
    shielded: set[Node] = field(default_factory=set)
    """They read codes in a form that ONNX Runtime does not know. It would round them otherwise."""


def input_grid(node: Node) -> Grid | None:
    """That of a layer with low-bit weights whose input is codes."""
    linear = Linear.of(node)
    return grid_of_codes(linear.data) if linear and is_low_bit(linear) else None


def plan_integers(graph: Graph, may_round: bool) -> IntegerPlan:
    plan = IntegerPlan(0.5 if may_round else BIAS_PRECISION)
    layers = {node: IntegerWeights.of(node.inputs[1]) for node in graph if input_grid(node)}
    if not layers:
        return plan
    uses = Counter(hash(weights.codes.tobytes()) for weights in layers.values())
    for node in graph:
        if grid := grid_of_codes(node.output):
            plan.on_codes[node] = grid
        elif (weights := layers.get(node)) and weights.codes.dtype == np.int8:
            _plan_layer(plan, node, weights, is_tied=uses[hash(weights.codes.tobytes())] > 1)
        elif (Add.of(node) or Concat.of(node)) and all(map(grid_of_codes, node.inputs)):
            _quantize_early(plan, node.output)
    _shield(graph, plan)
    return plan


def _plan_layer(plan: IntegerPlan, node: Node, weights: IntegerWeights, is_tied: bool) -> None:
    linear, data = Linear.of(node), input_grid(node)
    assert linear is not None
    assert data is not None
    can_saturate = weights.largest_code > safe_code(node, data)
    if linear.is_dense:
        plan.kernels[node] = Kernel(weights, can_saturate)
        return
    end, bias = path_from(node.output)[-1], bias_of(linear)
    output = linear_grid(end.sole_reader)
    if linear.is_transposed or output is None or bias is None or not np.isfinite(bias).all():
        return
    if can_saturate and node.settings["num_group"] > 1:
        return
    weights = (weights if is_tied else weights.with_positive_scales()).with_room_for(
        bias / data.spacing
    )
    unit = (weights.scale.astype(np.float32) * data.spacing.astype(np.float32)).astype(float)
    whole = np.rint(bias / unit)
    slack = float(np.abs(whole * unit - bias).max())
    if slack <= plan.bias_precision * output.spacing:
        plan.kernels[node] = Kernel(weights, can_saturate, whole if bias.any() else None)
        _quantize_early(plan, node.output)
        for value in (node.output, end.readers[0].output):
            if value.origin and value.origin.slack < slack:
                value.origin = dataclasses.replace(value.origin, slack=slack)


def _quantize_early(plan: IntegerPlan, value: Value) -> None:
    path = path_from(value)
    if grid := linear_grid(path[-1].sole_reader):
        for rounded in path[1:]:
            plan.on_codes[rounded.producer], rounded.origin = grid, None


def _shield(graph: Graph, plan: IntegerPlan) -> None:
    """On the way to a quantizer, it would round a float layer, and merge two roundings into one."""
    rounding: set[Node] = set()
    for node in reversed(list(graph)):
        grid, readers = plan.on_codes.get(node), node.output.readers
        if node in plan.kernels or not (grid or (readers and rounding.issuperset(readers))):
            continue
        sources = [value.producer for value in node.inputs if value.constant is None]
        if Linear.of(node):
            plan.shielded.add(node)
        elif grid or (len(sources) == 1 and node.op != "LeakyReLU"):
            rounding.add(node)
            is_requantized = plan.on_codes.get(sources[0], grid) is not grid
            if is_requantized and not (Affine.of(node) or Concat.of(node)):
                plan.shielded.add(node)
