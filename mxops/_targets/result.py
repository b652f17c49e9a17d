"""What a target gives back, for the verifier to run and for the command to write."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mxops._core import Array
from mxops._graph import Graph, Value
from mxops._graph.labels import drop_labels
from mxops._graph.running import bind, evaluate, evaluate_fused
from mxops._graph.stand_ins import use_stand_ins
from mxops._passes.guard import guard_fusions
from mxops._targets.marks import marked_checkpoint, marked_symbol

Runner = Callable[[Mapping[str, Array], Mapping[Value, Array]], list[Array]]
"""From the inputs, and the arrays that stand in at the cuts, to the watched values."""


@dataclass
class Export:
    """It runs on MXNet, unless a subclass says otherwise."""

    graph: Graph
    notes: Sequence[str]
    """Lines to print."""

    def values(self) -> list[Value]:
        """Those that can be watched and cut."""
        return self.graph.values()

    def cut(self, watched: Sequence[Value], cuts: dict[Value, str]) -> Graph:
        """What gives those values, with a variable of each name in place of its cut."""
        return self.graph.copy(watched, cuts)

    def runner(self, watched: Sequence[Value], cuts: Collection[Value], fused: bool) -> Runner:
        """Whatever reads a cut gets a stand-in. `fused` lets the runtime optimise as it will."""
        names = {value: f"stand-in {place}" for place, value in enumerate(cuts)}
        part = self.cut(watched, names)
        use_stand_ins(part)

        def run(inputs: Mapping[str, Array], stand_ins: Mapping[Value, Array]) -> list[Array]:
            arrays = {**inputs, **{name: stand_ins[value] for value, name in names.items()}}
            return (evaluate_fused if fused else evaluate)(part, arrays)

        return run

    def caller(self, inputs: Mapping[str, Array]) -> Callable[[], object]:
        """One call of the whole, as users would make it, to be timed."""
        graph = self.graph.copy()
        drop_labels(graph)
        guard_fusions(graph)
        executor = bind(graph, inputs)
        return lambda: [output.wait_to_read() for output in executor.forward()]

    def breakdown(self) -> list[str]:
        """Lines on where its time goes."""
        return []

    def stored_bytes(self) -> int:
        return sum(array.nbytes for array in self.graph.parameters().values())

    def files(self, out: Path) -> dict[Path, bytes]:
        """A checkpoint of epoch 0, with `out` for its prefix."""
        return marked_checkpoint(self.graph, out)


class SymbolExport(Export):
    """One that goes with the original's parameters."""

    def files(self, out: Path) -> dict[Path, bytes]:
        return {out: marked_symbol(self.graph)}
