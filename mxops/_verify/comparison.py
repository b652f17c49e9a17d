"""Runs the pieces of an export on the original's values."""

from __future__ import annotations

from collections.abc import Collection, Container, Mapping

from mxops._core import Array
from mxops._graph import Value
from mxops._graph.kinds import is_random
from mxops._targets.result import Export
from mxops._verify.reference import Reference

import numpy as np


class Comparison:
    """`twins` has the export's value for each of the original's, by which all else is stated."""

    def __init__(
        self,
        export: Export,
        twins: Mapping[Value, Value],
        watched: Container[Value],
        cuts: Collection[Value],
        fused: bool,
    ) -> None:
        self.origins = {twin: twin.origin for twin in twins.values() if twin.origin}
        self.cuts, self.fused = cuts, fused
        self._watched = [twin for value, twin in twins.items() if value in watched]
        self._cuts = [twin for value, twin in twins.items() if value in cuts]
        self._run = export.runner(self._watched, self._cuts, fused) if self._watched else None

    def run(self, reference: Reference) -> dict[Value, Array]:
        cut = ((twin, self.origins[twin]) for twin in self._cuts)
        stand_ins = {twin: origin.encode(reference.arrays[origin.value]) for twin, origin in cut}
        found, arrays = {}, self._run(reference.inputs, stand_ins) if self._run else []
        for origin, array in zip((self.origins[twin] for twin in self._watched), arrays):
            found[origin.value] = array = origin.decode(array)
            if array.shape != (wanted := reference.arrays[origin.value].shape):
                fault = f"its shape is {array.shape}, not {wanted}"
                raise self._refusal(reference, origin.value, fault)
        return found

    def check(self, reference: Reference, tolerance: float) -> dict[Value, Array]:
        found = self.run(reference)
        for twin, (value, array) in zip(self._watched, found.items()):
            wanted, slack = reference.arrays[value], self.origins[twin].slack
            if is_random(value.producer) or np.array_equal(array, wanted):
                continue
            wrong = reference.mismatches(value, array, self.cuts, tolerance, slack)
            if wrong.any():
                reference.blame_mxnet(value, self.cuts, tolerance)
                worst = np.argmax(np.abs(array[wrong].astype(float) - wanted[wrong]))
                raise self._refusal(
                    reference,
                    value,
                    f"{wrong.sum()} of {wrong.size} values are off, such as "
                    f"{array[wrong][worst]:.6g} for {wanted[wrong][worst]:.6g}",
                )
        return found

    def _refusal(self, reference: Reference, value: Value, fault: str) -> ValueError:
        merged = " once the runtime merges it with the nodes before it" if self.fused else ""
        return ValueError(
            f"node {value.name!r} ({value.producer.label}) differs from the original{merged}: "
            f"{fault}, on {reference}"
        )
