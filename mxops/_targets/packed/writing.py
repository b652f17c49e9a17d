"""Turns streams into a program's text, and leaves out what its output does not need."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mxops._core import Array
from mxops._runtime.assembly import NumberPool, statement, text_of
from mxops._targets.packed.streams import Buffer, Instruction, StoredWeights, Stream

import numpy as np


def write_program(streams: Sequence[Stream], numbers: NumberPool) -> tuple[str, list[str]]:
    """The text, and the name of each step."""
    needed = _needed(streams)
    buffers = list(dict.fromkeys(sink.buffer for stream in needed for sink in stream.sinks))
    writer = _Writer(numbers, {buffer: place for place, buffer in enumerate(buffers)})
    tensors = [[writer.tensor(buffer)] for buffer in buffers]
    steps = [list(writer.step(stream)) for stream in needed]
    return text_of([*tensors, *steps]), [stream.name for stream in needed]


def _needed(streams: Sequence[Stream]) -> list[Stream]:
    read: set[object] = set()
    kept = []
    for stream in reversed(streams):
        sinks = [sink for sink in stream.sinks if sink.buffer in read]
        if not sinks and stream is not streams[-1]:
            continue
        used: set[object] = {stream.instructions[0], *(sink.result for sink in sinks)}
        for instruction in reversed(stream.instructions):
            if instruction in used:
                used.update((instruction.main, instruction.other))
        read.update(used, (word for word in stream.source if isinstance(word, Buffer)))
        instructions = [each for each in stream.instructions if each in used]
        kept.append(replace(stream, instructions=instructions, sinks=sinks))
    return kept[::-1]


class _Writer:
    def __init__(self, numbers: NumberPool, tensors: dict[Buffer, int]) -> None:
        self.numbers, self.tensors = numbers, tensors

    def tensor(self, buffer: Buffer) -> str:
        if buffer.zero is not None:
            zero = self.numbers.constant(buffer.zero)
            return statement("codes", buffer.channels, buffer.top, zero, buffer.border)
        if buffer.are_signs:
            return statement("signs", buffer.channels, buffer.border)
        return statement("floats", buffer.channels)

    def step(self, stream: Stream) -> Iterator[str]:
        """The engine holds one result at a time. Those that are needed later wait in slots."""
        yield statement(*(self._word(word, stream) for word in stream.source))
        if stream.spread:
            yield statement("spread", *stream.spread)
        pairs = list(zip(stream.instructions, stream.instructions[1:]))
        waiting = [each.other for _, each in pairs if isinstance(each.other, Instruction)]
        waiting += (each.main for before, each in pairs if each.main and each.main is not before)
        slots = {result: slot for slot, result in enumerate(dict.fromkeys(waiting))}
        current = None
        for each in stream.instructions:
            if each.main:
                if each.main is not current:
                    yield statement("recall", slots[each.main])
                yield self._instruction(each, slots, stream)
            if (current := each) in slots:
                yield statement("keep", slots[each])
            for sink in stream.sinks:
                if sink.result is each:
                    name = "encode" if sink.buffer.has_levels else "store"
                    constants = (self._constant(array, stream) for array in sink.constants)
                    yield statement(name, self.tensors[sink.buffer], sink.channel, *constants)

    def _instruction(self, each: Instruction, slots: dict[Instruction, int], stream: Stream) -> str:
        if each.name == "look_up":
            return statement(each.name, self.numbers.constant(each.constants[0]))
        constants = (self._constant(array, stream) for array in each.constants)
        if isinstance(each.other, Instruction):
            return statement(f"{each.name}_kept", slots[each.other], *constants)
        return statement(each.name, *([self.tensors[each.other]] if each.other else []), *constants)

    def _constant(self, array: Array, stream: Stream) -> str:
        is_ordered = stream.order is None or not array.ndim
        return self.numbers.constant(array if is_ordered else array[stream.order])

    def _word(self, word: object, stream: Stream) -> object:
        if isinstance(word, StoredWeights):
            values = word.values if stream.order is None else word.values[stream.order]
            return self.numbers.weights(values, word.bits, word.first, word.spacing)
        if isinstance(word, (np.ndarray, np.floating)):
            return self._constant(np.asarray(word), stream)
        return self.tensors[word] if isinstance(word, Buffer) else word
