"""The operator of a packed model: a program that the engine runs, for inference on the CPU."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Annotated, ClassVar, NamedTuple

from mxops._core import UNKNOWN, Launch, Operator, Shape, Spec, Tensor
from mxops._core.literals import spell
from mxops._core.operator import MAX_INPUTS
from mxops._core.parameters import Kind, integer, integers, literal, require
from mxops._runtime import engine
from mxops._runtime.assembly import as_words

MOST_PROGRAM_INPUTS = MAX_INPUTS - 1

Count = Annotated[int, literal("a positive integer", lambda value: integer(value, least=1))]
Sizes = Annotated[Shape, literal("positive integers", lambda value: integers(value, least=1))]


def _read_names(text: str) -> str:
    try:
        names = json.loads(text)
    except RecursionError:
        names = None
    require(isinstance(names, list) and all(isinstance(name, str) for name in names))
    return text


def as_image(shape: Shape, has_channels_last: bool) -> Shape:
    """Images, channels, rows and columns, as the engine takes them."""
    if has_channels_last:
        return shape[0], shape[-1], 1, math.prod(shape[1:-1])
    return (*shape[:2], *(1, 1, *shape[2:])[-2:])


class PackedLayer(NamedTuple):
    name: str
    """Empty in format 1."""
    shape: Shape
    """Of its output."""
    facts: engine.StepFacts
    """Its products are for one slice of axis 0."""


class PackedOperator(Operator):
    for_inference_only = True
    format_version: ClassVar[int]
    weights_at: ClassVar[int] = -1
    """Which input holds them."""

    version: Annotated[int, literal("an integer", integer)]

    def __init__(self, /, **given: object) -> None:
        # First of all, since another version may have other parameters.
        ours = str(self.format_version)
        if (version := spell(given.get("version", ours))) != ours:
            raise ValueError(
                f"{self.op_type}: the weights are in version {version[:20]} of the packed layout, "
                f"and this mxops reads version {ours}; upgrade it, or pack the model again"
            )
        super().__init__(**given)

    def layers(self, *shapes: Shape) -> list[PackedLayer]:
        """The steps that have weights, for inputs like these."""
        return []


class ProgramProp(PackedOperator, op_type="mxops_program"):
    format_version = 2
    arguments: tuple[str, ...] = (
        "data",
        *(f"data{i}" for i in range(1, MAX_INPUTS - 1)),
        "numbers",
    )

    steps: Annotated[str, Kind("a program's text", str)]
    names: Annotated[str, Kind("a list of names in JSON", _read_names)]
    ranks: Sizes
    """Of each input, then of the output."""
    size: Count
    """Of the numbers, which all programs of a model share."""

    def check_parameters(self) -> None:
        is_too_high = max(self.ranks, default=0) > 4 and not self.has_channels_last
        if not 2 <= len(self.ranks) <= MAX_INPUTS or min(self.ranks) < 2 or is_too_high:
            raise ValueError(f"the program is damaged: it cannot have the ranks {self.ranks}")
        self.arguments = (*self.arguments[: len(self.ranks) - 1], "numbers")

    @property
    def has_channels_last(self) -> bool:
        return self.steps.endswith("pixels")

    def images(self, shapes: Sequence[Shape]) -> list[Shape]:
        return [as_image(shape, self.has_channels_last) for shape in shapes[: len(self.ranks) - 1]]

    def infer(self, *inputs: Spec) -> tuple[Sequence[Spec], Spec]:
        shapes = [spec.shape for spec in inputs[:-1] if spec.shape is not None]
        for name, spec, rank in zip(self.arguments, inputs[:-1], self.ranks):
            if spec.shape is not None and len(spec.shape) != rank:
                raise ValueError(f"{name} must have rank {rank}, got shape {spec.shape}")
        output = None
        if len(shapes) == len(inputs) - 1 and all(UNKNOWN not in shape[1:] for shape in shapes):
            output = self._output_for(shapes)
        floats = [Spec(None, "float32")] * (len(inputs) - 1)
        return [*floats, Spec((self.size,), "uint8")], Spec(output, "float32")

    def _output_for(self, shapes: Sequence[Shape]) -> Shape:
        batches = {shape[0] for shape in shapes} - {UNKNOWN}
        if len(batches) > 1:
            raise ValueError(f"the inputs must have one batch size, got shapes {shapes}")
        last = engine.describe(self.steps, self.images([(1, *shape[1:]) for shape in shapes]))[-1]
        inner = self._sample_of(last, shapes[0], self.ranks[-1])
        if math.prod(inner) != last.channels * last.rows * last.columns:
            raise ValueError(f"inputs of shapes {shapes} don't give an output of the model's rank")
        return max(batches, default=UNKNOWN), *inner

    def _sample_of(self, step: engine.StepFacts, data: Shape, rank: int) -> Shape:
        """The shape of its result, without axis 0."""
        if self.has_channels_last:
            return *data[1:-1], step.channels
        return step.channels, *(step.rows, step.columns)[4 - rank :]

    def named(self, steps: Sequence[engine.StepFacts]) -> list[tuple[str, engine.StepFacts]]:
        return list(zip(json.loads(self.names), steps))

    def layers(self, *shapes: Shape) -> list[PackedLayer]:
        data, rank = shapes[0], max(self.ranks)
        return [
            PackedLayer(name, (data[0], *self._sample_of(step, data, rank)), step)
            for name, step in self.named(engine.describe(self.steps, self.images(shapes)))
            if step.weight_count
        ]

    def forward_kernel(self, *inputs: Tensor) -> Launch:
        extents = [extent for image in self.images([x.shape for x in inputs]) for extent in image]
        text = as_words(self.steps.encode())
        return Launch("program", {"text": text, "shapes": extents, "size": self.size})
