"""Judges the outputs of an export that runs uncut, with its flips at thresholds.

They may be as far off as the original's are, when each threshold is nudged by what rounding can
do. Values that crowd exactly on a threshold are not nudged: they are no chance, and so no excuse.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxops._core import Array
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import SELECTIONS, can_jump, is_random
from mxops._verify.reference import NUDGE, Reference, size_of, thresholded, typical

import numpy as np

NUDGES = (1, -1, 2, -2, 4, -4, 8, -8)
"""One flip can go unnoticed, or spread through the net. So one trial says little."""
MARGIN = 2
FEW = 4
"""So many values may lie on a threshold by chance."""
WIDER = 100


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
    slacks = _slacks(reference, shared)
    crowded = [node for node in slacks if _is_crowded(reference, node, NUDGE * tolerance)]
    for factor in NUDGES:
        shares = {node: NUDGE * tolerance * factor * (node not in crowded) for node in slacks}
        signed = {node: slack * np.sign(factor) for node, slack in slacks.items()}
        nudged = _nudged(reference, unexplained, shares, signed)
        moved = dict(zip(unexplained, reference.run(nudged, nudged.outputs)))
        unexplained = [v for v in unexplained if excess[v] > MARGIN * distance(v, moved[v])]
        if not unexplained:
            return
    value = unexplained[0]
    share = distance(value, found[value]) / (typical(reference.arrays[value]) or 1)
    cause = "more than flips at thresholds explain"
    if crowded:
        cause = (
            f"since many inputs of node {crowded[0].name!r} ({crowded[0].label}) lie exactly on a "
            "threshold, where float rounding picks their side. Give the layer before it a bias or "
            "a BatchNorm, and train that"
        )
    raise ValueError(f"as a whole, the export is {share:.1%} off at node {value.name!r}, {cause}")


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


def _is_crowded(reference: Reference, node: Node, share: float) -> bool:
    """By chance alone, a band around the thresholds holds values in proportion to its width."""
    for source in thresholded(node):
        shift = share * size_of(reference.arrays[source])
        near, wide = (
            np.nan_to_num(
                np.abs(np.subtract(*reference.around(node.output, source, shift * width)))
            )
            for width in (1, WIDER)
        )
        if np.count_nonzero(near) > FEW and near.sum() > wide.sum() / FEW:
            return True
    return False


def _nudged(
    reference: Reference,
    outputs: Sequence[Value],
    shares: Mapping[Node, float],
    slacks: Mapping[Node, float],
) -> Graph:
    graph = reference.model.copy(outputs)
    for twin in graph:
        origin = twin.output.origin
        if origin and (node := origin.value.producer) in shares:
            inputs = list(twin.inputs)
            for source in thresholded(node):
                array, place = reference.arrays[source], node.inputs.index(source)
                if array.dtype.kind == "f":
                    shift = np.nan_to_num(shares[node] * size_of(array) + slacks[node])
                    term = graph.add_parameter("nudge", shift.astype(array.dtype))
                    inputs[place] = graph.add("elemwise_add", "nudged", inputs[place], term)
            twin.rewire(inputs)
    return graph
