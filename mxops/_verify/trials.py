"""The inputs on which an export is compared with its original."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import islice

from mxops._core import UNKNOWN, Array, Shape
from mxops._graph import Graph, sizes
from mxops._graph.graph import upstream
from mxops._graph.kinds import can_jump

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
MAX_ELEMENTS = 2**25
"""The verifier holds every node's output, several times over."""
ENOUGH_AT_A_JUMP, CHEAP_ELEMENTS, MOST_REPEATS = 2**11, 2**22, 16


class TrialShapes:
    def __init__(self, model: Graph) -> None:
        self._model, self._probe = model, sizes.Probe(model)
        given, variables = model.input_shapes, model.variables()
        self._free = [name for name in given if variables[name].shape[0] == UNKNOWN]
        self._alike = [name for name in self._free if given[name][0] == given[self._free[0]][0]]

    def first(self) -> sizes.Shapes:
        """Those of the export, made smaller on the free axes if they would take much memory."""
        shapes: sizes.Shapes = self._model.input_shapes
        for axes in (dict.fromkeys(self._alike, (0,)), self._model.dynamic_axes):
            while self._elements(shapes) > MAX_ELEMENTS:
                smaller = sizes.resized(shapes, axes, lambda n, _: (n + 1) // 2)
                if smaller == shapes or not self._elements(smaller):
                    break
                shapes = smaller
        return shapes

    def enlarged(self, first: sizes.Shapes) -> list[sizes.Shapes]:
        """A batch, or else several, in which even a small layer shows its ties at thresholds."""
        jumps = (n.output for n in self._model if can_jump(n) and n.output.constant is None)
        fewest = min((math.prod(v.shapes[0]) for v in jumps if v.shapes), default=math.inf)
        times = int(min(ENOUGH_AT_A_JUMP / fewest, CHEAP_ELEMENTS / (self._elements(first) or 1)))
        larger = sizes.resized(first, dict.fromkeys(self._alike, (0,)), lambda n, _: n * times)
        if times > 2 and larger != first and self._elements(larger):
            return [larger]
        return [first] * min(times - 2, MOST_REPEATS)

    def others(self, first: sizes.Shapes) -> Iterator[sizes.Shapes]:
        """Those that differ on the most axes come first."""
        for batched in (self._alike, self._free, []):
            nearby = sizes.nearby_sizes(sizes.doubling(first, batched), self._model.dynamic_axes)
            yield from islice((s for s in nearby if s != first and self._elements(s)), 1)

    def _elements(self, shapes: sizes.Shapes) -> int:
        """In all values that follow the inputs' sizes, plus 1. It is 0 if the shapes don't fit."""
        values = [value for value in self._probe.values if value.shapes]
        for outcome in self._probe.fitting([shapes]):
            if all(len(outcome.get(value, ())) == len(value.shape) for value in values):
                return 1 + sum(math.prod(outcome[v]) for v in values if UNKNOWN in v.shape)
        return 0


def random_inputs(
    model: Graph, shapes: Mapping[str, Shape], signed: bool, scale: float = 1, seed: int = 0
) -> dict[str, Array]:
    """`scale` is for floats that are no positions."""
    random = np.random.default_rng(seed)
    variables, positions = model.variables(), _position_inputs(model)
    arrays = {}
    values: Array
    for name, shape in shapes.items():
        dtype = np.dtype(variables[name].dtype)
        if name in positions:
            values = positions[name] + random.random(shape) / 2
        elif dtype.kind == "f":
            values = random.normal(size=shape) if signed else random.uniform(0.1, 1, shape)
            values *= scale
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
    for node in graph:
        if node.op in POSITIONS and len(node.inputs) > 1:
            sources = set(upstream(node.inputs[-1:])).difference(upstream(node.inputs[:1]))
            found.update({source.name: POSITIONS[node.op] for source in sources})
    return found
