"""Low-bit weights that no layer of the engine takes. They stay packed, and a program gives rows."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import Linear
from mxops._targets.packed.rules.layers import stored_codes
from mxops._targets.packed.streams import Buffer, Stream, Term

import numpy as np

MOST_ROWS = 2**24
"""Their numbers pass as float32."""


@dataclass(eq=False)
class Table:
    root: Node
    """The node that is to become its program."""
    inputs: list[Value]
    weight: Value

    def streams(self) -> list[Stream]:
        floats, grid = np.asarray(self.weight.constant), self.weight.grid
        assert grid is not None
        weights, unit = stored_codes(grid.encode(floats).reshape(len(floats), -1), grid)
        rows, length = weights.values.shape
        of_rows, of_columns = (unit, np.ones(())) if not grid.axis else (np.ones(()), unit)
        if grid.axis:
            along = [-1 if axis == grid.axis else 1 for axis in range(1, floats.ndim)]
            of_columns = np.broadcast_to(unit.reshape(along), floats.shape[1:]).ravel()
        numbers, found, name = Buffer(1), Buffer(length), self.root.name
        streams = [
            Stream(name, ["input", 0, 1, "pixels"], 1),
            Stream(
                f"{name} (W{grid.bits})", ["rows", numbers, length, rows, weights, of_rows], length
            ),
            Stream(name, ["output", found, "pixels"], length),
        ]
        Term(streams[0], streams[0].instructions[0]).write(numbers, 0)
        Term(streams[1], streams[1].instructions[0], of_columns).write(found, 0)
        return streams


def find_tables(graph: Graph, outside: list[Node]) -> Iterator[Table]:
    """An embedding looks up its own rows. Any other layer gets them all, at each call."""
    for node in outside:
        if node.op != "Embedding" and not Linear.of(node):
            continue
        data, weight = node.inputs[:2]
        if not weight.grid or not weight.is_variable or weight.constant is None:
            continue
        rows, length = len(weight.constant), weight.constant[0].size
        if max(rows, length) > MOST_ROWS:
            continue
        name = weight.name.removesuffix("_folded")
        if node.op == "Embedding":
            numbers = graph.add("Cast", f"{node.name}_numbers", data, dtype="float32")
            shapes = data.shapes
        else:
            numbers = graph.add("_arange", f"{name}_numbers", start=0, stop=rows)
            shapes = ((rows,),)
        column = graph.add("expand_dims", f"{name}_column", numbers, axis=-1)
        column.shapes = tuple((*shape, 1) for shape in shapes)
        found = graph.add("_copy", f"{name}_rows", column)
        found.shapes = tuple((*shape, length) for shape in shapes)
        if node.op == "Embedding":
            node.become("Cast", found, dtype=weight.dtype)
        else:
            result = graph.add("Reshape", f"{name}_shaped", found, shape=weight.constant.shape)
            result = graph.add("Cast", f"{name}_unpacked", result, dtype=weight.dtype)
            node.rewire([data, result.typed_like(weight), *node.inputs[2:]])
        yield Table(found.producer, [column], weight)
