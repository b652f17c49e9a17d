"""Moves constant factors out of a graph of stock operators, and into its layers' parameters.

A quantizer divides by its step, rounds, and multiplies again, and MXNet takes as long over each of
those as over a small layer. Where the values on both sides count in steps, the rounding is all that
is left. So a value gets a gain: the new graph computes the original's value times that.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import RELU, Add, Affine, Clip, Concat, Linear, keeps_levels
from mxops._graph.shapes import infer

import numpy as np

LARGEST_GAIN = 2.0**24
"""So that no value or parameter comes near the ends of float32."""


def rescale(graph: Graph) -> None:
    """The graph is folded. The new parameters are left to be folded too."""
    # One size is enough here, and lowering has already checked the others.
    variables = graph.variables()
    infer(graph, graph.input_shapes, {name: variables[name].dtype for name in graph.input_shapes})
    factors = {node: factor for node in graph if (factor := _factor(node))}
    gains = _choose_gains(graph, factors)
    changes = {n: (gains.get(n.inputs[0], 1), gains.get(n.output, 1)) for n in graph if n.inputs}
    for value, gain in gains.items():
        value.grid = None
        value.recode(partial(np.multiply, gain), partial(np.multiply, 1 / gain))
    for node, (before, after) in changes.items():
        if before == after == 1:
            continue
        if node in factors:
            _keep_the_rest(graph, node, factors[node] * after / before)
        elif (clip := Clip.of(node)) and clip != RELU:
            node.become("clip", *node.inputs, a_min=clip.low * after, a_max=clip.high * after)
        elif Linear.of(node):
            _multiply_parameters(graph, node, after / before, after)
        elif node.op == "BatchNorm":
            if node.settings["fix_gamma"]:
                data, gamma, *state = node.inputs
                node.rewire(
                    [data, graph.add("ones_like", f"{node.name}_unit_gamma", gamma), *state]
                )
                node.set(fix_gamma=False)
            _multiply_parameters(graph, node, after / before, after, before)


def _factor(node: Node) -> float | None:
    """By what the node multiplies its first input, if that is all that it does."""
    affine = Affine.of(node) if node.output.dtype in ("float32", "float64") else None
    if not affine or affine.data is not node.inputs[0] or affine.gain.ndim or affine.shift.any():
        return None
    return float(affine.gain) if 1 / LARGEST_GAIN <= affine.gain <= LARGEST_GAIN else None


def _has_own_parameters(node: Node) -> bool:
    """Those can make up for any gains. Shared ones would be stored once for each use."""
    is_layer = Linear.of(node) or (node.op == "BatchNorm" and not node.outputs[1:])
    return bool(is_layer) and all(
        value.is_variable and value.constant is not None and value.sole_reader
        for value in node.inputs[1:]
    )


def _passed_on(node: Node) -> tuple[Value, ...]:
    """The leading inputs whose gain is the output's."""
    if clip := Clip.of(node):
        sizes = map(abs, (clip.low, clip.high))
        is_safe = all(size in (0, math.inf) or 1e-20 < size < 1e20 for size in sizes)
        return node.inputs if is_safe else ()
    if node.op == "Pooling" or Concat.of(node) or Add.of(node):
        return node.inputs
    return node.inputs[:1] if keeps_levels(node) else ()


def _choose_gains(graph: Graph, factors: Mapping[Node, float]) -> dict[Value, float]:
    """Those other than 1. Each cancels a factor whose other side has to stay as it is."""
    links: dict[Value, list[Value]] = defaultdict(list)
    needed_as_is = list(graph.outputs)
    for node in graph:
        passed = _passed_on(node)
        for value in passed:
            links[value].append(node.output)
            links[node.output].append(value)
        if passed or node in factors or _has_own_parameters(node):
            needed_as_is += node.inputs[len(passed) or 1 :]
        else:
            needed_as_is += (*node.inputs, *node.outputs)

    gains: dict[Value, float] = {}

    def spread(gain: float, *values: Value) -> None:
        waiting = list(values)
        while waiting:
            if (value := waiting.pop()) not in gains:
                gains[value] = gain
                waiting += links[value]

    spread(1, *needed_as_is)
    fixed = set(gains)
    for node, factor in factors.items():
        if node.output in fixed:
            spread(factor, node.inputs[0])
        elif node.inputs[0] in fixed:
            spread(1 / factor, node.output)
    return {value: gain for value, gain in gains.items() if gain != 1}


def _multiply_parameters(graph: Graph, node: Node, *factors: float) -> None:
    for value, factor in zip(node.inputs[1:], factors):
        if factor != 1:
            value.hand_over(
                graph.add("_mul_scalar", f"{value.name}_rescaled", value, scalar=factor)
            )


def _keep_the_rest(graph: Graph, node: Node, factor: float) -> None:
    if node.output.is_output or not math.isclose(factor, 1):
        node.become("_mul_scalar", node.inputs[0], scalar=factor)
    else:
        graph.replace(node.output, node.inputs[0])
