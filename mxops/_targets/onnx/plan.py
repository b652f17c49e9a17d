"""Decides what ONNX holds and computes as integers.

ONNX Runtime runs a convolution on integers if its input and weights are dequantized codes, and its
output goes to another quantizer with at most a ReLU between. A dense layer needs only the first.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field

from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.kinds import Affine, Clip, Linear, Quantize, keeps_levels, source_of_levels
from mxops._passes.layers import Layer, find_layers
from mxops._targets.onnx.integer_weights import IntegerWeights

import numpy as np

BIAS_PRECISION = 0.01
"""An integer convolution rounds its bias. This is the most, in steps of the quantizer after it."""


@dataclass
class IntegerPlan:
    weights: dict[Value, IntegerWeights] = field(default_factory=dict)
    quantizers: dict[Node, Grid] = field(default_factory=dict)
    """They become QuantizeLinear, and the nodes that keep their levels work on the codes."""
    kernels: set[Node] = field(default_factory=set)
    """The layers that run on integers."""
    shielded: set[Node] = field(default_factory=set)
    """Layers between two quantizers that cannot. ONNX Runtime would round their weights."""
    can_saturate: bool = False
    """Whether one of the convolutions can. As uint8 their weights would lose the speed of VNNI."""


def plan_integers(graph: Graph) -> IntegerPlan:
    """Also folds each low-bit layer's BatchNorm into it."""
    plan = IntegerPlan()
    found = find_layers(graph, lambda layer, kind: layer.is_low_bit and isinstance(kind, Affine))
    layers = [layer for layer in found if layer.is_low_bit]
    for layer in layers:
        data = layer.linear.data
        source, grid = source_of_levels(data), data.grid
        is_plain = grid and grid.holds_zero and grid.axis is None and data.dtype == "float32"
        if grid and is_plain and Quantize.of(source):
            plan.quantizers[source] = grid
    for layer in layers:
        _plan_layer(graph, plan, layer)
    for value in graph.variables().values():  # Such as an embedding's table.
        if value.grid and value.grid.axis in (None, 0) and value.shape and not value.is_output:
            plan.weights[value] = IntegerWeights.of(value)
    _shield(graph, plan)
    return plan


def _plan_layer(graph: Graph, plan: IntegerPlan, layer: Layer) -> None:
    linear, node = layer.linear, layer.output.producer
    weights = IntegerWeights.of(linear.weight, layer.gain)
    grid = plan.quantizers.get(source_of_levels(linear.data))
    chain = _chain_to_quantizer(plan, layer.output)
    if grid and weights.codes.dtype == np.int8 and not linear.is_transposed:
        if linear.is_dense:
            plan.kernels.add(node)
        elif layer.bias is not None and np.isfinite(layer.bias).all() and chain:
            refined = weights.refined_for(layer.bias / grid.spacing)
            slack = float(np.abs(refined.scale * (layer.bias != 0)).max() * grid.spacing / 2)
            if slack <= BIAS_PRECISION * plan.quantizers[chain[-1].producer].spacing:
                weights = refined
                plan.kernels.add(node)
                plan.can_saturate |= weights.can_saturate
                for value in chain:
                    value.origin = value.origin and dataclasses.replace(value.origin, slack=slack)

    dtype, biases = layer.output.dtype, [linear.bias] if linear.bias else []
    weight = graph.add_parameter(f"{node.name}_weight", weights.values().astype(dtype))
    plan.weights[weight] = weights
    if layer.absorbed and layer.bias is not None:
        biases = [graph.add_parameter(f"{node.name}_bias", layer.bias.astype(dtype))]
    attributes = {**layer.node.attributes, "no_bias": not biases}
    node.become(layer.node.op, linear.data, weight, *biases, **attributes)


def _chain_to_quantizer(plan: IntegerPlan, value: Value) -> list[Value]:
    """From the value to a quantizer's, through nodes that ONNX Runtime sees through. Or empty."""
    chain, bounds = [value], Clip()
    while chain[-1].producer not in plan.quantizers:
        node = chain[-1].sole_reader
        if node is None or not (Clip.of(node) or keeps_levels(node) or node in plan.quantizers):
            return []
        bounds = bounds.then(Clip.of(node) or Clip())
        chain.append(node.output)
    least, greatest = plan.quantizers[chain[-1].producer].decode(np.array([0, 255]))
    return chain if bounds.low <= least and greatest <= bounds.high else []


def _shield(graph: Graph, plan: IntegerPlan) -> None:
    leads_to_quantizer: set[Node] = set()
    for node in reversed(list(graph)):
        sources = [value.producer for value in node.inputs if value.constant is None]
        if node in leads_to_quantizer and Linear.of(node):
            plan.shielded.add(node)
        elif node in plan.quantizers or (node in leads_to_quantizer and len(sources) == 1):
            leads_to_quantizer.update(sources)
    plan.shielded -= plan.kernels
