"""Formulas in MXNet's built-in operators, with the workarounds that exact results need.

Where it can, it uses those that MXNet fuses on a GPU: the scalar forms, ``elemwise_*``, ``clip``,
``Cast`` and the unary functions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from mxops._core.dialects.base import Dialect
from mxops._core.shapes import product
from mxops._core.specs import UNKNOWN
from mxops._core.tensor import Tensor, concat
from mxops._core.walking import ordered

import numpy as np

MAX_BROADCAST_RANK = 5
MAX_TRANSPOSE_RANK = 6
MAX_ONEDNN_RANK = 6
MAX_POOLED_ELEMENTS = 256
"""cuDNN gives each window to one thread, so a long one is far slower than with `mean`."""

# Reshape's codes for an extent.
KEEP, MERGE_TWO, SPLIT_IN_TWO = 0, -3, -4

BINARY = {
    # broadcast_NAME, with a number on the right, with a number on the left
    "add": ("add", "_plus_scalar", "_plus_scalar"),
    "sub": ("sub", "_minus_scalar", "_rminus_scalar"),
    "mul": ("mul", "_mul_scalar", "_mul_scalar"),
    "div": ("div", "_div_scalar", "_rdiv_scalar"),
    "mod": ("mod", "_mod_scalar", None),
    "power": ("power", "_power_scalar", "_rpower_scalar"),
    "maximum": ("maximum", "_maximum_scalar", None),
    "minimum": ("minimum", "_minimum_scalar", None),
    "less": ("lesser", "_lesser_scalar", "_greater_scalar"),
    "less_equal": ("lesser_equal", "_lesser_equal_scalar", "_greater_equal_scalar"),
    "equal": ("equal", "_equal_scalar", "_equal_scalar"),
}
ELEMWISE = ("add", "sub", "mul", "div")


@dataclass(frozen=True, eq=False)
class Step:
    """A node of a symbol."""

    op: str
    operands: Sequence[Step] = ()
    attrs: dict[str, str] = field(default_factory=dict)


def variable() -> Step:
    return Step("null")


class MXNetDialect(Dialect[Step]):
    def __init__(self, known: Mapping[Tensor, Step], *, extents_agree: bool = True) -> None:
        """Without `extents_agree`, one input's UNKNOWN extent may be 1 where another's is not."""
        super().__init__(known)
        self.extents_agree = extents_agree

    def step(self, op: str, *inputs: Tensor | Step, **attrs: object) -> Step:
        steps = [self.render(x) if isinstance(x, Tensor) else x for x in inputs]
        return Step(op, steps, {name: str(value) for name, value in attrs.items()})

    def apply(self, y: Tensor, *operands: Tensor) -> Step | Tensor:
        if y.op in BINARY:
            return self._binary(y, *operands)
        op = "round" if y.op == "round_away" else y.op
        if y.dtype != "float64" or op in ("negative", "sign"):
            return self.step(op, *operands)
        # Fused, these would compute in float32. A node between two copies has none to fuse with.
        return self.step("_np_copy", self.step(op, self.step("_np_copy", *operands)))

    def _binary(self, y: Tensor, a: Tensor, b: Tensor) -> Step:
        name, with_right, with_left = BINARY[y.op]
        if _is_attribute(b, y.op) and a.op != "constant":
            return self.step(with_right, a, scalar=b.detail)
        if _is_attribute(a, y.op) and b.op != "constant" and with_left:
            return self.step(with_left, b, scalar=a.detail)
        if a.shape == b.shape and self._has_elemwise_form(y):
            return self.step(f"elemwise_{name}", a, b)
        if min(len(a.shape), len(b.shape)) > MAX_BROADCAST_RANK:
            a, b = _expanded(y, self._as_large_as(y))
        return self.step(f"broadcast_{name}", a, b)

    def _has_elemwise_form(self, y: Tensor) -> bool:
        # On a GPU these touch float16 in pairs, and have no int8.
        return y.op in ELEMWISE and y.dtype == "float32" and self.extents_agree

    def _as_large_as(self, y: Tensor) -> Tensor | None:
        """Something with the shape of `y`, from its operands. None if that takes no array."""
        whole = [x for x in y.operands if x.shape == y.shape and x.op != "constant"]
        if whole and self.extents_agree:
            return whole[0]
        if UNKNOWN not in y.shape:
            return None
        first, *others = (x.cast(y.dtype).full_like(0) for x in y.operands if x.shape)
        return sum(others, first)

    def constant(self, y: Tensor) -> Step:
        # MXNet parses a parameter with less than double precision, unless it is a whole number.
        # So wide values are put together from whole numbers.
        def full(value: float) -> Step:
            return self.step("_full", shape=(1,), value=value, dtype=y.dtype)

        value = y.detail
        if y.dtype == "int64" and abs(value) > 2**53:
            high, low = divmod(value, 2**32)
            shifted = self.step("broadcast_mul", full(high), full(2**32))
            return self.step("broadcast_add", shifted, full(low))
        if y.dtype != "float64" or not math.isfinite(value) or _is_short(value):
            return full(value)
        fraction, exponent = math.frexp(value)
        result, exponent = full(fraction * 2**53), exponent - 53
        while exponent:
            bits = min(abs(exponent), 50)
            result = self.step(
                "_mul_scalar" if exponent > 0 else "_div_scalar", result, scalar=2**bits
            )
            exponent -= bits if exponent > 0 else -bits
        return result

    def full_like(self, y: Tensor, x: Tensor) -> Step | Tensor:
        if y.detail in (0, 1):
            return self.step("ones_like" if y.detail else "zeros_like", x)
        return x.full_like(0) + x.constant(y.detail)

    def positions(self, y: Tensor) -> Step:
        return self.step("_arange", start=0, stop=y.shape[0], dtype=y.dtype)

    def cast(self, y: Tensor, x: Tensor) -> Step:
        return self.step("Cast", x, dtype=y.dtype)

    def round_small(self, y: Tensor, x: Tensor) -> Tensor:
        shift = 1.5 * _first_without_fraction(x)
        return (x + shift) - shift

    def round_even(self, y: Tensor, x: Tensor) -> Tensor:
        # `rint` is no help: it takes 1.5 to 1. Adding a large number rounds ties to even. Going
        # only halfway there, and leaving the rest to `round`, keeps the sign of a zero.
        limit = _first_without_fraction(x)
        small = x.clip(-limit, limit)
        shift = Tensor("sign", (small,), x.shape, x.dtype) * limit
        excess = small + (shift - (small + shift))
        return (x - excess * 0.5).round("away")

    def clip(self, y: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Step | Tensor:
        if _is_bound(low.detail) and _is_bound(high.detail):
            # Without an exponent and with all its digits, MXNet reads a float32 back exactly.
            bounds = (f"{bound.detail:.19f}".rstrip("0") + "0" for bound in (low, high))
            return self.step("clip", x, **dict(zip(("a_min", "a_max"), bounds)))
        raised = x if low.detail == -math.inf else x.maximum(low)
        return raised if high.detail == math.inf else raised.minimum(high)

    def choose(self, y: Tensor, *operands: Tensor) -> Step:
        like = self._as_large_as(y)
        expanded = _expanded(y, like)
        if like is None or sum(x.op == "input" and UNKNOWN in x.shape for x in ordered([y])) < 2:
            return self.step("where", *expanded)
        # Two free extents need not be equal, and `where` would not notice.
        return self.step("where", *(self.step("broadcast_like", x, like) for x in expanded))

    def max(self, y: Tensor, x: Tensor) -> Step:
        return self._reduce("max", x, y.detail)

    def sum(self, y: Tensor, x: Tensor) -> Step:
        return self._reduce("sum", x.cast(y.dtype), y.detail)

    def mean(self, y: Tensor, x: Tensor) -> Step:
        rank = len(x.shape)
        window = product(x.shape[2:]) if y.detail == tuple(range(2, rank)) else 0
        # Pooling adds up naively, for which only a narrower input leaves the bits to spare.
        if rank <= 5 and 0 < window <= MAX_POOLED_ELEMENTS and x.dtype != y.dtype:
            options = {"kernel": (1,) * len(y.detail), "global_pool": True, "pool_type": "avg"}
            return self.step("Pooling", x.cast(y.dtype), **options)
        return self._reduce("mean", x.cast(y.dtype), y.detail)

    def _reduce(self, op: str, x: Tensor, axes: Sequence[int]) -> Step:
        # One run of neighbouring axes at a time, because a reduction handles few alternations.
        value = self.render(x)
        for _, run in groupby(enumerate(axes), key=lambda pair: pair[1] - pair[0]):
            value = self.step(op, value, axis=tuple(axis for _, axis in run), keepdims=True)
        return value

    def reshape(self, y: Tensor, x: Tensor) -> Step | Tensor:
        if (y.shape or (1,)) == (x.shape or (1,)):
            return x
        # oneDNN takes on inputs of rank 4 or less, and then fails if the output's rank is high.
        is_high = len(y.shape) > MAX_ONEDNN_RANK and len(x.shape) <= 4
        source = self.step("Reshape", x, shape=(1, 1, 1, 1, -1)) if is_high else x
        return self.step("Reshape", source, shape=y.shape or (1,))

    def split_axes(self, y: Tensor, x: Tensor) -> Step:
        value, done = self.render(x), 0
        for part in y.detail:
            for place, extent in enumerate(part[:-1]):
                rest = product(part[place + 1 :])
                codes = (*(KEEP,) * (done + place), SPLIT_IN_TWO, extent, rest, -2)
                value = self.step("Reshape", value, shape=codes)
            done += len(part)
        return value

    def merge_axes(self, y: Tensor, x: Tensor) -> Step:
        value = self.render(x)
        for done, part in enumerate(y.detail):
            for _ in part[1:]:
                value = self.step("Reshape", value, shape=(*(KEEP,) * done, MERGE_TWO, -2))
        return value

    def squeeze(self, y: Tensor, x: Tensor) -> Step:
        return self.step("squeeze", x, axis=y.detail)

    def unsqueeze(self, y: Tensor, x: Tensor) -> Step | Tensor:
        if UNKNOWN not in y.shape:
            return x.reshape(y.shape)
        value = self.render(x)
        for axis in y.detail:
            value = self.step("expand_dims", value, axis=axis)
        return value

    def transpose(self, y: Tensor, x: Tensor) -> Step:
        axes = y.detail
        if len(axes) <= MAX_TRANSPOSE_RANK and not _swaps_two_runs(axes):
            return self.step("transpose", x, axes=axes)
        order, value = list(range(len(axes))), self.render(x)
        for place, axis in enumerate(axes):
            found = order.index(axis)
            if found != place:
                value = self.step("SwapAxis", value, dim1=place, dim2=found)
                order[place], order[found] = axis, order[place]
        return value

    def broadcast(self, y: Tensor, x: Tensor, like: Tensor | None = None) -> Step:
        if like is not None and len(y.shape) <= MAX_BROADCAST_RANK:
            return self.step("broadcast_like", x, like)
        axes = tuple(axis for axis, extent in enumerate(x.shape) if extent != y.shape[axis])
        groups = [axes] if len(y.shape) <= MAX_BROADCAST_RANK else [(axis,) for axis in axes]
        value = self.render(x)
        for group in filter(None, groups):
            if like is None:
                sizes = tuple(y.shape[axis] for axis in group)
                value = self.step("broadcast_axis", value, axis=group, size=sizes)
            else:
                value = self.step("broadcast_like", value, like, lhs_axes=group, rhs_axes=group)
        return value

    def repeat(self, y: Tensor, x: Tensor) -> Step:
        return self.step("repeat", x, axis=y.detail[0], repeats=y.detail[1])

    def slice(self, y: Tensor, x: Tensor) -> Step:
        return self.step("slice_axis", x, **dict(zip(("axis", "begin", "end"), y.detail)))

    def concat(self, y: Tensor, *parts: Tensor) -> Step | Tensor:
        axis, rank = y.detail, len(y.shape)
        if rank <= MAX_ONEDNN_RANK:
            return self.step("Concat", *parts, dim=axis, num_args=len(parts))
        counts = axis, 1, rank - axis - 1
        joined = concat([part.merge_axes(counts) for part in parts], 1)
        return joined.split_axes([y.shape[:axis], (y.shape[axis],), y.shape[axis + 1 :]])


def _first_without_fraction(x: Tensor) -> float:
    return float(2 ** np.finfo(np.dtype(x.dtype)).nmant)


def _is_short(value: float) -> bool:
    return abs(value) < 2**53 and value * 256 % 1 == 0


def _is_float32(value: float) -> bool:
    return abs(value) < 2**127 and float(np.float32(value)) == value


def _is_attribute(x: Tensor, op: str) -> bool:
    """Whether a scalar form gets this number exactly, also in fused code, which has float32s."""
    if x.op != "constant" or not x.is_float or not math.isfinite(x.detail):
        return False
    if x.dtype != "float64":
        return True
    # Fused code divides by way of a reciprocal, and raises to a power in float32.
    is_exact = op != "power" and (op != "div" or math.frexp(x.detail)[0] == 0.5)
    return is_exact and _is_short(x.detail) and _is_float32(x.detail)


def _is_bound(value: float) -> bool:
    return (value == 0 or 1e-9 < abs(value) < 2**63) and _is_float32(value)


def _swaps_two_runs(axes: Sequence[int]) -> bool:
    """A GPU has a kernel for just that, which needs aligned arrays and few leading elements."""
    start = next(place for place, axis in enumerate(axes) if axis != place)
    return sum(b != a + 1 for a, b in zip(axes[start:], axes[start + 1 :])) == 1


def _expanded(y: Tensor, like: Tensor | None) -> list[Tensor]:
    """Its operands, all with its shape."""

    def expand(x: Tensor) -> Tensor:
        if like is not None and x.op == "constant" and x.detail == 0 and x.dtype == like.dtype:
            return like.full_like(0)
        return x.broadcast_like(y if like is None else like)

    return [expand(x) for x in y.operands]
