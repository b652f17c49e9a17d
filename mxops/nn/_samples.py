"""Keeps a bounded, random part of the data, in batches that the net can run."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._calibration.closeness import are_alike
from mxops._graph.running import cause_of
from mxops.nn._batches import batches_of, is_whole
from mxops.nn._trees import arrays_in, map_arrays, predict

import mxnet as mx
import numpy as np
from mxnet import gluon
from tqdm import tqdm

MOST_SAMPLES, ENOUGH_SAMPLES = 4096, 64
MOST_VALUES, ENOUGH_VALUES = 2**26, 2**23
"""In the largest input of a layer, over all samples. Data is enough if it is by both."""
MOST_BATCHES = 128
VALUES_PER_BATCH = 2**21
SAMPLES_PER_CUT = 32
KEPT_INTEGERS = (("int32", "int64"), (), ("bool", "uint8", "int8", "int32", "int64"))
"""Tried in turn, with other integers as floats. Lengths must stay integers, and pixels can't."""


@dataclass(frozen=True, eq=False)
class Piece:
    """A sample, or a whole batch if the net can't take its samples apart."""

    inputs: list[Any]
    origin: str

    @property
    def shapes(self) -> tuple[Any, ...]:
        return tuple((each.shape, each.dtype) for each in arrays_in(self.inputs))


@dataclass(frozen=True, eq=False)
class Batch:
    inputs: list[Any]
    pieces: Sequence[Piece]


