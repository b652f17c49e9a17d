"""Decides what ONNX holds and computes as integers. It adds no rounding but that of a bias.

ONNX Runtime runs a convolution or a sum on integers if its inputs are dequantized codes, and its
output is quantized at once. So the quantizer moves up to it, and the nodes that it passes work on
the codes.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.kinds import Add, Affine, Concat, Linear
from mxops._targets.onnx.kernels import Fused, Sums, fused, sums
from mxops._targets.onnx.paths import (
    grid_of_codes,
    linear_grid,
    path_from,
    takes_codes,
)
from mxops._targets.onnx.weights import IntegerWeights, can_saturate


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
    layers = {node: IntegerWeights.of(node.inputs[1]) for node in graph if takes_codes(node)}
    if not layers:
        return plan
    uses = Counter(weights.digest for weights in layers.values())
    channels_last: set[Value] = set()  # The runtime turns what lies between fused layers.
    for node in graph:
        joins_codes = (Add.of(node) or Concat.of(node)) and all(map(grid_of_codes, node.inputs))
        if grid := grid_of_codes(node.output):
            plan.on_codes[node] = grid
        elif weights := layers.get(node):
            if kernel := fused(node, weights, may_round, is_tied=uses[weights.digest] > 1):
                _add_fused(plan, node, kernel)
                channels_last.add(kernel.path[0])
            elif summing := sums(node, weights, node.inputs[0] in channels_last):
                plan.kernels[node] = summing
            elif can_saturate(node, weights):
                plan.veiled.add(node.inputs[1])
        elif joins_codes:
            _quantize_early(plan, path_from(node.output))
        elif Concat.of(node):  # Bytes are a quarter as much to join.
            _quantize_early(plan, [node.inputs[0], *path_from(node.output)])
        if (joins_codes or node in plan.on_codes) and not channels_last.isdisjoint(node.inputs):
            channels_last.add(node.output)
    _shield(graph, plan)
    return plan


def _add_fused(plan: IntegerPlan, node: Node, kernel: Fused) -> None:
    plan.kernels[node] = kernel
    quantized = [each.output for each in kernel.path[-1].readers if linear_grid(each)]
    for value in (*kernel.path, *quantized):
        if value.origin and value.origin.slack < kernel.slack:
            value.origin = dataclasses.replace(value.origin, slack=kernel.slack)
    _quantize_early(plan, kernel.path)
    if kernel.ceilings is not None:
        node.output.origin = None
        plan.absorbed.update(value.producer for value in kernel.path[1:])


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
