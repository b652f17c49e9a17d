"""Runs an export against its original, and names the first node that differs.

In a low-bit net a value at a quantizer's threshold may take the other level, and all that follows
then differs. So the export is first cut into pieces, each of which runs on the original's values:
at every node, and then only at those whose output can jump, so that the runtime merges the others
as it will in use. Last it runs whole, and may be only as far off as the original is when nudged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping

from mxops._core import Array
from mxops._graph import CUSTOM, Graph, Value
from mxops._graph.kinds import can_jump, has_open_extent, source_of_levels
from mxops._graph.labels import LOSS_OUTPUTS, is_loss, is_supplied
from mxops._graph.running import cause_of
from mxops._graph.sizes import Shapes
from mxops._targets.result import Export
from mxops._verify.comparison import Comparison
from mxops._verify.reference import Reference
from mxops._verify.trials import TrialShapes, random_inputs
from mxops._verify.whole import check_whole, steady_values

import mxnet as mx
import numpy as np

TOLERANCE = 1e-4
"""For one node, as a share of an element's size plus that of a typical one."""
HALF_PRECISION_TOLERANCE = 1e-2
STRETCH_FACTOR = 10
"""How much more is allowed where errors add up over many nodes."""
PIXEL_SCALE = 100


def verify(model: Graph, export: Export) -> list[str]:
    """Raises ValueError, or returns lines to print: how far each output is from the original's."""
    twins = {v.origin.value: v for v in export.values() if v.origin and not v.is_variable}
    known, unsized = _computable(model), _sized_by_readers(model)
    shared = {v: twins[v] for v in known if v in twins and (v.is_output or v not in unsized)}
    for value in model.outputs:
        if value in known and value not in shared and not is_loss(value):
            raise ValueError(f"the export lacks the output {value.name!r}")
    if not shared:
        return []
    is_half = any("float16" in value.dtype for value in model.values())
    tolerance = HALF_PRECISION_TOLERANCE if is_half else TOLERANCE

    try:
        with np.errstate(all="ignore"):
            jumps = _jumps(model, shared)
            steady = steady_values(model, shared) if jumps else []
            ends = {*steady, *(value for value in model.outputs if value in shared)}
            by_node = Comparison(export, shared, shared, shared, fused=False)
            by_stretch = Comparison(export, shared, jumps | ends, jumps, fused=True)
            whole = Comparison(export, shared, ends, (), fused=True) if jumps and ends else None
            report: list[str] = []
            for reference in _references(model, known, is_half):
                by_node.check(reference, tolerance)
                found = in_pieces = by_stretch.check(reference, STRETCH_FACTOR * tolerance)
                if whole:
                    found = whole.run(reference)
                    check_whole(reference, shared, steady, found, in_pieces, tolerance)
                report = report or [
                    _describe(name, reference.arrays[value], found[value])
                    for name, value in zip(model.symbol().list_outputs(), model.outputs)
                    if value in found
                ]
    except mx.MXNetError as error:
        raise ValueError(f"MXNet cannot run the model to verify it: {cause_of(error)}") from None
    caveat = "; a value at a threshold may take the other level" if jumps else ""
    return [f"Verified node by node, and as a whole{caveat}.", *report]


def _computable(model: Graph) -> dict[Value, None]:
    """The values that nodes compute with no label, in order."""
    known: dict[Value, None] = {}
    for node in model:
        inputs = node.inputs[:1] if node.op in LOSS_OUTPUTS else node.inputs
        if all(is_supplied(model, v) if v.is_variable else v in known for v in inputs):
            known.update((v, None) for v in node.outputs if v.readers and not v.is_variable)
    return known


def _sized_by_readers(model: Graph) -> set[Value]:
    """Zeros of an open batch size, such as a recurrent net's first state, cannot run alone."""
    unsized: set[Value] = set()
    for node in model:
        has_no_data = all(value.is_variable or value in unsized for value in node.inputs)
        if has_open_extent(node) or (has_no_data and unsized.intersection(node.inputs[:1])):
            unsized.update(node.outputs)
    return unsized


def _references(model: Graph, values: Collection[Value], is_half: bool) -> Iterator[Reference]:
    def on(shapes: Shapes, signed: bool = True, scale: float = 1, seed: int = 0) -> Reference:
        return Reference(model, list(values), random_inputs(model, shapes, signed, scale, seed))

    trials = TrialShapes(model)
    start = trials.first()
    yield (first := on(start))
    # Little can be compared behind the logarithm of a negative number.
    if first.after_overflow:
        yield on(start, signed=False)
    # Or behind steps that were learned on pixels up to 255. Those could overflow float16.
    if first.has_idle_quantizer() and not is_half:
        yield on(start, signed=not first.after_overflow, scale=PIXEL_SCALE)
    for seed, shapes in enumerate(trials.enlarged(start), 1):
        # Some operators check their inputs' shapes only when they run.
        with contextlib.suppress(mx.MXNetError):
            yield on(shapes, signed=not first.after_overflow, seed=seed)
    for shapes in trials.others(start):
        with contextlib.suppress(mx.MXNetError):
            yield on(shapes, signed=not first.after_overflow)
            return


def _jumps(model: Graph, shared: Mapping[Value, Value]) -> set[Value]:
    """The values that can jump, and what comes before the jumps that we cannot judge.

    Those are a stock operator's, and those that the export has merged into another node.
    """
    hidden = {n for n in model if can_jump(n) and (n.output not in shared or n.op != CUSTOM)}
    before: set[Value] = set()
    for node in reversed(list(model)):
        if node in hidden:
            before.update(node.inputs)
            hidden.update(value.producer for value in node.inputs if value not in shared)
    return {value for value in shared if value in before or can_jump(source_of_levels(value))}


def _describe(name: str, original: Array, exported: Array) -> str:
    original, exported = original.astype(float), exported.astype(float)
    alike = (original == exported) | (np.isnan(original) & np.isnan(exported))
    difference = np.abs(original[~alike] - exported[~alike]).max(initial=0)
    return (
        f"{name}: largest difference {difference:.3g} on random input, "
        f"where the largest value is {np.abs(original).max():.3g}"
    )
