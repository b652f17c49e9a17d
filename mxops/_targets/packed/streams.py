"""A program while it is being made: steps, and what is computed from the values of each."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field

from mxops._core import Array

import numpy as np
from numpy.typing import ArrayLike


@dataclass(eq=False)
class Buffer:
    """One of the engine's tensors. It holds floats, or else levels, each worth `unit`."""

    channels: int
    unit: Array = field(default_factory=lambda: np.ones(()))
    top: int = 0
    zero: Array | None = None
    """None for floats and signs."""
    are_signs: bool = False
    border: int = 0

    @property
    def has_levels(self) -> bool:
        return self.are_signs or self.zero is not None

    @property
    def largest_level(self) -> int:
        return 1 if self.zero is None else int(np.maximum(self.zero, self.top - self.zero).max())

    def unit_for(self, channels: int) -> Array:
        """Of a step in which each of its own becomes several neighbouring channels."""
        return np.repeat(self.unit, channels // self.channels) if self.unit.ndim else self.unit


@dataclass(frozen=True)
class StoredWeights:
    values: Array
    """Codes or floats, with a filter or a row in each slice of axis 0."""
    bits: int
    first: int = 0
    spacing: int = 1


@dataclass(eq=False)
class Instruction:
    """It stands for its result. The first of a stream has no `main`, and is the source's values."""

    name: str
    main: Instruction | None = None
    other: Instruction | Buffer | None = None
    constants: Sequence[Array] = ()
    argument: Term | None = None
    """What `main` computes."""


@dataclass(frozen=True)
class Sink:
    result: Instruction
    buffer: Buffer
    channel: int
    constants: Sequence[Array] = ()


@dataclass(eq=False)
class Stream:
    """One step. Constants are scalars, or have an element for each channel of its source."""

    name: str
    source: list[object]
    """Words, among them buffers, weights and arrays."""
    channels: int
    """That it writes."""
    instructions: list[Instruction] = field(default_factory=lambda: [Instruction("")])
    sinks: list[Sink] = field(default_factory=list)
    spread: tuple[int, ...] = ()
    destinations: Array | None = None
    """If it is spread: which channel each of the source's becomes."""
    order: Array | None = None
    """In which the engine takes the source's channels, if that is not theirs."""
    takes_any_order: bool = False
    """As the filters of a convolution without groups do."""
    is_shared: bool = False
    """Whether more than its latest result is needed."""

    def per_source(self, values: ArrayLike) -> Array:
        """From a scalar, or a number for each channel that it writes."""
        array = np.asarray(values, float)
        return array if self.destinations is None or not array.ndim else array[self.destinations]


@dataclass(eq=False)
class Term:
    """``result * gain + shift``. Those two cost nothing until something cannot take them in."""

    stream: Stream
    result: Instruction
    gain: Array = field(default_factory=lambda: np.ones(()))
    shift: Array = field(default_factory=lambda: np.zeros(()))

    def scaled(self, gain: ArrayLike, shift: ArrayLike = 0) -> Term:
        """Both are as `Stream.per_source` takes them."""
        return self.then(*map(self.stream.per_source, (gain, shift)))

    def then(self, gain: Array, shift: Array) -> Term:
        return Term(self.stream, self.result, self.gain * gain, self.shift * gain + shift)

    @property
    def is_plain(self) -> bool:
        """Apart from what a quantizer's step and its inverse leave."""
        return bool((np.abs(self.gain - 1) < 1e-12).all() and not self.shift.any())

    @functools.cached_property
    def computed(self) -> Instruction:
        if self.is_plain:
            return self.result
        return self._append(Instruction("scale", self.result, None, (self.gain, self.shift)))

    def apply(
        self, name: str, *constants: Array, other: Instruction | Buffer | None = None
    ) -> Term:
        instruction = Instruction(name, self.computed, other, constants, self)
        return Term(self.stream, self._append(instruction))

    def clipped(self, low: ArrayLike, high: ArrayLike) -> Term:
        return self.apply("clip", *map(self.stream.per_source, (low, high)))

    def _append(self, instruction: Instruction) -> Instruction:
        self.stream.instructions.append(instruction)
        return instruction

    def write(self, buffer: Buffer, channel: int) -> None:
        if not buffer.has_levels:
            self.stream.sinks.append(Sink(self.computed, buffer, channel))
            return
        own = slice(channel, channel + self.stream.channels)
        term = self.scaled(1 / part_of(buffer.unit, own))
        # Encoding rounds and clips, so it need not be done before.
        rounding = "sign" if buffer.are_signs else "round"
        if term.is_plain and term.result.name == rounding and term.result.argument:
            term = term.result.argument
        if buffer.zero is not None:
            zero = self.stream.per_source(part_of(buffer.zero, own))
            term = term._without_clipping(-zero, buffer.top - zero)
        self.stream.sinks.append(Sink(term.result, buffer, channel, (term.gain, term.shift)))

    def _without_clipping(self, low: Array, high: Array) -> Term:
        """Of what lies beyond those bounds anyway."""
        term = self
        while term.result.name == "clip" and term.result.argument and (term.gain > 0).all():
            least, most = (term.gain * bound + term.shift for bound in term.result.constants)
            if not ((least < low + 0.25) & (most > high - 0.25)).all():
                break
            term = term.result.argument.then(term.gain, term.shift)
        return term


Flow = list[Term]
"""A value. Each term has the next channels."""


def part_of(values: ArrayLike, channels: slice) -> Array:
    array = np.asarray(values, float)
    return array[channels] if array.ndim else array


def with_channels(flow: Flow) -> list[tuple[Term, slice]]:
    ends = np.cumsum([term.stream.channels for term in flow]).tolist()
    return [(term, slice(end - term.stream.channels, end)) for term, end in zip(flow, ends)]
