"""The language of the operators' formulas.

A formula is written once, on `Tensor`. A dialect turns it into nd operators for the GPU, into
symbols for a stock MXNet graph, or into ONNX nodes, and owns the workarounds that its target needs.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Union

from mxops._core.shapes import product, replace, without
from mxops._runtime.protocol import UNKNOWN, Shape

Operand = Union["Tensor", float]


class Dialect(Protocol):
    """Each method returns its target's own kind of value. A scalar is stored with shape (1,)."""

    def constant(self, value: float, dtype: str) -> Any: ...
    def arange(self, size: int, dtype: str) -> Any: ...
    def cast(self, x: Tensor, dtype: str) -> Any: ...
    def unary(self, name: str, x: Tensor) -> Any: ...
    def binary(self, name: str, a: Tensor, b: Tensor) -> Any: ...
    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> Any: ...
    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Any: ...
    def reduce(self, name: str, x: Tensor, axes: Sequence[int]) -> Any: ...
    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Any: ...
    def reshape(self, x: Tensor, shape: Shape) -> Any: ...
    def transpose(self, x: Tensor, axes: Sequence[int]) -> Any: ...
    def broadcast_like(self, x: Tensor, like: Tensor) -> Any: ...
    def repeat(self, x: Tensor, axis: int, times: int) -> Any: ...
    def slice(self, x: Tensor, axis: int, begin: int, end: int) -> Any: ...
    def concat(self, parts: Sequence[Tensor], axis: int) -> Any: ...


def broadcast_shape(*tensors: Tensor) -> Shape:
    """Formulas broadcast only scalars and arrays of equal rank."""
    shapes = [tensor.shape for tensor in tensors if tensor.shape]
    return tuple(next((n for n in extents if n != 1), 1) for extents in zip(*shapes))


@dataclass(frozen=True, eq=False)
class Tensor:
    dialect: Dialect
    value: Any
    shape: Shape
    dtype: str

    def derive(self, value: Any, shape: Shape | None = None, dtype: str | None = None) -> Tensor:
        return Tensor(
            self.dialect, value, self.shape if shape is None else shape, dtype or self.dtype
        )

    def constant(self, value: Operand) -> Tensor:
        """A scalar of this dtype, exactly. A tensor is left as it is."""
        if isinstance(value, Tensor):
            return value
        return self.derive(self.dialect.constant(value, self.dtype), ())

    def positions(self) -> Tensor:
        """The flat index of each element, in float64."""
        size = product(self.shape)
        flat = self.derive(self.dialect.arange(size, "float64"), (size,), "float64")
        return flat.reshape(self.shape)

    def cast(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return self.derive(self.dialect.cast(self, dtype), dtype=dtype)

    def for_arithmetic(self) -> Tensor:
        return self.cast("float32") if self.dtype == "float16" else self

    def for_sums(self) -> Tensor:
        return self.cast("float64" if self.dtype.startswith("float") else "int64")

    def _unary(self, name: str) -> Tensor:
        return self.derive(self.dialect.unary(name, self))

    def __abs__(self) -> Tensor:
        return self._unary("abs")

    def sqrt(self) -> Tensor:
        return self._unary("sqrt")

    def tanh(self) -> Tensor:
        return self._unary("tanh")

    def round(self, ties: str = "even") -> Tensor:
        return self._unary(f"round_{ties}")

    def _binary(self, name: str, other: Operand) -> Tensor:
        other = self.constant(other)
        return self.derive(self.dialect.binary(name, self, other), broadcast_shape(self, other))

    def __add__(self, other: Operand) -> Tensor:
        return self._binary("add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self._binary("sub", other)

    def __rsub__(self, other: float) -> Tensor:
        return self.constant(other) - self

    def __mul__(self, other: Operand) -> Tensor:
        return self._binary("mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._binary("div", other)

    def __mod__(self, other: Operand) -> Tensor:
        return self._binary("mod", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self._binary("less", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self.constant(other) < self

    def equals(self, other: Operand) -> Tensor:
        return self._binary("equal", other)

    def choose(self, if_true: Operand, if_false: Operand) -> Tensor:
        """The one thing that the result of a comparison is good for."""
        like = next((x for x in (if_true, if_false) if isinstance(x, Tensor)), self)
        a, b = like.constant(if_true), like.constant(if_false)
        return like.derive(self.dialect.where(self, a, b), broadcast_shape(self, a, b))

    def clip(self, low: float, high: float) -> Tensor:
        return self.derive(self.dialect.clip(self, self.constant(low), self.constant(high)))

    def _reduce(self, name: str, axes: Sequence[int]) -> Tensor:
        """Reduced axes stay, with extent 1."""
        if not axes:
            return self
        return self.derive(self.dialect.reduce(name, self, axes), replace(self.shape, axes, 1))

    def max(self, axes: Sequence[int]) -> Tensor:
        return self._reduce("max", axes)

    def sum(self, axes: Sequence[int]) -> Tensor:
        return self.for_sums()._reduce("sum", axes)

    def mean(self, axes: Sequence[int]) -> Tensor:
        """In float64, and finite whenever the terms are."""
        if self.dtype != "float64":
            return self.for_sums()._reduce("widened_mean", axes)
        plain = self._reduce("mean", axes)
        shrunk = (self / 2**32)._reduce("mean", axes)
        return (abs(plain) < float("inf")).choose(plain, shrunk * 2**32)

    def squeeze(self, axes: Sequence[int]) -> Tensor:
        shape = without(self.shape, axes)
        if not axes or not shape:
            return self.reshape(shape)
        return self.derive(self.dialect.squeeze(self, axes), shape)

    def reshape(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        if shape.count(UNKNOWN) > 1:
            raise ValueError(f"only one axis may depend on the batch size, got shape {shape}")
        return self.derive(self.dialect.reshape(self, shape or (1,)), shape)

    def transpose(self, axes: Sequence[int]) -> Tensor:
        shape = tuple(self.shape[axis] for axis in axes)
        return self.derive(self.dialect.transpose(self, axes), shape)

    def broadcast_like(self, like: Tensor) -> Tensor:
        if self.shape == like.shape:
            return self
        aligned = self if self.shape else self.reshape((1,) * len(like.shape))
        return self.derive(self.dialect.broadcast_like(aligned, like), like.shape)

    def broadcast_to(self, shape: Shape) -> Tensor:
        result = self if self.shape else self.reshape((1,) * len(shape))
        for axis, extent in enumerate(shape):
            if result.shape[axis] != extent:
                result = result.repeat(axis, extent)
        return result

    def repeat(self, axis: int, times: int) -> Tensor:
        if times == 1:
            return self
        shape = replace(self.shape, [axis], product([self.shape[axis], times]))
        return self.derive(self.dialect.repeat(self, axis, times), shape)

    def slice(self, axis: int, begin: int, end: int) -> Tensor:
        if end - begin == self.shape[axis]:
            return self
        shape = replace(self.shape, [axis], end - begin)
        return self.derive(self.dialect.slice(self, axis, begin, end), shape)

    def pad(self, axis: int, before: int, after: int) -> Tensor:
        if before == after == 0:
            return self
        zeros = self.constant(0).broadcast_like(self.slice(axis, 0, 1))
        head, tail = ([zeros.repeat(axis, count)] if count else [] for count in (before, after))
        return concat([*head, self, *tail], axis)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    shape = replace(first.shape, [axis], sum(part.shape[axis] for part in parts))
    return first.derive(first.dialect.concat(parts, axis), shape)
