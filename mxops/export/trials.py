"""The inputs on which an export is compared with its original."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mxops._core import UNKNOWN, Array, Shape
from mxops.export import sizes
from mxops.export.graph import Graph
from mxops.export.model import Model

import numpy as np

POSITIONS = {
    "ROIPooling": 0,
    "_contrib_ROIAlign": 0,
    "_contrib_PSROIPooling": 0,
    "gather_nd": 0,
    "scatter_nd": 0,
    "batch_take": 0,
    "take": 0,
    "SequenceLast": 1,
    "SequenceMask": 1,
    "SequenceReverse": 1,
    "softmax": 1,
}
"""Operators whose last input may hold positions that must be in range, and the least of those."""
INTEGER_RANGE = 100


def other_shapes(model: Model) -> Iterator[Mapping[str, Shape]]:
    """Input shapes that fit, other than those of the export. The first differs on the most axes."""
    given, variables = model.input_shapes, model.graph.variables()
    free = [name for name in given if model.values[variables[name]].shape[0] == UNKNOWN]
    alike = [name for name in free if given[name][0] == given[free[0]][0]]
    probe = sizes.Probe(model.graph)

    def keeps_ranks(outcome: sizes.Outcome) -> bool:
        return all(len(outcome.get(e, ())) == len(v.shape) for e, v in model.values.items())

    for batched in (alike, free, []):
        for shapes in sizes.nearby_sizes(sizes.doubling(given, batched), model.dynamic_axes):
            if shapes != given and any(map(keeps_ranks, probe.fitting([shapes]))):
                yield shapes
                break


def random_inputs(model: Model, shapes: Mapping[str, Shape], signed: bool) -> dict[str, Array]:
    random = np.random.default_rng(0)
    variables, positions = model.graph.variables(), _position_inputs(model.graph)
    arrays = {}
    values: Array
    for name, shape in shapes.items():
        dtype = np.dtype(model.values[variables[name]].dtype)
        if name in positions:
            values = positions[name] + random.random(shape) / 2
        elif dtype.kind == "f":
            values = random.normal(size=shape) if signed else random.uniform(0.1, 1, shape)
        else:
            # Never 0, since a division by it would end the process.
            values = random.integers(1, INTEGER_RANGE, shape)
            values *= random.choice((-1, 1), shape) if signed and dtype.kind == "i" else 1
            values = values % 2 if dtype.kind == "b" else values
        arrays[name] = values.astype(dtype)
    return arrays


def _position_inputs(graph: Graph) -> dict[str, int]:
    """The variables that reach such an operator by another way than its data does."""
    found = {}
    for node in graph.nodes:
        if node["op"] in POSITIONS and len(node["inputs"]) > 1:
            sources = graph.needed_for(node["inputs"][-1:]) - graph.needed_for(node["inputs"][:1])
            found.update({graph.nodes[index]["name"]: POSITIONS[node["op"]] for index in sources})
    return found
