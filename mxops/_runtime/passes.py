"""What a node's forward or backward pass has to write, and the forms in which the bridge takes it.

cpp/host/plan.h has their twins.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxops._core import GRADIENT, OUTPUT, Operator, Shape, Tensor


class Layout(NamedTuple):
    dtype: int
    shape: Shape
    size: int
    bytes: int


class BoundLaunch(NamedTuple):
    kernel: int
    """Its address."""
    reads: list[int]
    writes: list[int]
    arguments: list[int]
    scratch_bytes: int
    elementwise: bool


class SerializedGraph(NamedTuple):
    json: str
    feeds: list[tuple[int, Shape]]
    results: list[tuple[int, Shape]]
    """Each is a slot, and the shape in which the graph sees it."""


class Pass(NamedTuple):
    launches: Sequence[BoundLaunch] = ()
    graph: SerializedGraph | None = None
    refusal: str = ""


class Application:
    """An operator on inputs whose shapes and dtypes are known."""

    def __init__(self, prop: Operator, inputs: Sequence[Tensor]) -> None:
        self.prop = prop
        self.inputs = inputs
        self.output = prop.output_tensor(inputs)
        self.gradient = Tensor.input(GRADIENT, self.output.shape, self.output.dtype)
        self.slots = [self.gradient, *inputs, self.output, *inputs]
        empty = [0 in x.shape for x in inputs]
        if (
            any(empty)
            and 0 not in self.output.shape
            and not (all(empty) and prop.knows_value_of_nothing)
        ):
            raise ValueError(f"{prop.op_type}: an input is empty, but the output is not")
        self.is_empty = any(empty) or 0 in self.output.shape

    def slot_to_read(self, name: str) -> int:
        return [GRADIENT, *self.prop.arguments, OUTPUT].index(name)

    def slot_to_write(self, name: str) -> int:
        """Of the output, or of an input's gradient."""
        return len(self.inputs) + 1 + [OUTPUT, *self.prop.arguments].index(name)

    def fills(self, *, backward: bool) -> dict[str, float]:
        """What the pass writes without any help from the operator."""
        if not backward:
            return {OUTPUT: self.prop.value_of_nothing} if self.is_empty else {}
        return dict.fromkeys(self.prop.arguments if self.is_empty else self.prop.constants, 0)