class Samples:
    """Finds out by trial how the net takes the data. Then `keep` reads it, once."""

    def __init__(self, net: gluon.Block, data: Any) -> None:
        self._net, self._is_whole = net, is_whole(data, net)
        weights = (p for p in net.collect_params().values() if p._data and len(p.shape) > 1)
        like = next((each.list_data()[0] for each in weights), mx.nd.zeros(1))
        self._device, self._float = like.context, like.dtype
        batches = (each for each in batches_of(data, net) if _count(each[0]) > each[1])
        if (first := next(batches, None)) is None:
            raise ValueError("data is empty; quantize needs some typical inputs")
        self._batches = itertools.chain([first], batches)
        self._failure: Exception | None = None
        for self._integers in KEPT_INTEGERS:
            self._are_apart = self._takes_samples_apart(first[0])
            self._cut = 1 if self._are_apart else self._working_cut(first[0], data)
            if self._cut:
                break
        else:
            assert self._failure is not None
            shapes = ", ".join(str(each.shape) for each in arrays_in(first[0]))
            cause = cause_of(self._failure)
            raise ValueError(
                f"the net does not run on data of {shapes}: {cause}"
            ) from self._failure
        self._example = _rows(first[0], slice(self._cut))
        self.example = self._for_the_net(self._example)
        self._growth = 1.0

    def keep(self, largest_input: int, verbose: bool) -> list[Piece]:
        """In random order. `largest_input` is that of any layer, for the example."""
        self._growth = largest_input / _size(self._example)
        random, used = np.random.default_rng(0), 0.0
        kept: list[tuple[float, Piece]] = []
        least = 0.0
        batches = tqdm(self._batches, "Reading", unit="batch", leave=False, disable=not verbose)
        for number, (inputs, padding) in enumerate(batches, 1):
            count = _count(inputs) - padding
            ranks = random.random(count // self._cut if self._are_apart or self._is_whole else 1)
            for index in ranks.argsort()[::-1]:
                if ranks[index] <= least:
                    break
                origin = f"sample {index * self._cut}" if self._is_whole else f"batch {number}"
                piece = Piece(_rows(inputs, self._rows_of(index, count, _count(inputs))), origin)
                heapq.heappush(kept, (ranks[index], piece))
                used += self._share(piece)
                while used > 1 + 1e-9 and len(kept) > 2:
                    least, dropped = heapq.heappop(kept)
                    used -= self._share(dropped)
        return [piece for _, piece in sorted(kept, reverse=True)]

    def batched(self, pieces: Iterable[Piece]) -> list[Batch]:
        alike: dict[Any, list[Piece]] = {}
        for piece in pieces:
            alike.setdefault(piece.shapes, []).append(piece)
        batches = []
        for group in alike.values():
            size = max(1, int(VALUES_PER_BATCH / self._values(group[0]))) if self._are_apart else 1
            batches += [group[start : start + size] for start in range(0, len(group), size)]
        return [
            Batch(self._for_the_net(_joined([piece.inputs for piece in batch])), batch)
            for batch in batches[:MOST_BATCHES]
        ]

    def _values(self, piece: Piece) -> float:
        return _size(piece.inputs) * max(1, self._growth)

    def _share(self, piece: Piece) -> float:
        """Of all that is kept."""
        count, values = _count(piece.inputs), self._values(piece)
        enough = min(count / ENOUGH_SAMPLES, values / ENOUGH_VALUES)
        as_batch = 0 if self._are_apart else 1 / MOST_BATCHES
        return max(enough, count / MOST_SAMPLES, values / MOST_VALUES, as_batch)

    def _rows_of(self, piece: int, real: int, count: int) -> Any:
        if self._are_apart or self._is_whole:
            return slice(piece * self._cut, (piece + 1) * self._cut)
        # The net may need the full batch, so real samples take the place of padding.
        return slice(None) if real == count else np.arange(count) % real

    def _takes_samples_apart(self, inputs: list[Any]) -> bool:
        """Whether two samples give together what they give alone."""
        arrays = arrays_in(inputs)
        if not all(isinstance(x, np.ndarray) and x.shape[:1] == (_count(inputs),) for x in arrays):
            return False
        one = _rows(inputs, slice(1))
        other = _rows(inputs, slice(1, 2))
        other = other if _count(other) else map_arrays(lambda x: np.roll(x, 1), one)
        results = [self._try(each) for each in (one, other, _joined([one, other]))]
        if not all(results) or not all(y.ndim for y in results[0]):
            return False
        return are_alike([np.concatenate(pair) for pair in zip(*results[:2])], results[2])

    def _working_cut(self, inputs: list[Any], data: Any) -> int:
        """How many samples the net takes at once, or 0. A graph may have a fixed batch size."""
        count = _count(inputs)
        sizes = [count] if not self._is_whole or isinstance(data, tuple) else []
        if self._is_whole:
            sizes += [min(count, SAMPLES_PER_CUT), *range(1, min(count, SAMPLES_PER_CUT)), count]
        return next((size for size in sizes if self._try(_rows(inputs, slice(size)))), 0)

    def _try(self, inputs: list[Any]) -> list[Any]:
        try:
            return predict(self._net, self._for_the_net(inputs))
        except Exception as error:  # A user's block can refuse an input in any way.
            self._failure = self._failure or error
            return []

    def _for_the_net(self, inputs: list[Any]) -> list[Any]:
        def converted(x: Any) -> Any:
            if not isinstance(x, np.ndarray):
                return x.as_in_context(self._device)
            dtype = x.dtype if x.dtype.name in self._integers else self._float
            return (mx.np.array if mx.is_np_array() else mx.nd.array)(
                x, ctx=self._device, dtype=dtype
            )

        return list(map_arrays(converted, inputs))


def _count(inputs: list[Any]) -> int:
    return int(next((each.shape[0] for each in arrays_in(inputs) if each.ndim), 0))


def _size(inputs: list[Any]) -> int:
    return int(sum(math.prod(each.shape) for each in arrays_in(inputs)))


def _rows(inputs: list[Any], rows: Any) -> list[Any]:
    """Copies, as the source may reuse its arrays. One of another length belongs to all rows."""
    count = _count(inputs)
    return list(map_arrays(lambda x: (x[rows] if x.shape[:1] == (count,) else x).copy(), inputs))


def _joined(parts: Sequence[list[Any]]) -> list[Any]:
    if len(parts) == 1:
        return parts[0]
    columns = zip(*map(arrays_in, parts))
    return list(map_arrays(lambda _: np.concatenate(next(columns)), parts[0]))
