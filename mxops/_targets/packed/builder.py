"""Holds a program's streams while its nodes are added, and stores a value once a step needs it."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._graph import Grid, Value
from mxops._targets.packed.streams import Buffer, Flow, Stream, Term, with_channels

import numpy as np
from numpy.typing import ArrayLike

NO_MARGINS = (0, 0, 0, 0)


def levels_of(value: Value, channel_axis: int) -> Buffer | None:
    """A buffer that could hold the value as codes."""
    grid: Grid | None = value.grid
    if not grid or grid.axis not in (None, axis := channel_axis % len(value.shape)):
        return None
    channels = value.shape[channel_axis]
    if not (np.isfinite(grid.spacing) & (grid.spacing > 0)).all():
        return None
    if grid.holds_zero:
        return Buffer(channels, grid.spacing, *(grid if axis == 1 else grid.without_windows).in_use)
    return Buffer(channels, grid.spacing / 2, are_signs=True) if grid.bits == 1 else None


class ProgramBuilder:
    def __init__(self, inputs: Sequence[Value], has_channels_last: bool) -> None:
        self.channel_axis = -1 if has_channels_last else 1
        self.form = "pixels" if has_channels_last else "planes"
        self.streams: list[Stream] = []
        self.flows: dict[Value, Flow] = {}
        self._buffers: dict[tuple[Value, int | None], Buffer] = {}
        for place, value in enumerate(inputs):
            channels = self.channels_of(value)
            source = "input", place, channels, self.form
            self.flows[value] = [self.begin(value.name, channels, *source)]

    def channels_of(self, value: Value) -> int:
        return value.shape[self.channel_axis]

    def begin(self, name: str, channels: int, *source: object, after: Stream | None = None) -> Term:
        stream = Stream(name, list(source), channels)
        self.streams.insert(self.streams.index(after) + 1 if after else len(self.streams), stream)
        return Term(stream, stream.instructions[0])

    def floats(self, value: Value) -> Buffer:
        return self._filled(value, None, Buffer(self.channels_of(value)))

    def codes(self, value: Value, border: int = 0) -> Buffer | None:
        if buffer := levels_of(value, self.channel_axis):
            buffer.border = border
        return buffer and self._filled(value, border, buffer)

    def stored(self, value: Value) -> Buffer:
        """In the fewest bytes."""
        return self.codes(value) or self.floats(value)

    def _filled(self, value: Value, border: int | None, fresh: Buffer) -> Buffer:
        if self._buffers.setdefault((value, border), fresh) is fresh:
            for term, channels in with_channels(self.flows[value]):
                term.write(fresh, channels.start)
        return self._buffers[value, border]

    def pick(
        self,
        name: str,
        value: Value,
        channels: ArrayLike | None = None,
        margins: Sequence[int] = NO_MARGINS,
        mode: str = "constant",
        fill: float = 0,
    ) -> Term:
        """A new stream of the value. A margin is added before and after each axis, or taken off."""
        buffer = self.floats(value) if fill else self.stored(value)
        picked = np.arange(buffer.channels) if channels is None else np.asarray(channels)
        source = "pick", buffer, picked, *margins, mode, np.asarray(fill)
        unit = buffer.unit[picked] if buffer.unit.ndim else buffer.unit
        return self.begin(name, len(picked), *source).scaled(unit)

    def latest_stream(self, value: Value) -> int:
        return max(self.streams.index(term.stream) for term in self.flows[value])

    def finish(self, value: Value) -> list[Stream]:
        self.begin(value.name, self.channels_of(value), "output", self.floats(value), self.form)
        return self.streams
