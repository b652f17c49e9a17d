"""Runs an export against its original, and names the first node that differs.

Comparing outputs would not do. In a low-bit net a value at a quantizer's threshold may take the
other level, and all that follows then differs. So the export is cut into pieces, each of which
runs on the original's values: first at every node, and then only at the nodes whose output can
jump, so that the runtime merges the others as it will in use.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from mxops._core import Array
from mxops.export.folding import has_open_extent, is_random
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, cause_of
from mxops.export.labels import LOSSES
from mxops.export.low_bit import origin_of_levels
from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.naming import Point
from mxops.export.reference import Reference, can_jump
from mxops.export.result import UNCHANGED, Codec, Export
from mxops.export.sizes import Shapes
from mxops.export.trials import TrialShapes, random_inputs

import mxnet as mx
import numpy as np

TOLERANCE = 1e-4
"""For one node, as a share of an element's size plus that of a typical one."""
HALF_PRECISION_TOLERANCE = 1e-2
STRETCH_FACTOR = 10
"""How much more is allowed where errors add up over many nodes."""
PIXEL_SCALE = 100


def verify(model: Model, export: Export) -> list[str]:
    """Raises ValueError, or returns lines to print: how far each output is from the original's."""
    original = MXNetExport(model.graph, model.params)
    graph, entries, available = original.runnable, original.points(), export.points()
    by_entry = {entry: point for point, entry in entries.items()}
    heads = {
        name: by_entry[head]
        for name, head in zip(graph.symbol().list_outputs(), graph.heads)
        if by_entry[head] in available or graph.nodes[head[0]]["op"] not in LOSSES
    }
    for name, point in heads.items():
        if point not in available:
            raise ValueError(f"the export lacks the output {name!r}")
    unsized = _sized_by_readers(graph) - {index for index, _ in graph.heads}
    shared = [
        point
        for point, (index, _) in entries.items()
        if point in available and graph.nodes[index]["op"] != VARIABLE and index not in unsized
    ]
    outputs = [point for point in heads.values() if point in shared]
    if not outputs:
        return []
    is_half = any("float16" in value.dtype for value in model.values.values())
    tolerance = HALF_PRECISION_TOLERANCE if is_half else TOLERANCE

    try:
        with np.errstate(all="ignore"):
            jumps = _jumps(original, shared)
            by_node = _Comparison(export, shared, shared, fused=False)
            watched = [point for point in shared if point in jumps or point in outputs]
            by_stretch = _Comparison(export, watched, jumps, fused=True)
            whole = _Comparison(export, outputs, (), fused=True) if jumps else by_stretch
            report: list[str] = []
            for reference in _references(model, original, shared, is_half):
                by_node.check(reference, tolerance)
                found = by_stretch.check(reference, STRETCH_FACTOR * tolerance)
                found = whole.run(reference) if jumps else found
                report = report or [
                    _describe(name, reference.values[point], found[point])
                    for name, point in heads.items()
                    if point in found
                ]
    except mx.MXNetError as error:
        raise ValueError(f"MXNet cannot run the model to verify it: {cause_of(error)}") from None
    caveat = "; a value at a threshold may take the other level, and move the outputs"
    return [f"Verified node by node{caveat if jumps else ''}.", *report]


def _sized_by_readers(graph: Graph) -> set[int]:
    """Zeros of an open batch size, such as a recurrent net's first state, cannot run alone."""
    sources = {i for i, node in enumerate(graph.nodes) if has_open_extent(node)}
    for index, node in enumerate(graph.nodes):
        if node["inputs"] and node["inputs"][0][0] in sources:
            others = (graph.nodes[i]["op"] == VARIABLE or i in sources for i, _ in node["inputs"])
            if all(others):
                sources.add(index)
    return sources


