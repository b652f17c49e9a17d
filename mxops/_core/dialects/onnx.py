"""Formulas in ONNX operators, for opset 13. A value is the name of a node's output."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

from mxops._core.dialects.base import Dialect
from mxops._core.shapes import product
from mxops._core.specs import UNKNOWN
from mxops._core.tensor import COMPARISONS, Tensor

import numpy as np

NAMES = {
    "negative": "Neg",
    "round_even": "Round",
    "round_small": "Round",
    "power": "Pow",
    "less_equal": "LessOrEqual",
}


class Emitter(Protocol):
    def emit(self, op: str, *inputs: str, **attributes: Any) -> str: ...
    def constant(self, values: Any, dtype: Any = "int64") -> str: ...
    def cast(self, x: str, dtype: str) -> str: ...


class OnnxDialect(Dialect[str]):
    def __init__(self, builder: Emitter, known: Mapping[Tensor, str]) -> None:
        super().__init__(known)
        self._builder = builder
        self._array = builder.constant

    def _name(self, x: Tensor | str) -> str:
        return self.render(x) if isinstance(x, Tensor) else x

    def emit(self, op: str, *inputs: Tensor | str, **attributes: Any) -> str:
        return self._builder.emit(op, *map(self._name, inputs), **attributes)

    def _cast(self, x: Tensor | str, dtype: str) -> str:
        return self._builder.cast(self._name(x), dtype)

    def _extent(self, x: Tensor, axis: int) -> str:
        return self.emit("Gather", self.emit("Shape", x), self._array([axis]))

    def _operation(self, y: Tensor) -> str:
        return self.emit(NAMES.get(y.op, y.op.title()), *y.operands)

    def _truth(self, x: Tensor) -> str:
        return self._operation(x) if x.op in COMPARISONS else self._cast(x, "bool")

    def apply(self, y: Tensor, *operands: Tensor) -> str:
        result = self._operation(y)
        return self._cast(result, y.dtype) if y.op in COMPARISONS else result

    def constant(self, y: Tensor) -> str:
        return self._array(y.detail, y.dtype)

    def full_like(self, y: Tensor, x: Tensor) -> str:
        return self.emit("Expand", x.constant(y.detail), self.emit("Shape", x))

    def positions(self, y: Tensor) -> str:
        return self._array(range(y.shape[0]), y.dtype)

    def cast(self, y: Tensor, x: Tensor) -> str:
        return self._cast(x, y.dtype)

    def round_away(self, y: Tensor, x: Tensor) -> Tensor:
        even = x.round("even")
        return (abs(even - x) == 0.5).choose(x + (x < 0).choose(-0.5, 0.5), even)

    def sigmoid(self, y: Tensor, x: Tensor) -> Tensor:
        # ONNX Runtime's own is accurate only to 1e-7 absolute, and 0 below -18.
        return 1 / ((-x).exp() + 1)

    def log1p(self, y: Tensor, x: Tensor) -> Tensor:
        # The quotient makes up for what rounding the sum lost.
        grown = x + 1
        corrected = grown.log() * (x / (grown - 1))
        return (grown == 1).choose(x, (grown == math.inf).choose(x, corrected))

    def expm1(self, y: Tensor, x: Tensor) -> Tensor:
        grown = x.exp()
        small = (grown == 1).choose(x, (grown - 1) * (x / grown.log()))
        return (abs(x) < 1).choose(small, grown - 1)

    def erf(self, y: Tensor, x: Tensor) -> str:
        if y.dtype == "float64":
            raise ValueError("ONNX Runtime has no erf for float64")
        return self._operation(y)

    def maximum(self, y: Tensor, a: Tensor, b: Tensor) -> str | Tensor:
        # Max and Min may skip a NaN, and ONNX Runtime lacks them for bytes.
        return self._extreme(a, b, "Max") if not y.is_float else (a < b).choose(b, _nan_or(b, a))

    def minimum(self, y: Tensor, a: Tensor, b: Tensor) -> str | Tensor:
        return self._extreme(a, b, "Min") if not y.is_float else (b < a).choose(b, _nan_or(b, a))

    def _extreme(self, a: Tensor, b: Tensor, op: str) -> str:
        if b.op == "constant":
            return self.emit("Clip", a, *([b] if op == "Max" else ["", b]))
        return self._cast(self.emit(op, a.for_sums(), b.for_sums()), a.dtype)

    def choose(self, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> str:
        return self.emit("Where", self._truth(condition), a, b)

    def max(self, y: Tensor, x: Tensor) -> str:
        reduced = self.emit("ReduceMax", x, axes=list(y.detail))
        if not x.is_float:
            return reduced
        # ReduceMax may skip a NaN, which a sum of the NaNs brings back.
        nans = self.emit("ReduceSum", (x == x).choose(0, x), self._array(y.detail))
        return self.emit("Sub", reduced, nans)

    def sum(self, y: Tensor, x: Tensor) -> str:
        return self.emit("ReduceSum", x.cast(y.dtype), self._array(y.detail))

    def mean(self, y: Tensor, x: Tensor) -> str:
        return self.emit("ReduceMean", x.cast(y.dtype), axes=list(y.detail))

    def reshape(self, y: Tensor, x: Tensor) -> str:
        return self.emit("Reshape", x, self._array(y.shape or (1,)))

    def split_axes(self, y: Tensor, x: Tensor) -> str:
        def extent(axis: int, part: tuple[int, ...], n: int) -> str:
            if n != UNKNOWN:
                return self._array([n])
            others = product(each for each in part if each != UNKNOWN)
            return self.emit("Div", self._extent(x, axis), self._array([others]))

        extents = [extent(axis, part, n) for axis, part in enumerate(y.detail) for n in part]
        return self.emit("Reshape", x, self.emit("Concat", *extents, axis=0))

    def merge_axes(self, y: Tensor, x: Tensor) -> str:
        shape, extents, start = self.emit("Shape", x), [], 0
        for part in y.detail:
            run = self.emit("Gather", shape, self._array(range(start, start + len(part))))
            extents.append(self.emit("ReduceProd", run))
            start += len(part)
        return self.emit("Reshape", x, self.emit("Concat", *extents, axis=0))

    def squeeze(self, y: Tensor, x: Tensor) -> str:
        return self.emit("Squeeze", x, self._array(y.detail))

    def unsqueeze(self, y: Tensor, x: Tensor) -> str:
        return self.emit("Unsqueeze", x, self._array(y.detail))

    def transpose(self, y: Tensor, x: Tensor) -> str:
        return self.emit("Transpose", x, perm=list(y.detail))

    def broadcast(self, y: Tensor, x: Tensor, like: Tensor | None = None) -> str:
        shape = self._array(y.shape) if like is None else self.emit("Shape", like)
        return self.emit("Expand", x, shape)

    def repeat(self, y: Tensor, x: Tensor) -> str:
        axis, times = y.detail
        if x.shape[axis] != UNKNOWN:
            sources = self._array(np.arange(x.shape[axis]).repeat(times))
        else:
            extent = self.emit("Gather", self.emit("Shape", x), self._array(axis))
            stop = self.emit("Mul", extent, self._array(times))
            places = self.emit("Range", self._array(0), stop, self._array(1))
            sources = self.emit("Div", places, self._array(times))
        return self.emit("Gather", x, sources, axis=axis)

    def slice(self, y: Tensor, x: Tensor) -> str:
        axis, begin, end = y.detail
        numbers = begin, np.iinfo(np.int64).max if end is None else end, axis
        return self.emit("Slice", x, *(self._array([number]) for number in numbers))

    def concat(self, y: Tensor, *parts: Tensor) -> str:
        return self.emit("Concat", *parts, axis=y.detail)


def _nan_or(x: Tensor, otherwise: Tensor) -> Tensor:
    return otherwise if x.op == "constant" else (x == x).choose(otherwise, x)
