"""The language of the operators' formulas.

Running a formula on `Tensor`s traces it into a small graph. Its gradient is derived from that
graph, and a dialect renders either for a target.
"""

from __future__ import annotations

import dataclasses
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Union

from mxops._core.shapes import broadcast_shape, product, replace, resolve_axes, without
from mxops._core.specs import UNKNOWN, Shape

import numpy as np

Operand = Union["Tensor", float]
Axes = Union[int, Sequence[int], None]

COMPARISONS = frozenset({"less", "less_equal", "equal"})
REARRANGING = frozenset(
    {"reshape", "split_axes", "merge_axes", "squeeze", "unsqueeze", "transpose", "repeat", "slice"}
)
ACROSS_ELEMENTS = REARRANGING | {"broadcast", "concat", "max", "sum", "mean"}
"""All other operations work on each element alone."""
SEED = "seed"
"""The name of an input that the runtime supplies: a fresh whole number below 2^52, in float64."""


class SlipError(TypeError):
    """A formula treats an array as if it had values. That is wrong at any shape."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An array in a formula. It has a shape and a dtype, but no values to look at."""

    op: str
    operands: tuple[Tensor, ...]
    shape: Shape
    dtype: str
    detail: Any = None
    """What the operation needs besides its operands: a name, a number, axes."""

    @classmethod
    def input(cls, name: str, shape: Shape, dtype: str) -> Tensor:
        return cls("input", (), tuple(shape), dtype, name)

    def __repr__(self) -> str:
        return f"Tensor({self.op}, {self.shape}, {self.dtype})"

    def _then(self, op: str, shape: Shape | None = None, detail: Any = None) -> Tensor:
        return Tensor(op, (self,), self.shape if shape is None else shape, self.dtype, detail)

    # Numbers and dtypes.

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    def constant(self, value: Operand) -> Tensor:
        """A scalar of this dtype. A tensor is left as it is."""
        if isinstance(value, Tensor):
            return value
        if not isinstance(value, (numbers.Real, np.bool_)):
            raise TypeError(f"a formula takes its arrays and numbers, got {type(value).__name__}")
        if not self.is_float and value % 1:
            raise TypeError(f"{value} is no value of {self.dtype}; cast the array to a float first")
        with np.errstate(over="ignore"):
            rounded = (
                np.array(float(value)).astype(self.dtype).item() if self.is_float else int(value)
            )
        return Tensor("constant", (), (), self.dtype, rounded)

    def full_like(self, value: float) -> Tensor:
        return self._then("full_like", detail=self.constant(value).detail)

    def positions(self) -> Tensor:
        """The flat index of each element, in float64."""
        return Tensor("positions", (), (product(self.shape),), "float64").reshape(self.shape)

    def cast(self, dtype: Any) -> Tensor:
        dtype = np.dtype(dtype).name
        return self if dtype == self.dtype else Tensor("cast", (self,), self.shape, dtype)

    def for_arithmetic(self) -> Tensor:
        return self.cast("float32") if self.dtype == "float16" else self

    def for_sums(self) -> Tensor:
        return self.cast("float64" if self.is_float else "int64")

    def detach(self) -> Tensor:
        """The same values, with no gradient."""
        return self._then("detach")

    # Functions of each element.

    def __neg__(self) -> Tensor:
        return self._then("negative")

    def __pos__(self) -> Tensor:
        return self

    def abs(self) -> Tensor:
        return self._then("abs")

    __abs__ = abs

    def sqrt(self) -> Tensor:
        return self._then("sqrt")

    def exp(self) -> Tensor:
        return self._then("exp")

    def expm1(self) -> Tensor:
        return self._then("expm1")

    def log(self) -> Tensor:
        return self._then("log")

    def log1p(self) -> Tensor:
        return self._then("log1p")

    def softplus(self) -> Tensor:
        return self._then("softplus")

    def sigmoid(self) -> Tensor:
        return self._then("sigmoid")

    def tanh(self) -> Tensor:
        return self._then("tanh")

    def erf(self) -> Tensor:
        return self._then("erf")

    def floor(self) -> Tensor:
        return self._then("floor")

    def round(self, ties: str = "even") -> Tensor:
        if ties not in ("even", "away"):
            raise ValueError(f"ties must be 'even' or 'away', got {ties!r}")
        return self._then(f"round_{ties}")

    def round_small(self) -> Tensor:
        """Ties to even, for magnitudes below 2^22. It is cheap, and its gradient is 1."""
        return self._then("round_small")

    def positive(self) -> Tensor:
        """NaN unless it is above 0: a step, which is safe to divide by."""
        return self._then("positive")

    def clip(self, low: Operand | None, high: Operand | None) -> Tensor:
        """None leaves a side open. The gradient passes inside the range and at its bounds."""
        if self.is_float and not isinstance(low, Tensor) and not isinstance(high, Tensor):
            bounds = (-np.inf if low is None else low, np.inf if high is None else high)
            return _combine("clip", self, *bounds)
        raised = self if low is None else self.maximum(low)
        return raised if high is None else raised.minimum(high)

    # Functions of two elements. Operands broadcast as in NumPy.

    def __add__(self, other: Operand) -> Tensor:
        return _combine("add", self, other)

    def __sub__(self, other: Operand) -> Tensor:
        return _combine("sub", self, other)

    def __mul__(self, other: Operand) -> Tensor:
        return _combine("mul", self, other)

    def __truediv__(self, other: Operand) -> Tensor:
        return _combine("div", self, other)

    def __pow__(self, other: Operand) -> Tensor:
        return _combine("power", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: float) -> Tensor:
        return _combine("sub", other, self)

    def __rtruediv__(self, other: float) -> Tensor:
        return _combine("div", other, self)

    def __rpow__(self, other: float) -> Tensor:
        return _combine("power", other, self)

    def remainder(self, divisor: float) -> Tensor:
        """For whole numbers that are not negative. It runs on MXNet alone."""
        return _combine("mod", self, divisor)

    def maximum(self, other: Operand) -> Tensor:
        """NaN if either is. At a tie, this one gets the gradient."""
        return _combine("maximum", self, other)

    def minimum(self, other: Operand) -> Tensor:
        return _combine("minimum", self, other)

    # A comparison is 1 or 0, in the dtype of its operands.

    def __lt__(self, other: Operand) -> Tensor:
        return _combine("less", self, other)

    def __le__(self, other: Operand) -> Tensor:
        return _combine("less_equal", self, other)

    def __gt__(self, other: Operand) -> Tensor:
        return _combine("less", other, self)

    def __ge__(self, other: Operand) -> Tensor:
        return _combine("less_equal", other, self)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _combine("equal", self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return 1 - (self == other)

    # Sets and dicts compare hashes first, so they never reach __eq__. Lists and tuples would.
    __hash__ = object.__hash__

    def choose(self, if_true: Operand, if_false: Operand) -> Tensor:
        """`if_true` where this is not 0, else `if_false`."""
        like = next((x for x in (if_true, if_false) if isinstance(x, Tensor)), self)
        branches = _of_one_dtype(like.constant(if_true), if_false)
        operands, shape = _aligned([self, *branches])
        return Tensor("choose", operands, shape, branches[0].dtype)

    # Reductions. Reduced axes stay, with extent 1.

    def _reduce(self, op: str, axes: Axes, dtype: str) -> Tensor:
        chosen = self._axes(axes)
        if not chosen:
            return self.cast(dtype)
        return Tensor(op, (self,), replace(self.shape, chosen, 1), dtype, chosen)

    def _axes(self, axes: Axes) -> tuple[int, ...]:
        return resolve_axes(None if axes is None else _listed(axes), self.shape)

    def max(self, axes: Axes = None) -> Tensor:
        """Tied maxima share the gradient."""
        return self._reduce("max", axes, self.dtype)

    def sum(self, axes: Axes = None) -> Tensor:
        """In float64, or int64."""
        return self._reduce("sum", axes, self.for_sums().dtype)

    def mean(self, axes: Axes = None) -> Tensor:
        """In float64, and finite whenever the terms are."""
        plain = self._reduce("mean", axes, "float64")
        if self.dtype != "float64":
            return plain
        shrunk = (self / 2**32)._reduce("mean", axes, "float64")
        return straight_through((abs(plain) < np.inf).choose(plain, shrunk * 2**32), plain)

    # Moving elements. All but `reshape` work with any number of UNKNOWN extents.

    def reshape(self, shape: Sequence[int]) -> Tensor:
        """One extent may be -1."""
        shape, size = tuple(shape), product(self.shape)
        if shape == self.shape:
            return self
        if shape.count(UNKNOWN) > 1:
            raise ValueError(
                f"a reshape can have one free extent, got {shape}; see merge_axes and split_axes"
            )
        if size != UNKNOWN:
            rest = size // (product(n for n in shape if n != UNKNOWN) or 1)
            shape = tuple(rest if extent == UNKNOWN else extent for extent in shape)
            if product(shape) != size:
                raise ValueError(f"an array of shape {self.shape} cannot be reshaped to {shape}")
        return self._then("reshape", shape)

    def split_axes(self, parts: Sequence[Shape]) -> Tensor:
        """Makes each axis into the extents given for it."""
        return self._regroup("split_axes", tuple(n for part in parts for n in part), parts)

    def merge_axes(self, counts: Sequence[int]) -> Tensor:
        """Makes each run of so many axes into one."""
        extents = iter(self.shape)
        parts = [tuple(next(extents) for _ in range(count)) for count in counts]
        return self._regroup("merge_axes", tuple(map(product, parts)), parts)

    def _regroup(self, op: str, shape: Shape, parts: Sequence[Shape]) -> Tensor:
        if max(shape.count(UNKNOWN), self.shape.count(UNKNOWN)) <= 1 or shape == self.shape:
            return self.reshape(shape)
        return self._then(op, shape, tuple(parts))

    def squeeze(self, axes: Axes) -> Tensor:
        chosen = self._axes(axes)
        if any(self.shape[axis] != 1 for axis in chosen):
            raise ValueError(f"only extents of 1 can be squeezed, got {chosen} of {self.shape}")
        shape = without(self.shape, chosen)
        return self._then("squeeze", shape, chosen) if chosen and shape else self.reshape(shape)

    def unsqueeze(self, axes: int | Sequence[int]) -> Tensor:
        """Adds extents of 1, which get the places `axes`."""
        axes = _listed(axes)
        rank, extents = len(self.shape) + len(axes), iter(self.shape)
        chosen = resolve_axes(axes, (1,) * rank)
        shape = tuple(1 if axis in chosen else next(extents) for axis in range(rank))
        return (
            self._then("unsqueeze", shape, chosen) if chosen and self.shape else self.reshape(shape)
        )

    def transpose(self, axes: Sequence[int]) -> Tensor:
        if sorted(axes) != list(range(len(self.shape))):
            raise ValueError(f"axes must order all axes of shape {self.shape}, got {tuple(axes)}")
        if list(axes) == sorted(axes):
            return self
        return self._then("transpose", tuple(self.shape[axis] for axis in axes), tuple(axes))

    def broadcast_like(self, like: Tensor) -> Tensor:
        if self.shape == like.shape:
            return self
        if broadcast_shape(self.shape, like.shape) != like.shape:
            raise ValueError(f"shape {self.shape} cannot be broadcast to {like.shape}")
        aligned = self.unsqueeze(range(len(like.shape) - len(self.shape)))
        # A known shape needs no array to take it from, and so keeps none alive.
        operands = (aligned, like) if UNKNOWN in like.shape else (aligned,)
        return Tensor("broadcast", operands, like.shape, self.dtype)

    def repeat(self, axis: int, times: int) -> Tensor:
        (axis,) = self._axes(axis)
        if times < 1:
            raise ValueError(f"a count of repeats must be positive, got {times}")
        shape = replace(self.shape, [axis], product([self.shape[axis], times]))
        return self if times == 1 else self._then("repeat", shape, (axis, times))

    def slice(self, axis: int, begin: int, end: int | None) -> Tensor:
        """Like ``x[begin:end]`` on that axis. On a free one, `begin` must not be negative."""
        (axis,) = self._axes(axis)
        extent = self.shape[axis]
        if extent != UNKNOWN:
            begin, end, _ = slice(begin, end).indices(extent)
        if begin < 0 or (end is not None and 0 <= end <= begin):
            raise ValueError(f"the slice {begin}:{end} is empty, or begins at a free extent")
        if begin == 0 and end in (None, extent) and (end is None or extent != UNKNOWN):
            return self
        length = UNKNOWN if end is None or end < 0 else end - begin
        return self._then("slice", replace(self.shape, [axis], length), (axis, begin, end))

    def pad(self, axis: int, before: int, after: int) -> Tensor:
        """With zeros."""
        if before == after == 0:
            return self
        zeros = self.slice(axis, 0, 1).full_like(0)
        head, tail = ([zeros.repeat(axis, count)] if count else [] for count in (before, after))
        return concat([*head, self, *tail], axis)

    # Slips that would otherwise pass silently, or fail far from their cause.

    def __bool__(self) -> NoReturn:
        raise SlipError(
            "an array has no single truth value, so if, and, or, max() and min() can't take it; "
            "write (x > 0).choose(a, b), x.maximum(y) or x.minimum(y)"
        )

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            known = (each for each in dir(Tensor) if not each.startswith("_"))
            raise AttributeError(f"a formula's array has no {name}; it has {', '.join(known)}")

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a formula's array can't be indexed; write x.slice(axis, begin, end)")

    def _refuse_foreign_function(self, *_: object, **__: object) -> NoReturn:
        raise SlipError(
            "a formula's array has no values for NumPy or math to work on; call its methods, "
            "such as x.exp() for np.exp(x)"
        )

    __array__ = __array_function__ = __float__ = _refuse_foreign_function

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **_: object) -> Any:
        # This is also how a NumPy number on the left of an operator asks.
        mirrored = _MIRRORED.get(ufunc.__name__)
        if mirrored is None or operands[0] is self or np.ndim(operands[0]):
            self._refuse_foreign_function()
        return getattr(self, mirrored)(np.asarray(operands[0]).item())


