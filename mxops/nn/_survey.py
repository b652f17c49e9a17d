"""A pass of the float net over the data: which layers run, and which samples to distrust."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mxops._calibration.outliers import outlying_samples
from mxops._core import Array, Shape
from mxops.nn._samples import Batch, Piece
from mxops.nn._sites import EMBEDDING, Arrival, Call, Runner, complete

import numpy as np


@dataclass
class Survey:
    shapes: dict[Call, Shape] = field(default_factory=dict)
    """Of the input of each call, in the order in which they ran."""
    repeated: set[Call] = field(default_factory=set)
    """Nodes of a `SymbolBlock` that the net calls several times."""
    peaks: dict[Call, dict[Piece, float]] = field(default_factory=dict)

    def outliers(self, pieces: Sequence[Piece]) -> list[Piece]:
        rows = [[seen.get(piece, 0.0) for piece in pieces] for seen in self.peaks.values()]
        return [
            pieces[int(i)] for i in outlying_samples(np.reshape(rows, (len(rows), len(pieces))))
        ]


def survey(runner: Runner, batches: Sequence[Batch]) -> Survey:
    found = Survey()

    def see(batch: Batch, visits: Counter[Call], arrival: Arrival) -> Any:
        call, x = arrival.call, arrival.x
        visits[call] += 1
        found.shapes.setdefault(call, x.shape)
        if x.stype != "default":
            call.site.obstacle = "its input is sparse"
        elif call.site.op != EMBEDDING and x.size:
            is_by_piece = len(x) == len(batch.pieces)
            peaks = _peaks(x.asnumpy().reshape(len(x) if is_by_piece else 1, -1))
            if not np.isfinite(peaks).all():
                piece = batch.pieces[int(np.isfinite(peaks).argmin())]
                raise ValueError(
                    f"NaN or infinity reached {call.site.name} in {piece.origin} of the data; "
                    "it is in the data, or comes from a layer before"
                )
            if len(peaks) == len(batch.pieces):
                found.peaks.setdefault(call, {}).update(zip(batch.pieces, peaks))
        return arrival.in_float()

    for batch in batches:
        visits: Counter[Call] = Counter()
        complete(runner.start(batch.inputs), partial(see, batch, visits))
        found.repeated.update(call for call, count in visits.items() if count > 1)
    return found


def largest_input(runner: Runner, inputs: list[Any]) -> int:
    sizes = [0]

    def see(arrival: Arrival) -> Any:
        sizes.append(math.prod(arrival.x.shape))
        return arrival.in_float()

    complete(runner.start(inputs), see)
    return max(sizes)


def _peaks(rows: Array) -> Array:
    return np.asarray(np.maximum(rows.max(axis=1), -rows.min(axis=1)), np.float64)