def _references(
    model: Model, original: MXNetExport, points: list[Point], is_half: bool
) -> Iterator[Reference]:
    def on(shapes: Shapes, signed: bool = True, scale: float = 1) -> Reference:
        return Reference(original, points, random_inputs(model, shapes, signed, scale))

    trials = TrialShapes(model)
    start = trials.first()
    yield (first := on(start))
    # Little can be compared behind the logarithm of a negative number.
    if first.after_overflow:
        yield on(start, signed=False)
    # Or behind steps that were learned on pixels up to 255. Those could overflow float16.
    if first.has_idle_quantizer() and not is_half:
        yield on(start, signed=not first.after_overflow, scale=PIXEL_SCALE)
    for shapes in trials.others(start):
        try:
            other = on(shapes, signed=not first.after_overflow)
        except mx.MXNetError:
            continue  # Some operators check their inputs' shapes only when they run.
        yield other
        return


def _jumps(original: MXNetExport, shared: Sequence[Point]) -> set[Point]:
    """The values that can jump, and what comes before the jumps that we cannot judge.

    Those are a stock operator's, and those that the export has merged into another node.
    """
    graph, entries = original.runnable, original.points()
    kept = {entries[point][0] for point in shared}
    jumping = {index for index, node in enumerate(graph.nodes) if can_jump(node)}
    hidden = {i for i in jumping if i not in kept or graph.nodes[i]["op"] != CUSTOM}
    before: set[Entry] = set()
    for index in reversed(range(len(graph.nodes))):
        if index in hidden:
            before.update(graph.nodes[index]["inputs"])
            hidden.update(
                source for source, _ in graph.nodes[index]["inputs"] if source not in kept
            )
    return {
        point
        for point in shared
        if entries[point] in before or origin_of_levels(graph, entries[point])[0] in jumping
    }


class _Comparison:
    def __init__(
        self, export: Export, watched: Sequence[Point], cuts: Collection[Point], fused: bool
    ) -> None:
        self.export, self.watched, self.cuts, self.fused = export, watched, set(cuts), fused
        self._run = export.runner(watched, self.cuts, fused)

    def _codec(self, point: Point) -> Codec:
        return self.export.codecs.get(point[0], UNCHANGED)

    def run(self, reference: Reference) -> dict[Point, Array]:
        stand_ins = {p: self._codec(p).encode(reference.values[p]) for p in self.cuts}
        arrays = self._run(reference.inputs, stand_ins)
        found = {p: self._codec(p).decode(array) for p, array in zip(self.watched, arrays)}
        for point, array in found.items():
            if array.shape != (wanted := reference.values[point].shape):
                raise self._refusal(reference, point, f"its shape is {array.shape}, not {wanted}")
        return found

    def check(self, reference: Reference, tolerance: float) -> dict[Point, Array]:
        found = self.run(reference)
        for point, array in found.items():
            wanted = reference.values[point]
            if is_random(reference.node(point)) or np.array_equal(array, wanted):
                continue
            slack = self._codec(point).slack
            wrong = reference.mismatches(point, array, self.cuts, tolerance, slack)
            if wrong.any():
                worst = np.argmax(np.abs(array[wrong].astype(float) - wanted[wrong]))
                raise self._refusal(
                    reference,
                    point,
                    f"{wrong.sum()} of {wrong.size} values are off, such as "
                    f"{array[wrong][worst]:.6g} for {wanted[wrong][worst]:.6g}",
                )
        return found

    def _refusal(self, reference: Reference, point: Point, fault: str) -> ValueError:
        node = reference.node(point)
        kind = node["attrs"]["op_type"] if node["op"] == CUSTOM else node["op"]
        merged = " once the runtime merges it with the nodes before it" if self.fused else ""
        shapes = {name: array.shape for name, array in reference.inputs.items()}
        return ValueError(
            f"node {point[0]!r} ({kind}) differs from the original{merged}: {fault}, "
            f"on random inputs {shapes}"
        )


def _describe(name: str, original: Array, exported: Array) -> str:
    original, exported = original.astype(float), exported.astype(float)
    alike = (original == exported) | (np.isnan(original) & np.isnan(exported))
    difference = np.abs(original[~alike] - exported[~alike]).max(initial=0)
    return (
        f"{name}: largest difference {difference:.3g} on random input, "
        f"where the largest value is {np.abs(original).max():.3g}"
    )
