"""Writes the text and the numbers of the engine's programs, which docs/formats.md defines."""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence

from mxops._core import Array
from mxops._runtime import engine

import numpy as np
from numpy.typing import ArrayLike

MAGIC = b"mxops-p2"
FLOAT_BITS = 32


def statement(*words: object) -> str:
    return " ".join(map(str, words))


def text_of(statements: Iterable[Sequence[str]]) -> str:
    """From tensors and steps, each a list of its parts."""
    return "; ".join(", ".join(parts) for parts in statements)


def as_words(content: bytes) -> list[int]:
    """For a launch's arguments, as bytes_in of cpp/engine/launches.cpp reads them."""
    return [len(content), *np.frombuffer(content + bytes(-len(content) % 8), np.int64).tolist()]


class NumberPool:
    """What is added gives the words by which a text refers to it."""

    def __init__(self, programs: int = 0) -> None:
        self._header_size = len(MAGIC) + 8 * (2 + programs)
        self.content = bytearray(self._header_size)
        self._weights: dict[bytes, int] = {}

    def _append(self, content: bytes) -> int:
        offset = len(self.content)
        self.content += content
        return offset

    def constant(self, values: ArrayLike) -> str:
        with np.errstate(over="ignore"):
            floats = np.asarray(values).astype("<f4")
        return statement(self._append(floats.tobytes()), floats.size)

    def weights(self, values: Array, bits: int, first: int, spacing: int) -> str:
        """Codes or floats. Those that a model uses twice are stored once."""
        if bits == FLOAT_BITS:
            content = values.astype("<f4").tobytes()
        else:
            planes = np.unpackbits(values.reshape(-1, 1), axis=1, count=bits, bitorder="little")
            content = np.packbits(planes, bitorder="little").tobytes()
        if content not in self._weights:
            self._weights[content] = self._append(content)
        return statement(self._weights[content], bits, first, spacing)

    def sealed(self, texts: Sequence[str]) -> Array:
        """With the header, which ties the numbers to those texts."""
        digests = [engine.digest(text.encode()) for text in texts]
        body = struct.pack(f"<{1 + len(texts)}Q", len(texts), *digests)
        body += self.content[self._header_size :]
        return np.frombuffer(MAGIC + struct.pack("<Q", engine.digest(body)) + body, np.uint8)
