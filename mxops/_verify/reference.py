"""The original's values on one input, and how far rounding alone could move them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from mxops._core import Array, registry
from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.graph import upstream
from mxops._graph.kinds import can_jump, source_of_levels
from mxops._graph.stand_ins import compute_in
from mxops._targets.result import Export
from mxops.ops.fake_quantize import StepQuantizer

import numpy as np

NUDGE = 0.05
"""The share of the tolerance by which inputs are moved, to see what rounding could do."""
IDLE_SHARE = 0.9


class Reference:
    def __init__(self, model: Graph, values: Sequence[Value], inputs: Mapping[str, Array]) -> None:
        self.model, self.inputs = model, inputs
        supplied = {**model.parameters(), **inputs}
        self.arrays = {
            v: supplied[name] for name, v in model.variables().items() if name in supplied
        }
        self.arrays.update(zip(values, self.run(model, values)))
        self.after_overflow = self._after_overflow()

    def __str__(self) -> str:
        return f"random inputs { {name: array.shape for name, array in self.inputs.items()} }"

    def run(self, graph: Graph, watched: Sequence[Value]) -> list[Array]:
        return Export(graph, []).runner(watched, (), fused=False)(self.inputs, {})

    def _after_overflow(self) -> set[Node]:
        """The nodes that come after a NaN or an infinity, which runtimes treat as they like."""
        sources = {
            value
            for value, array in self.arrays.items()
            if array.dtype.kind == "f" and not value.is_variable and not np.isfinite(array).all()
        }
        after: set[Node] = set()
        for node in self.model:
            if any(value in sources or value.producer in after for value in node.inputs):
                after.add(node)
        return after

    def has_idle_quantizer(self) -> bool:
        """Whether a learned step is so coarse here that nearly all neighbours share a level."""
        return any(
            np.count_nonzero(np.diff(array.ravel()) == 0) > IDLE_SHARE * (array.size - 1)
            for value, array in self.arrays.items()
            if isinstance(value.producer.operator, StepQuantizer)
        )

    def mismatches(
        self, value: Value, found: Array, cuts: Collection[Value], tolerance: float, slack: float
    ) -> Array:
        """Where `found`, computed from our values at the cuts, is off by more than rounding."""
        wanted, found = self.arrays[value].astype(float), found.astype(float)
        allowed = tolerance * (size_of(wanted) + self._floor(value))
        wrong = ~((np.abs(found - wanted) <= allowed) | (found == wanted))
        wrong &= ~(np.isnan(found) & np.isnan(wanted))
        if value.producer in self.after_overflow:
            wrong &= np.isfinite(found) & np.isfinite(wanted)
        if wrong.any():
            low, high = self._reach(value, cuts, tolerance, slack)
            wrong &= ~((low - allowed <= found) & (found <= high + allowed))
        return np.asarray(wrong)

    def blame_mxnet(self, value: Value, cuts: Collection[Value], tolerance: float) -> None:
        """Raises ValueError if a layer before the value is wrong in the original itself."""
        for node in upstream([value], cuts):
            if node.op == "Convolution" and node.output.dtype == "float32":
                exact = self.model.copy([node.output])
                compute_in("float64", exact, exact.outputs[0].producer)
                (wanted,), found = self.run(exact, exact.outputs), self.arrays[node.output]
                if (np.abs(found - wanted) > tolerance * size_of(wanted)).any():
                    raise ValueError(
                        f"MXNet itself computes node {node.name!r} ({node.op}) wrongly in float32: "
                        f"it is off from float64 by up to {np.abs(found - wanted).max():.3g} on "
                        f"{self}. So no export can be verified against it; set "
                        "MXNET_MKLDNN_ENABLED=0, or change that layer's stride or dilation"
                    )

    def _floor(self, value: Value) -> float:
        """A sigmoid that is far out in its tail is only right to a part of 1."""
        sources = (self.arrays[each] for each in value.producer.inputs[:1])
        return sum(min(1, typical(source)) for source in sources) / 100

    def _reach(
        self, value: Value, cuts: Collection[Value], tolerance: float, slack: float
    ) -> tuple[Array, Array]:
        """The least and the greatest values that the original gives for nearly its inputs."""
        wanted, source = self.arrays[value].astype(float), source_of_levels(value)
        if can_jump(source) and source.inputs:
            sides = [wanted]
            for x in thresholded(source):
                sides += self.around(value, x, tolerance * size_of(self.arrays[x]) + slack)
            return np.fmin.reduce(sides), np.fmax.reduce(sides)
        inside = upstream([value], cuts)
        read = dict.fromkeys(each for node in inside for each in node.inputs)
        starts = [v for v in read if v in cuts or (v.is_variable and v.name in self.inputs)]
        random = np.random.default_rng(0)
        signs = {start: random.choice((-1, 1), self.arrays[start].shape) for start in starts}
        spread = np.zeros(wanted.shape)
        for nudge in (NUDGE * tolerance, -NUDGE * tolerance):
            for pattern in (dict.fromkeys(starts, 1), signs):
                moved = {v: self.arrays[v] * (1 + nudge * pattern[v]) for v in starts}
                spread += np.nan_to_num(np.abs(self._with(value, moved) - wanted), posinf=0)
        # A flip inside the stretch excuses only the elements that it reaches.
        margin = slack + (spread if any(map(can_jump, inside)) else spread.max())
        return wanted - margin, wanted + margin

    def around(self, value: Value, source: Value, shift: Array) -> list[Array]:
        """The original's value, had the source been so much lower, and so much higher."""
        return [self._with(value, {source: self.arrays[source] + side * shift}) for side in (-1, 1)]

    def _with(self, value: Value, moved: Mapping[Value, Array]) -> Array:
        """Whole numbers stay as they are."""
        stand_ins = {
            each: array.astype(old.dtype) if (old := self.arrays[each]).dtype.kind == "f" else old
            for each, array in moved.items()
        }
        run = Export(self.model, []).runner([value], stand_ins, fused=False)
        return run(self.inputs, stand_ins)[0].astype(float)


def thresholded(node: Node) -> list[Value]:
    """The inputs that may lie at a threshold: the first or, in a user's formula, any."""
    first, *others = node.inputs
    is_users = node.op == CUSTOM and not node.label.startswith(registry.OUR_PREFIX)
    return [first, *(value for value in others if is_users and value.constant is None)]


def size_of(values: Array) -> Array:
    """What rounding errors are a share of."""
    return np.asarray(np.abs(values.astype(float)) + typical(values))


def typical(values: Array) -> float:
    """The root mean square of those that are finite and not zero."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)].astype(float))
    largest = sizes.max(initial=0)
    return float(largest and largest * np.sqrt(np.mean(np.square(sizes / largest))))
