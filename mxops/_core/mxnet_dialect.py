"""Formulas in MXNet's built-in operators, with the workarounds that exact results need."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from mxops._core.shapes import product, replace
from mxops._core.tensor import Tensor, broadcast_shape, concat
from mxops._runtime.protocol import Shape

MAX_BROADCAST_RANK = 5
MAX_TRANSPOSE_RANK = 6
MAX_ONEDNN_RANK = 6
MAX_POOLED_ELEMENTS = 2**20
"""Pooling adds up naively. Up to here, float64 has the bits to spare for a float32 result."""


class MXNetDialect:
    def __init__(self, F: Any) -> None:
        """`F` is ``mx.nd`` or ``mx.sym``."""
        self.F = F

    def constant(self, value: float, dtype: str) -> Any:
        # MXNet parses a parameter with less than double precision, unless it is a whole number.
        # So wide values are put together from whole numbers.
        if dtype == "int64" and abs(value) > 2**53:
            high, low = divmod(int(value), 2**32)
            return self._full(high, dtype) * self._full(2**32, dtype) + self._full(low, dtype)
        if (
            dtype != "float64"
            or not math.isfinite(value)
            or (abs(value) < 2**53 and value % 1 == 0)
        ):
            return self._full(value, dtype)
        fraction, exponent = math.frexp(value)
        result, exponent = self._full(fraction * 2**53, dtype), exponent - 53
        while exponent:
            step = min(abs(exponent), 50)
            result = result * 2**step if exponent > 0 else result / 2**step
            exponent -= step if exponent > 0 else -step
        return result

    def _full(self, value: float, dtype: str) -> Any:
        return self.F.full((1,), value, dtype=dtype)

    def arange(self, size: int, dtype: str) -> Any:
        return self.F.arange(size, dtype=dtype)

    def cast(self, x: Tensor, dtype: str) -> Any:
        return self.F.cast(x.value, dtype=dtype)

    def unary(self, name: str, x: Tensor) -> Any:
        if name == "tanh":
            return self.F.Activation(x.value, act_type="tanh")
        if name == "round_even":
            # `rint` is no help: it takes 1.5 to 1.
            away = x.round("away")
            return abs(away - x).equals(0.5).choose((x / 2).round("away") * 2, away).value
        return getattr(self.F, "round" if name == "round_away" else name)(x.value)

    def binary(self, name: str, a: Tensor, b: Tensor) -> Any:
        if min(len(a.shape), len(b.shape)) > MAX_BROADCAST_RANK:
            a, b = _expand(a, b)
        operator = getattr(self.F, f"broadcast_{'lesser' if name == 'less' else name}")
        return operator(a.value, b.value)

    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> Any:
        # `clip` rounds its bounds to float32. These two keep a NaN in their first operand.
        return self.F.broadcast_minimum(self.F.broadcast_maximum(x.value, low.value), high.value)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> Any:
        return self.F.where(*(tensor.value for tensor in _expand(condition, a, b)))

    def reduce(self, name: str, x: Tensor, axes: Sequence[int]) -> Any:
        rank = len(x.shape)
        pooled = product(x.shape[2:]) if tuple(axes) == tuple(range(2, rank)) else 0
        if name == "widened_mean":
            if rank <= 5 and 0 < pooled <= MAX_POOLED_ELEMENTS:
                kernel = (1,) * len(axes)
                return self.F.Pooling(x.value, kernel=kernel, global_pool=True, pool_type="avg")
            name = "mean"
        # One run of neighbouring axes at a time, because a reduction handles few alternations.
        value = x.value
        for _, run in groupby(enumerate(axes), key=lambda pair: pair[1] - pair[0]):
            value = getattr(self.F, name)(value, axis=tuple(a for _, a in run), keepdims=True)
        return value

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> Any:
        return self.F.squeeze(x.value, axis=tuple(axes))

    def reshape(self, x: Tensor, shape: Shape) -> Any:
        # oneDNN takes on inputs of rank 4 or less, and then fails if the output's rank is high.
        value = x.value
        if len(shape) > MAX_ONEDNN_RANK:
            value = value.reshape((1, 1, 1, 1, -1))
        # On an NDArray the method gives a view. The operator would copy, and cache each shape.
        return value.reshape(shape)

    def transpose(self, x: Tensor, axes: Sequence[int]) -> Any:
        if len(axes) <= MAX_TRANSPOSE_RANK:
            return self.F.transpose(x.value, axes=tuple(axes))
        # Brings one axis at a time to its place, in a view of rank 4.
        order, result = list(range(len(axes))), x
        for place, axis in enumerate(axes):
            found = order.index(axis)
            if found != place:
                runs = order[:place], order[place:found], [axis], order[found + 1 :]
                view = tuple(product(x.shape[i] for i in run) for run in runs)
                result = result.reshape(view).transpose((0, 2, 1, 3))
                order.insert(place, order.pop(found))
        return result.reshape(tuple(x.shape[axis] for axis in axes)).value

    def broadcast_like(self, x: Tensor, like: Tensor) -> Any:
        if len(x.shape) <= MAX_BROADCAST_RANK:
            return self.F.broadcast_like(x.value, like.value)
        value = x.value
        for axis, extent in enumerate(like.shape):
            if x.shape[axis] != extent:
                value = self.F.broadcast_like(value, like.value, lhs_axes=axis, rhs_axes=axis)
        return value

    def repeat(self, x: Tensor, axis: int, times: int) -> Any:
        return self.F.repeat(x.value, repeats=times, axis=axis)

    def slice(self, x: Tensor, axis: int, begin: int, end: int) -> Any:
        return self.F.slice_axis(x.value, axis=axis, begin=begin, end=end)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Any:
        shape = parts[0].shape
        if len(shape) <= MAX_ONEDNN_RANK:
            return self.F.concat(*(part.value for part in parts), dim=axis)
        before, after = product(shape[:axis]), product(shape[axis + 1 :])
        joined = concat([part.reshape((before, part.shape[axis], after)) for part in parts], 1)
        return joined.reshape(replace(shape, [axis], joined.shape[1])).value


def _expand(*tensors: Tensor) -> list[Tensor]:
    """Broadcasts all to the shape of the largest."""
    shape = broadcast_shape(*tensors)
    largest = next(tensor for tensor in tensors if tensor.shape == shape)
    return [tensor.broadcast_like(largest) for tensor in tensors]
