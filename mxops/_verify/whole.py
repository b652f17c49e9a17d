"""Judges the outputs of an export that runs uncut, with its flips at thresholds.

They may be as far off as the original's are, when each threshold is nudged by what rounding can
do. Values that crowd exactly on a threshold are not nudged: they are no chance, and so no excuse.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxops._core import Array
from mxops._graph import Graph, Node, Value
from mxops._graph.graph import upstream
from mxops._graph.kinds import SELECTIONS, can_jump, is_random
from mxops._verify.reference import NUDGE, Reference, size_of, thresholded, typical

import numpy as np

NUDGES = (1, -1, 2, -2, 4, -4, 8, -8)
"""One flip can go unnoticed, or spread through the net. So one trial says little."""
MARGIN = 2
WIDER, CROWDED_SHARE = 100, 0.25
"""By chance, a band around the thresholds holds a hundredth of what such a wider one does."""


def steady_values(model: Graph, shared: Mapping[Value, Value]) -> list[Value]:
    """The outputs, or what they are drawn or chosen from: a near tie can change a choice wholly."""
    unsteady: set[Node] = set()
    found: list[Value] = []
    for node in model:
        if any(value.producer in unsteady for value in node.inputs) or is_random(node):
            unsteady.add(node)
        elif node.op in SELECTIONS:
            unsteady.add(node)
            found += node.inputs
    return [v for v in (*found, *model.outputs) if v in shared and v.producer not in unsteady]


def check_whole(
    reference: Reference,
    shared: Mapping[Value, Value],
    values: Sequence[Value],
    found: Mapping[Value, Array],
    in_pieces: Mapping[Value, Array],
    tolerance: float,
) -> None:
    """`in_pieces` has what the last piece alone makes of each value, which has been accepted."""

    def distance(value: Value, array: Array) -> float:
        gaps = array.astype(float) - reference.arrays[value]
        return float(np.sqrt(np.mean(np.square(np.nan_to_num(gaps, posinf=0, neginf=0)))))

    excess = {
        v: distance(v, found[v])
        - MARGIN * distance(v, in_pieces[v])
        - tolerance * typical(found[v])
        for v in values
    }
    if not (unexplained := [value for value in values if excess[value] > 0]):
        return
    slacks, share = _slacks(reference, shared), NUDGE * tolerance
    crowds = {
        (node, source): _crowd(reference, node, source, share)
        for node in slacks
        for source in thresholded(node)
        if reference.arrays[source].dtype.kind == "f"
    }
    for factor in NUDGES:
        shifts = {
            (node, source): factor * share * size_of(reference.arrays[source]) * ~crowd
            + np.sign(factor) * slacks[node]
            for (node, source), crowd in crowds.items()
        }
        nudged = _nudged(reference.model, unexplained, shifts)
        moved = dict(zip(unexplained, reference.run(nudged, nudged.outputs)))
        unexplained = [v for v in unexplained if excess[v] > MARGIN * distance(v, moved[v])]
        if not unexplained:
            return
    value = unexplained[0]
    error = distance(value, found[value]) / (typical(reference.arrays[value]) or 1)
    cause = "more than flips at thresholds explain"
    if crowded := [node for (node, _), crowd in crowds.items() if crowd.any()]:
        cause = (
            f"since many inputs of node {crowded[0].name!r} ({crowded[0].label}) lie exactly on a "
            "threshold, where float rounding picks their side. Give the layer before it a bias or "
            "a BatchNorm, and train that"
        )
    raise ValueError(f"as a whole, the export is {error:.1%} off at node {value.name!r}, {cause}")


def _slacks(reference: Reference, shared: Mapping[Value, Value]) -> dict[Node, float]:
    """For each node with a threshold that the export may cross."""
    slacks: dict[Value, float] = {}
    found = {}
    for node in reference.model:
        if node.inputs and node.output in reference.arrays:
            origin = shared[node.output].origin if node.output in shared else None
            slacks[node.output] = origin.slack if origin else slacks.get(node.inputs[0], 0)
            if can_jump(node) and not is_random(node) and (origin or node.output.constant is None):
                found[node] = slacks[node.output]
    return found


def _crowd(reference: Reference, node: Node, source: Value, share: float) -> Array:
    """Which elements of the node's input lie on a threshold, if that is more than chance."""
    shift = share * size_of(reference.arrays[source])
    sides = (reference.around(node.output, source, shift * width) for width in (1, WIDER))
    near, wide = (np.nan_to_num(np.abs(high - low)) for low, high in sides)
    if np.count_nonzero(near) < 2 or near.sum() < CROWDED_SHARE * wide.sum():
        return np.zeros((), bool)
    return near > 0 if near.shape == shift.shape else np.ones((), bool)


def _nudged(
    model: Graph, outputs: Sequence[Value], shifts: Mapping[tuple[Node, Value], Array]
) -> Graph:
    graph = model.copy(outputs)
    for twin, node in zip(graph, upstream(outputs)):
        inputs = list(twin.inputs)
        for place, source in enumerate(node.inputs):
            if (node, source) in shifts:
                shift = np.nan_to_num(shifts[node, source]).astype(source.dtype)
                term = graph.add_parameter("nudge", shift)
                inputs[place] = graph.add("elemwise_add", "nudged", inputs[place], term)
        twin.rewire(inputs)
    return graph