_MIRRORED = {
    "add": "__radd__",
    "subtract": "__rsub__",
    "multiply": "__rmul__",
    "divide": "__rtruediv__",
    "true_divide": "__rtruediv__",
    "power": "__rpow__",
    "less": "__gt__",
    "less_equal": "__ge__",
    "greater": "__lt__",
    "greater_equal": "__le__",
}


def _listed(axes: int | Sequence[int]) -> list[int]:
    return list(map(operator.index, axes if isinstance(axes, Iterable) else [axes]))


def _of_one_dtype(*operands: Operand) -> list[Tensor]:
    """Floats take the dtype of the largest array, as after ``x - x.mean()``, or else the widest."""
    arrays = [operand for operand in operands if isinstance(operand, Tensor)]
    like = arrays[0]
    if any(x.dtype != like.dtype for x in arrays):
        if not all(x.is_float for x in arrays):
            dtypes = " and ".join(x.dtype for x in arrays)
            raise TypeError(f"{dtypes} don't mix; cast one, as x.cast(y.dtype)")
        like = max(arrays, key=lambda x: (sum(n != 1 for n in x.shape), x.dtype))
    return [like.constant(operand).cast(like.dtype) for operand in operands]


def _aligned(tensors: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Shape]:
    """All as scalars or with one rank, and the shape that they broadcast to."""
    shape = broadcast_shape(*(x.shape for x in tensors))
    aligned = (x.unsqueeze(range(len(shape) - len(x.shape))) if x.shape else x for x in tensors)
    return tuple(aligned), shape


def _combine(op: str, *operands: Operand) -> Tensor:
    tensors, shape = _aligned(_of_one_dtype(*operands))
    return Tensor(op, tensors, shape, tensors[0].dtype)


def straight_through(value: Tensor, surrogate: Tensor) -> Tensor:
    """`value`, with the gradient of `surrogate`."""
    shape = broadcast_shape(value.shape, surrogate.shape)
    like = (
        value
        if value.shape == shape
        else surrogate
        if surrogate.shape == shape
        else value + surrogate
    )
    operands = value.broadcast_like(like), surrogate.broadcast_like(like)
    return Tensor("straight_through", operands, shape, value.dtype)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *_ = tensors = _of_one_dtype(*parts)
    (axis,) = first._axes(axis)
    if len({replace(part.shape, [axis], 0) for part in tensors}) > 1:
        raise ValueError(f"shapes {[part.shape for part in parts]} don't join on axis {axis}")
    extents = [part.shape[axis] for part in tensors]
    shape = replace(first.shape, [axis], UNKNOWN if UNKNOWN in extents else sum(extents))
    return Tensor("concat", tuple(tensors), shape, first.dtype, axis)
