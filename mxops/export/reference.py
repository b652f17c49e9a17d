"""The original's values on one input, and how far rounding alone could move them."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from mxops._core import Array, Rearrangement, Reduction, registry
from mxops.export.folding import is_random
from mxops.export.graph import CUSTOM, VARIABLE, Node, operator_of
from mxops.export.low_bit import FAKE_QUANTIZE, is_identity, origin_of_levels
from mxops.export.mxnet_export import MXNetExport
from mxops.export.naming import Point
from mxops.ops.clip import ClipProp
from mxops.ops.tanh import TanhProp

import numpy as np

STOCK_JUMPS = {
    *("ceil", "fix", "floor", "rint", "round", "sign", "trunc", "one_hot"),
    *("argmax", "argmin", "argsort", "topk", "ROIPooling", "take", "Embedding"),
    *("_contrib_box_nms", "_contrib_MultiBoxDetection", "_contrib_round_ste", "_contrib_sign_ste"),
}
WORDS_OF_JUMPS = {"equal", "greater", "lesser", "logical", "mod", "rmod"}
SMOOTH = (Rearrangement, Reduction, ClipProp, TanhProp)
NUDGE = 0.05
"""The share of the tolerance by which inputs are moved, to see what rounding could do."""
IDLE_SHARE = 0.9


def can_jump(node: Node) -> bool:
    """Whether the least change of an input may change the output by much."""
    if node["op"] == CUSTOM:
        return not isinstance(operator_of(node), SMOOTH) and not is_identity(node)
    if node["op"] == "Cast":
        return "float" not in node["attrs"]["dtype"]
    words = node["op"].split("_")
    return node["op"] in STOCK_JUMPS or is_random(node) or not WORDS_OF_JUMPS.isdisjoint(words)


class Reference:
    def __init__(
        self, original: MXNetExport, points: Collection[Point], inputs: Mapping[str, Array]
    ) -> None:
        self.original, self.inputs = original, inputs
        self.graph, self.entries = original.runnable, original.points()
        needed = self.graph.needed_for(self.entries[point] for point in points)
        watched = [
            point
            for point, (index, _) in self.entries.items()
            if index in needed and self.graph.nodes[index]["op"] != VARIABLE
        ]
        values = original.runner(watched, (), fused=False)(inputs, {}) if watched else []
        self.values = {(name, 0): array for name, array in inputs.items()}
        self.values.update(zip(watched, values))
        self.after_overflow = self._after_overflow()

    def _after_overflow(self) -> set[int]:
        """The nodes that come after a NaN or an infinity, which runtimes treat as they like."""
        sources = {
            self.entries[point][0]
            for point, array in self.values.items()
            if array.dtype.kind == "f" and point in self.entries and not np.isfinite(array).all()
        }
        after: set[int] = set()
        for index, node in enumerate(self.graph.nodes):
            if any(source in sources or source in after for source, _ in node["inputs"]):
                after.add(index)
        return after

    def has_idle_quantizer(self) -> bool:
        """Whether a learned step is so coarse here that nearly all neighbours share a level."""
        return any(
            np.count_nonzero(np.diff(array.ravel()) == 0) > IDLE_SHARE * (array.size - 1)
            for point, array in self.values.items()
            if point in self.entries and self.node(point)["attrs"].get("op_type") == FAKE_QUANTIZE
        )

    def node(self, point: Point) -> Node:
        return self.graph.nodes[self.entries[point][0]]

    def inputs_of(self, node: Node) -> list[Point]:
        return [(self.graph.nodes[index]["name"], output) for index, output in node["inputs"]]

    def mismatches(
        self, point: Point, found: Array, cuts: Collection[Point], tolerance: float, slack: float
    ) -> Array:
        """Where `found`, computed from our values at the cuts, is off by more than rounding."""
        wanted, found = self.values[point].astype(float), found.astype(float)
        allowed = tolerance * (np.abs(wanted) + _typical(wanted) + self._floor(point))
        wrong = ~((np.abs(found - wanted) <= allowed) | (found == wanted))
        wrong &= ~(np.isnan(found) & np.isnan(wanted))
        if self.entries[point][0] in self.after_overflow:
            wrong &= np.isfinite(found) & np.isfinite(wanted)
        if wrong.any():
            low, high = self._reach(point, cuts, tolerance, slack)
            wrong &= ~((low - allowed <= found) & (found <= high + allowed))
        return np.asarray(wrong)

    def _floor(self, point: Point) -> float:
        """A sigmoid that is far out in its tail is only right to a part of 1."""
        sources = [p for p in self.inputs_of(self.node(point))[:1] if p in self.values]
        return sum(min(1, _typical(self.values[source].astype(float))) for source in sources) / 100

    def _reach(
        self, point: Point, cuts: Collection[Point], tolerance: float, slack: float
    ) -> tuple[Array, Array]:
        """The least and the greatest values that the original gives for nearly its inputs."""
        origin = self.graph.nodes[origin_of_levels(self.graph, self.entries[point])[0]]
        if can_jump(origin) and origin["inputs"]:
            return self._across_thresholds(point, self._thresholded(origin), tolerance, slack)
        wanted = self.values[point].astype(float)
        starts, inside = self._stretch(point, cuts)
        random = np.random.default_rng(0)
        signs = {start: random.choice((-1, 1), self.values[start].shape) for start in starts}
        spread = np.zeros(wanted.shape)
        for nudge in (NUDGE * tolerance, -NUDGE * tolerance):
            for pattern in (dict.fromkeys(starts, 1), signs):
                moved = {p: self.values[p] * (1 + nudge * pattern[p]) for p in starts}
                spread += np.nan_to_num(np.abs(self._with(point, moved) - wanted), posinf=0)
        # A flip inside the stretch excuses only the elements that it reaches.
        margin = slack + (spread if any(map(can_jump, inside)) else spread.max())
        return wanted - margin, wanted + margin

    def _thresholded(self, node: Node) -> list[Point]:
        """The inputs that may lie at a threshold: the first or, in a user's formula, any."""
        first, *others = self.inputs_of(node)
        if node["op"] != CUSTOM or node["attrs"]["op_type"].startswith(registry.OUR_PREFIX):
            return [first]
        return [first, *(other for other in others if other[0] not in self.original.params)]

    def _across_thresholds(
        self, point: Point, sources: list[Point], tolerance: float, slack: float
    ) -> tuple[Array, Array]:
        sides = [self.values[point].astype(float)]
        for source in sources:
            x = self.values.get(source)
            if x is None:
                x = self.values[source] = self.original.params[source[0]].asnumpy()
            shift = tolerance * (np.abs(x) + _typical(x.astype(float))) + slack
            sides += [self._with(point, {source: x + side * shift}) for side in (-1, 1)]
        return np.fmin.reduce(sides), np.fmax.reduce(sides)

    def _stretch(self, point: Point, cuts: Collection[Point]) -> tuple[list[Point], list[Node]]:
        """The cuts and inputs that a value is computed from, and the nodes after them."""
        starts: list[Point] = []
        inside, seen, waiting = [], {point}, [point]
        while waiting:
            inside.append(self.node(waiting.pop()))
            for source in self.inputs_of(inside[-1]):
                if source not in seen:
                    seen.add(source)
                    is_start = source in cuts or source[0] in self.inputs
                    (starts if is_start else waiting).append(source)
        return starts, inside

    def _with(self, point: Point, moved: Mapping[Point, Array]) -> Array:
        """The original's value, had those been others. Whole numbers stay as they are."""
        stand_ins = {
            p: array.astype(old.dtype) if (old := self.values[p]).dtype.kind == "f" else old
            for p, array in moved.items()
        }
        run = self.original.runner([point], stand_ins, fused=False)
        return run(self.inputs, stand_ins)[0].astype(float)


def _typical(values: Array) -> float:
    """The root mean square of those that are finite and not zero."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    largest = sizes.max(initial=0)
    return float(largest and largest * np.sqrt(np.mean(np.square(sizes / largest))))
