"""Decides what ONNX holds and computes as integers. It adds no rounding but that of a bias.

ONNX Runtime runs a convolution or a sum on integers if its inputs are dequantized codes, and its
output is quantized at once. So the quantizer moves up to it, and the nodes that it passes work on
the codes.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from mxops._core import Array
from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.kinds import Add, Affine, Clip, Concat, Linear
from mxops._targets.onnx.paths import (
    grid_of_codes,
    input_grid,
    linear_grid,
    path_from,
    source_of_codes,
)
from mxops._targets.onnx.weights import IntegerWeights, bias_of, safe_code

import numpy as np

BIAS_PRECISION = 0.02
"""A fused layer rounds its bias. This is the most, in steps of the quantizer after it."""


@dataclass(frozen=True)
class Fused:
    """A layer on dequantized integers, in which a runtime finds its integer kernel."""

    weights: IntegerWeights
    bias: Array
    """In units of the sums."""
    is_halved: bool
    """Whether each weight is split in two, so that none can saturate."""
    ceilings: Array | None = None
    """The highest code of each filter."""


@dataclass(frozen=True)
class Sums:
    """A layer that gives its integer sums, to be scaled in float."""

    weights: IntegerWeights
    is_unsafe: bool
    """Whether they could saturate as they are."""
    by_rows: bool
    """As a product with the channels last, where the runtime has them after a fused layer."""


@dataclass
class IntegerPlan:
    on_codes: dict[Node, Grid] = field(default_factory=dict)
    """The nodes whose outputs are codes: quantizers, and those that codes pass."""
    kernels: dict[Node, Fused | Sums] = field(default_factory=dict)
    absorbed: set[Node] = field(default_factory=set)
    """A kernel has done their work."""
    shielded: set[Node] = field(default_factory=set)
    """They read codes in a form that ONNX Runtime does not know. It would round them otherwise."""
    veiled: set[Value] = field(default_factory=set)
    """Weights that OpenVINO must not take for integers, since they could saturate."""


def plan_integers(graph: Graph, may_round: bool) -> IntegerPlan:
    plan = IntegerPlan()
    layers = {node: IntegerWeights.of(node.inputs[1]) for node in graph if input_grid(node)}
    if not layers:
        return plan
    uses = Counter(weights.digest for weights in layers.values())
    for node in graph:
        if grid := grid_of_codes(node.output):
            plan.on_codes[node] = grid
        elif (weights := layers.get(node)) and (grid := input_grid(node)):
            is_unsafe = weights.codes.dtype != np.int8 or weights.largest_code > safe_code(
                node, grid
            )
            layer = _Layer(node, weights, grid, is_unsafe, is_tied=uses[weights.digest] > 1)
            if kernel := layer.fused(plan, may_round) or layer.sums(plan):
                plan.kernels[node] = kernel
            elif is_unsafe:
                plan.veiled.add(node.inputs[1])
        elif (Add.of(node) or Concat.of(node)) and all(map(grid_of_codes, node.inputs)):
            _quantize_early(plan, path_from(node.output))
    _shield(graph, plan)
    return plan


@dataclass
class _Layer:
    node: Node
    weights: IntegerWeights
    data: Grid
    is_unsafe: bool
    is_tied: bool

    def sums(self, plan: IntegerPlan) -> Sums | None:
        """ONNX Runtime is slow at those of a convolution with a window."""
        given = self.node.settings
        is_dense = self.node.op == "FullyConnected"
        is_pointwise = self.node.op == "Convolution" and not any(given["pad"])
        is_pointwise = is_pointwise and {
            given["num_group"],
            *given["kernel"],
            *given["stride"],
        } == {1}
        if self.weights.codes.dtype == np.int8 and (is_dense or (is_pointwise and self.is_unsafe)):
            source = source_of_codes(self.node.inputs[0])
            before = source.inputs[0].producer
            is_fused = before in plan.on_codes or isinstance(plan.kernels.get(before), Fused)
            return Sums(self.weights, self.is_unsafe, by_rows=is_dense or is_fused)
        return None

    def fused(self, plan: IntegerPlan, may_round: bool) -> Fused | None:
        """If there is one, the plan gets the nodes up to its quantizer."""
        node, bias = self.node, bias_of(self.node)
        if not self._can_be_fused(may_round) or bias is None or not np.isfinite(bias).all():
            return None
        path, gains, ceiling = _path_through_gains(node.output)
        quantizer = path[-1].sole_reader
        output = linear_grid(quantizer)
        if output is None and node.op == "Convolution":
            return None
        weights, bias = self.weights.times(gains), bias * gains
        ceilings = None
        if output and ceiling:
            # The filter's codes are raised to end at 255, where they saturate, and lowered after.
            ceilings = np.minimum(np.rint(ceiling * gains / output.spacing), 255) * np.ones_like(
                bias
            )
            bias = bias + (255 - ceilings) * output.spacing
        weights = weights if self.is_tied else weights.with_positive_scales()
        weights = weights.with_room_for(bias / self.data.spacing)
        unit = (weights.scale.astype("f") * self.data.spacing.astype("f")).astype(float)
        whole = np.rint(bias / unit)
        slack = float(np.abs(whole * unit - bias).max())
        if not may_round and not (output and slack <= BIAS_PRECISION * output.spacing):
            return None
        for value in (node.output, *([quantizer.output] if quantizer and output else [])):
            if value.origin and value.origin.slack < slack:
                value.origin = dataclasses.replace(value.origin, slack=slack)
        _quantize_early(plan, path)
        if ceiling:
            node.output.origin = None
            plan.absorbed.update(value.producer for value in path[1:])
        return Fused(weights, whole, self.is_unsafe, ceilings)

    def _can_be_fused(self, may_round: bool) -> bool:
        if self.weights.codes.dtype != np.int8:
            return False
        if self.node.op == "FullyConnected":
            return may_round and not self.is_unsafe and len(self.node.output.shape) == 2
        is_halvable = self.node.op == "Convolution" and self.node.settings["num_group"] == 1
        return is_halvable or (self.node.op == "Convolution" and not self.is_unsafe)


def _path_through_gains(value: Value) -> tuple[list[Value], Array, float | None]:
    """With any gains that a ReLU6 has held up, and its bound, which they make one per channel."""
    path = path_from(value)
    bounds, scaling = Clip.of(path[-1].producer), path[-1].sole_reader
    affine = Affine.of(scaling) if scaling and len(path) == 2 else None
    if scaling and affine and bounds and bounds.low == 0 < bounds.high < np.inf:
        grid = linear_grid(scaling.output.sole_reader)
        is_convolution = value.producer.op == "Convolution"
        if affine.is_gain and is_convolution and grid and grid.zero == 0:
            return [*path, scaling.output], affine.gain, bounds.high
    return path, np.ones(()), None


def _quantize_early(plan: IntegerPlan, path: list[Value]) -> None:
    if grid := linear_grid(path[-1].sole_reader):
        for rounded in path[1:]:
            plan.on_codes[rounded.producer], rounded.origin = grid, None


def _shield(graph: Graph, plan: IntegerPlan) -> None:
    """On the way to a quantizer, it would round a float layer, and merge two roundings into one."""
    rounding: set[Node] = set()
    for node in reversed(list(graph)):
        grid = plan.on_codes.get(node)
        if node in plan.kernels or (not grid and rounding.isdisjoint(node.output.readers)):
            continue
        sources = [value.producer for value in node.inputs if value.constant is None]
        if Linear.of(node):
            plan.shielded.add(node)
        elif grid or (len(sources) == 1 and node.op != "LeakyReLU"):
            rounding.add(node)
            is_requantized = plan.on_codes.get(sources[0], grid) is not grid
            if is_requantized and not (Affine.of(node) or Concat.of(node)):
                plan.shielded.add(node)
