"""What a converter is given: one node, and the means to emit ONNX nodes for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, Union

from mxops._core import UNKNOWN, Shape
from mxops._graph import Node
from mxops._targets.onnx.builder import Builder

Extent = Union[int, str]
"""A number, or the name of an int64 tensor of shape (1,)."""
Converter = Callable[["NodeSite"], Union[str, list[str]]]
AnyConverter = TypeVar("AnyConverter", bound=Converter)

CONVERTERS: dict[str, Converter] = {}
END = 2**62
"""Beyond any axis, for Slice."""


def converts(*ops: str) -> Callable[[AnyConverter], AnyConverter]:
    def register(converter: AnyConverter) -> AnyConverter:
        CONVERTERS.update(dict.fromkeys(ops, converter))
        return converter

    return register


class NodeSite:
    def __init__(self, builder: Builder, node: Node, inputs: list[str]) -> None:
        self.builder, self.node, self.op = builder, node, node.op
        self.inputs, self.values, self.output = inputs, node.inputs, node.output
        self.emit, self.constant, self.cast = builder.emit, builder.constant, builder.cast

    @property
    def attrs(self) -> dict[str, Any]:
        return self.node.settings

    @property
    def x(self) -> str:
        return self.inputs[0]

    @property
    def shape(self) -> Shape:
        return self.values[0].shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    def number(self, value: Any) -> str:
        """A constant of the output's dtype."""
        return self.constant(value, self.output.dtype)

    def promoted(self, place: int = 0) -> str:
        """An input, in the output's dtype."""
        is_alike = self.values[place].dtype == self.output.dtype
        return self.inputs[place] if is_alike else self.cast(self.inputs[place], self.output.dtype)

    def extents(self, place: int = 0) -> list[Extent]:
        """Of an input."""
        return [
            self.emit("Gather", self.emit("Shape", self.inputs[place]), self.constant([axis]))
            if extent == UNKNOWN
            else extent
            for axis, extent in enumerate(self.values[place].shape)
        ]

    def vector(self, extents: Iterable[Extent]) -> str:
        parts = list(extents)
        if all(isinstance(part, int) for part in parts):
            return self.constant(parts)
        names = [part if isinstance(part, str) else self.constant([part]) for part in parts]
        return self.emit("Concat", *names, axis=0)

    def combine(self, op: str, a: Extent, b: Extent) -> Extent:
        """Add, Sub, Mul or Div."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b if op == "Div" else {"Add": a + b, "Sub": a - b, "Mul": a * b}[op]
        return self.emit(op, self.vector([a]), self.vector([b]))

    def reshape(self, x: str, extents: Iterable[Extent]) -> str:
        return self.emit("Reshape", x, self.vector(extents))

    def slice(
        self, x: str, axes: Sequence[int], begin: Sequence[Extent], end: Sequence[Extent]
    ) -> str:
        return self.emit("Slice", x, self.vector(begin), self.vector(end), self.constant(axes))

    def along(self, vector: str, axis: int) -> str:
        """Shapes a vector so that it broadcasts along that axis of the first input."""
        return self.reshape(vector, [-1] + [1] * (self.rank - 1 - axis % self.rank))

    def swap(self, x: str, rank: int, first: int, second: int) -> str:
        order = list(range(rank))
        order[first], order[second] = order[second], order[first]
        return self.emit("Transpose", x, perm=order)

    def positions(self, count: Extent) -> str:
        """From 0 to before `count`, in int64."""
        limit = self.reshape(self.vector([count]), [])
        return self.emit("Range", self.constant(0), limit, self.constant(1))
