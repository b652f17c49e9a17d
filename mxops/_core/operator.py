"""The base class of all operators."""

from __future__ import annotations

import dataclasses
import functools
import reprlib
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Optional

from mxops._core import registry
from mxops._core.gradients import derive
from mxops._core.launch import GRADIENT, OUTPUT, Launch, Launches
from mxops._core.literals import spell
from mxops._core.parameters import Kind
from mxops._core.python_op import PythonOp
from mxops._core.shapes import check_rank, check_size
from mxops._core.specs import (
    FLOATS,
    Array,
    Shape,
    Spec,
    common_dtype,
    common_shape,
    dtype_name,
    may_be_equal,
)
from mxops._core.tensor import SEED, Tensor, straight_through

import mxnet as mx
import numpy as np

MAX_INPUTS = 16
"""kMaxInputs in cpp/kernels/call.h."""

# Aliases, because a class's annotations are evaluated, and Python 3.9 has no | for types.
Names = Optional[tuple[str, ...]]
Parameters = Mapping[str, object]

_quote = reprlib.Repr()
_quote.maxstring = 60


class Operator(mx.operator.CustomOpProp):
    """One output, from inputs that each have a shape and a dtype.

    A subclass declares its parameters as annotated attributes, and gives its formula and perhaps
    kernels. Giving `op_type` in the class statement registers it. Straight-through gradients and
    empty arrays are dealt with for it, so its formula and kernels never see them.
    """

    op_type: ClassVar[str]
    arguments: tuple[str, ...] = ("data",)
    """The inputs. `check_parameters` may leave out some that are optional."""
    constants: ClassVar[tuple[str, ...]] = ()
    """The arguments that have no gradient."""
    saves: ClassVar[Names] = None
    """The arguments, or OUTPUT, that the exact gradient needs. By default, all arguments."""
    dtypes: ClassVar[tuple[str, ...]] = FLOATS
    for_inference_only: ClassVar[bool] = False
    fits_any_size: ClassVar[bool] = True
    """Whether a trace of its formula is also right for inputs with other extents."""
    value_of_nothing: ClassVar[float] = 0
    """Fills the output when only the inputs are empty."""
    knows_value_of_nothing: ClassVar[bool] = True
    example: ClassVar[Parameters] = {}
    """Parameters for ``mxops check``, which puts the operator between two convolutions."""
    example_shape: ClassVar[Shape] = (4, 16, 4, 4)

    def __init_subclass__(cls, op_type: str | None = None) -> None:
        if op_type is not None:
            cls.op_type = op_type
            cls.check_definition()
            registry.register(cls)

    @classmethod
    def check_definition(cls) -> None:
        names = set(cls.arguments)
        if not 1 <= len(cls.arguments) <= MAX_INPUTS:
            raise TypeError(
                f"{cls.op_type}: an operator has 1 to {MAX_INPUTS} inputs, got {len(cls.arguments)}"
            )
        if len(names - {GRADIENT, OUTPUT, SEED}) < len(cls.arguments):
            raise TypeError(
                f"{cls.op_type}: the inputs need names of their own, other than {GRADIENT}, "
                f"{OUTPUT} and {SEED}; got {cls.arguments}"
            )
        for name in (*cls.constants, *(name for name in cls.saves or () if name != OUTPUT)):
            if name not in names:
                raise TypeError(f"{cls.op_type}: {name!r} is none of the inputs {cls.arguments}")
        if not cls._overrides("formula") and not cls._overrides("forward_kernel"):
            raise TypeError(f"{cls.op_type}: the class needs a method formula(self, *inputs)")

    @classmethod
    def _overrides(cls, method: str) -> bool:
        return getattr(cls, method) is not getattr(Operator, method)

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

    def infer(self, *inputs: Any) -> tuple[Sequence[Spec], Spec]:
        """From a Spec per argument: what follows for each of them, and for the output.

        What contradicts the given specs becomes an error. By default all inputs share a shape and
        a dtype, which go to `output_shape` and `check_dtype`.
        """
        shape, dtype = common_shape(inputs), self.shared_dtype(inputs)
        output = Spec(None if shape is None else self.output_shape(shape), dtype)
        return [Spec(shape, dtype)] * len(inputs), output

    def check_dtype(self, dtype: str) -> None:
        if dtype not in self.dtypes:
            raise TypeError(f"dtype must be one of {', '.join(self.dtypes)}, got {dtype}")

    def output_shape(self, shape: Shape) -> Shape:
        """Raises ValueError for a shape that is not accepted. Extents may be UNKNOWN."""
        return shape

    @property
    def keeps_shape(self) -> bool:
        """Whether the output has the first input's shape, which can then be inferred from it."""
        return not self._overrides("output_shape") and not self._overrides("infer")

    @property
    def straight_through(self) -> bool:
        return getattr(self, "grad", None) == "ste"

    @property
    def draws_noise(self) -> bool:
        return False

    def formula(self, *inputs: Any) -> Tensor:
        """Takes a Tensor per argument. The result is cast to the output's dtype."""
        raise NotImplementedError

    def gradient_formula(self, gradient: Tensor, *inputs: Any) -> Sequence[Tensor | None]:
        """One per argument, in place of those that are derived from `formula`."""
        raise NotImplementedError

    def forward_kernel(self, *inputs: Any) -> Launches:
        """Takes a Tensor per argument, for its shape and dtype."""
        raise NotImplementedError

    def backward_kernel(self, *inputs: Any) -> Launches:
        raise NotImplementedError

    def kernel_source(self, dtype: str) -> str | None:
        """C++ that defines kernels for its launches, if they are in none of our libraries."""
        return None

    def observe(self, direction: str, array: Array) -> None:
        """Is shown the first input or the incoming gradient. This costs a wait and a copy."""

    # What follows from that.

    @property
    def has_formula(self) -> bool:
        return self._overrides("formula")

    @property
    def has_kernels(self) -> bool:
        return self._overrides("forward_kernel")

    @property
    def states_gradient(self) -> bool:
        return self._overrides("gradient_formula") and not self.straight_through

    @property
    def observes(self) -> bool:
        return self._overrides("observe")

    def saved_names(self) -> tuple[str, ...]:
        if self.straight_through or self.for_inference_only:
            return ()
        return self.arguments if self.saves is None else self.saves

    def shared_dtype(self, specs: Sequence[Spec]) -> str | None:
        """Of arrays that must all have one of `dtypes`."""
        dtype = common_dtype(specs)
        if dtype is not None:
            self.check_dtype(dtype)
        return dtype

    def complete(
        self, inputs: Sequence[Spec], output: Spec | None = None
    ) -> tuple[list[Spec], Spec]:
        """All that can be inferred, also from what is known of the output."""
        first, *others = inputs
        with self.naming_errors():
            for spec in inputs:
                check_rank(spec.shape or ())
            if output is not None and self.keeps_shape and _fits(output.shape, first.shape):
                first = first.refined(Spec(output.shape), self.arguments[0])
            wanted, result = self.infer(first, *others)
            if output is not None and output.dtype and not (wanted[0].dtype or first.dtype):
                first = Spec(first.shape, output.dtype)
                wanted, result = self.infer(first, *others)
            known = list(map(Spec.refined, (first, *others), wanted, self.arguments))
            check_size(result.shape or ())
            if self.straight_through:
                _check_straight_through(known[0].shape, result.shape)
        return known, result

    def input_tensors(self, specs: Sequence[Spec]) -> list[Tensor]:
        """From specs that lack no more than some extents."""
        return [
            Tensor.input(name, spec.shape or (), spec.dtype or "")
            for name, spec in zip(self.arguments, specs)
        ]

    def output_tensor(self, inputs: Sequence[Tensor]) -> Tensor:
        shape, dtype = self.complete([Spec(x.shape, x.dtype) for x in inputs])[1]
        return Tensor.input(OUTPUT, shape or (), dtype or "")

    def trace(self, inputs: Sequence[Tensor]) -> Tensor:
        output = self.output_tensor(inputs)
        with self.naming_errors():
            if not self.has_formula:
                raise ValueError("it has only kernels, and so runs only with mxops on the CPU")
            value = _fitted(self.formula(*inputs), output, "the formula's result")
        return (
            straight_through(value, inputs[0].reshape(value.shape))
            if self.straight_through
            else value
        )

    def trace_gradients(
        self, gradient: Tensor, value: Tensor, inputs: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Of `value`, the trace on these inputs. None stands for zeros."""
        with self.naming_errors():
            if self.states_gradient:
                found = self.gradient_formula(gradient, *inputs)
                if not isinstance(found, (list, tuple)) or len(found) != len(inputs):
                    raise TypeError(
                        f"the gradient must give one array for each of {self.arguments}"
                    )
            else:
                found = derive(value, gradient, inputs)
            return [
                None
                if g is None or name in self.constants
                else _fitted(g, x, f"the gradient of {name}")
                for name, g, x in zip(self.arguments, found, inputs)
            ]

    def launches(self, inputs: Sequence[Tensor], *, backward: bool) -> list[Launch]:
        """Each with its arrays and dtype stated."""
        if backward:
            reads = GRADIENT, *self.saved_names()
            writes = tuple(name for name in self.arguments if name not in self.constants)
        else:
            reads, writes = self.arguments, (OUTPUT,)
        asked = self.backward_kernel(*inputs) if backward else self.forward_kernel(*inputs)
        return [
            dataclasses.replace(
                launch,
                reads=reads if launch.reads is None else launch.reads,
                writes=writes if launch.writes is None else launch.writes,
                dtype=launch.dtype or inputs[0].dtype,
            )
            for launch in ([asked] if isinstance(asked, Launch) else asked)
        ]

    # The methods of CustomOpProp.

    def list_arguments(self) -> list[str]:
        return list(self.arguments)

    def infer_shape(self, in_shape: Sequence[Sequence[int]]) -> tuple[list[Any], ...]:
        inputs, output = self.complete([Spec(tuple(shape)) for shape in in_shape])
        return [spec.shape for spec in inputs], [output.shape], []

    def infer_type(self, in_type: Sequence[Any]) -> tuple[list[Any], ...]:
        inputs, output = self.complete([Spec(None, dtype_name(dtype)) for dtype in in_type])
        *types, result = (np.dtype(spec.dtype).type for spec in (*inputs, output))
        return types, [result], []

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

    def create_operator(self, ctx: Any, in_shapes: Sequence[Shape], in_dtypes: Any) -> PythonOp:
        return PythonOp({"op_type": self.op_type, **self.attributes()})


def _read(name: str, kind: Kind, text: str) -> object:
    try:
        return kind.read(text)
    except ValueError as error:
        cause = f" ({error})" if str(error) else ""
        raise ValueError(f"{name} must be {kind.accepts}, got {_quote.repr(text)}{cause}") from None


def _fits(a: Shape | None, b: Shape | None) -> bool:
    return a is None or b is None or may_be_equal(a, b)


def _fitted(result: object, wanted: Tensor, what: str) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"{what} must be an array of the formula, got {type(result).__name__}")
    if not may_be_equal(result.shape, wanted.shape):
        raise ValueError(f"{what} must have shape {wanted.shape}, got {result.shape}")
    return result.cast(wanted.dtype)


def _check_straight_through(shape: Shape | None, output: Shape | None) -> None:
    # Outside NumPy mode, a scalar is an array of shape (1,).
    if not _fits(*((1,) if each == () else each for each in (shape, output))):
        raise ValueError(
            f"grad='ste' needs an output of the input's shape {shape}, got {output}; "
            "use broadcast=True or grad='exact'"
        )
