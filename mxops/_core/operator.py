"""The base class of all operators."""

from __future__ import annotations

import dataclasses
import functools
import math
import reprlib
import typing
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from mxops._core.formula_op import FormulaOp, Saved
from mxops._core.literals import spell
from mxops._core.parameters import Kind
from mxops._core.shapes import check_size, common_shape
from mxops._core.tensor import Tensor
from mxops._runtime import frontend
from mxops._runtime.protocol import GRADIENT, OUTPUT, Launch, Shape

import mxnet as mx
import numpy as np

FLOATS = ("float16", "float32", "float64")
NUMBERS = (*FLOATS, "int8", "uint8", "int32", "int64")

_quote = reprlib.Repr()
_quote.maxstring = 60


def dtype_name(dtype: Any) -> str:
    described = np.dtype(dtype)
    # MXNet describes bfloat16 to NumPy as a record with one field of that name.
    return described.names[0] if described.names == ("bfloat16",) else str(described.name)


def elementwise(kernel: str, shape: Shape, *reals: float, options: Sequence[int] = ()) -> Launch:
    return Launch(kernel, (math.prod(shape), *options), reals, elementwise=True)


class Operator(mx.operator.CustomOpProp):
    """One output, from inputs that share a shape and a dtype.

    A subclass declares its parameters as annotated attributes, and gives its kernels and its
    formulas. Giving `op_type` in the class statement registers it. Straight-through gradients and
    empty arrays are dealt with here, so kernels and formulas never see them.
    """

    op_type: ClassVar[str]
    arguments: ClassVar[tuple[str, ...]] = ("data",)
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    has_kernels: ClassVar[bool] = True
    saves: ClassVar[tuple[str, ...]] = ()
    """The arguments, or OUTPUT, that the exact gradient needs."""
    value_of_nothing: ClassVar[float] = 0
    """Fills the output when only the input is empty."""

    def __init_subclass__(cls, op_type: str | None = None) -> None:
        if op_type is not None:
            cls.op_type = op_type
            frontend.register(op_type, cls)

    def __init__(self, /, **given: object) -> None:
        super().__init__(need_top_grad=True)
        kinds = self.parameter_kinds()
        with self.naming_errors():
            for name in given:
                if name not in kinds and not (name.startswith("__") and name.endswith("__")):
                    raise TypeError(self._explain_unknown(name))
            for name, kind in kinds.items():
                if name in given:
                    setattr(self, name, _read(name, kind, spell(given[name])))
                elif not hasattr(self, name):
                    raise TypeError(f"the parameter {name} is missing; it must be {kind.accepts}")
            self.check_parameters()

    @classmethod
    @functools.cache
    def parameter_kinds(cls) -> dict[str, Kind]:
        hints = typing.get_type_hints(cls, include_extras=True)
        return {name: h.__metadata__[0] for name, h in hints.items() if hasattr(h, "__metadata__")}

    def attributes(self) -> dict[str, str]:
        """All parameters, as a saved graph holds them."""
        return {name: spell(getattr(self, name)) for name in self.parameter_kinds()}

    def _explain_unknown(self, name: str) -> str:
        if name in (*self.arguments, "x", "w"):
            return f"pass arrays by position, not by keyword: got {name}=..."
        accepted = ", ".join(self.parameter_kinds()) or "none"
        return f"there is no parameter {_quote.repr(name)}; it takes {accepted}"

    @contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except TypeError as error:
            raise TypeError(f"{self.op_type}: {error}") from None
        except ValueError as error:
            raise ValueError(f"{self.op_type}: {error}") from None

    # What a subclass says about itself.

    def check_parameters(self) -> None:
        """Raises ValueError if the parameters contradict each other."""

    def check_dtype(self, dtype: str) -> None:
        if dtype not in self.dtypes:
            raise TypeError(f"dtype must be one of {', '.join(self.dtypes)}, got {dtype}")

    def output_shape(self, shape: Shape) -> Shape:
        """Raises ValueError for a shape that is not accepted. Extents may be UNKNOWN."""
        return shape

    @property
    def keeps_shape(self) -> bool:
        return type(self).output_shape is Operator.output_shape

    @property
    def straight_through(self) -> bool:
        return getattr(self, "grad", None) == "ste"

    @property
    def draws_noise(self) -> bool:
        return False

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        raise NotImplementedError

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        raise NotImplementedError

    def forward_formula(self, *inputs: Any) -> Tensor:
        """Takes a Tensor per argument. The result is cast to their dtype."""
        raise NotImplementedError

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        raise NotImplementedError

    # What follows from that.

    def saved_names(self) -> tuple[str, ...]:
        return () if self.straight_through else self.saves

    def launches(self, shape: Shape, dtype: str) -> list[Launch]:
        """The forward pass, then each argument's gradient."""
        output = self.output_shape(shape)
        if 0 in shape or 0 in output:
            fills = [elementwise("fill", output, self.value_of_nothing if 0 in shape else 0)]
            return fills + [elementwise("fill", shape, 0)] * len(self.arguments)
        launches = [_reading(self.forward_kernel(shape, dtype), self.arguments)]
        for argument in self.arguments:
            if self.straight_through:
                backward = elementwise("copy", shape)
            else:
                backward = self.backward_kernel(shape, dtype, argument)
            launches.append(_reading(backward, (GRADIENT, *self.saved_names())))
        return launches

    def list_arguments(self) -> list[str]:
        return list(self.arguments)

    def infer_shape(self, in_shape: Sequence[Sequence[int]]) -> tuple[list[Shape], ...]:
        with self.naming_errors():
            shape = common_shape(in_shape)
            output = self.output_shape(shape)
            check_size(output)
            if self.straight_through and not _may_be_equal(shape, output):
                raise ValueError(
                    f"grad='ste' needs an output of the input's shape {shape}, got {output}; "
                    "use broadcast=True or grad='exact'"
                )
        return [shape] * len(self.arguments), [output], []

    def infer_type(self, in_type: Sequence[Any]) -> tuple[list[Any], ...]:
        names = list(dict.fromkeys(map(dtype_name, in_type)))
        with self.naming_errors():
            if len(names) > 1:
                raise TypeError(f"all arrays must have one dtype, got {' and '.join(names)}")
            self.check_dtype(names[0])
        return [in_type[0]] * len(self.arguments), [in_type[0]], []

    def infer_storage_type(self, in_stype: Sequence[str]) -> tuple[list[str], ...]:
        for stype in in_stype:
            if stype != "default":
                raise TypeError(
                    f"{self.op_type}: arrays must be dense, got sparse storage ({stype}); "
                    "convert with tostype('default')"
                )
        return ["default"] * len(self.arguments), ["default"], []

    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]:
        ids = dict(zip((*self.arguments, OUTPUT), (*in_data, *out_data)))
        return [*out_grad, *(ids[name] for name in self.saved_names())]

    def create_operator(self, ctx: Any, in_shapes: Sequence[Shape], in_dtypes: Any) -> FormulaOp:
        return FormulaOp(self, tuple(in_shapes[0]))


def _read(name: str, kind: Kind, text: str) -> object:
    try:
        return kind.read(text)
    except ValueError as error:
        cause = f" ({error})" if str(error) else ""
        raise ValueError(f"{name} must be {kind.accepts}, got {_quote.repr(text)}{cause}") from None


def _reading(launch: Launch, available: Sequence[str]) -> Launch:
    return dataclasses.replace(launch, reads=available) if launch.reads is None else launch


def _may_be_equal(a: Shape, b: Shape) -> bool:
    # Outside NumPy mode, a scalar is an array of shape (1,).
    a, b = a or (1,), b or (1,)
    return len(a) == len(b) and all(m == n or min(m, n) < 0 for m, n in zip(a, b))
