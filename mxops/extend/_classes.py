"""The base class of users' operators."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from mxops import _core
from mxops._core import UNKNOWN, Spec, Tensor, registry
from mxops._core.parameters import PLAIN_KINDS, Kind
from mxops._core.tensor import SlipError
from mxops._runtime.calling import apply
from mxops.extend._guards import run_formula
from mxops.nn._blocks import block_class

# MXNet's functions and Gluon's blocks take these for themselves.
TAKEN = {"name", "out", "attr", "op_type", "prefix", "params", "need_top_grad_"}
TAKEN |= {"cls", "self", "grad", "operator", "settings"}
TAKEN |= {"lr_mult", "wd_mult", "ctx_group", "force_mirroring", "mirror_stage", "profiler_scope"}

STAND_IN = 1
"""For a parameter without a default, while the definition is checked. Every kind takes it."""
PROBE_SHAPES = [(12,) * rank for rank in (4, 2, 3, 1, 5)]


class UserOperator(_core.Operator):
    """Derive from it, with `op_type` in the class statement and a method ``formula``.

    That takes an array per input, and gives the output's shape too. Attributes that are annotated
    as int, float, bool, str or ``tuple[int, ...]`` are the parameters. The inputs have one dtype,
    unless a method ``infer`` says otherwise.
    """

    fits_any_size = False
    knows_value_of_nothing = False

    def __init_subclass__(cls, op_type: str | None = None) -> None:
        for name in ("formula", "gradient_formula"):
            method = getattr(cls, name)
            if cls._overrides(name) and not hasattr(method, "is_guarded"):
                setattr(cls, name, _guarded(method))
                if name == "formula" and "arguments" not in vars(cls):
                    cls.arguments = tuple(inspect.signature(method).parameters)[1:]
        super().__init_subclass__(op_type)

    @classmethod
    def check_definition(cls) -> None:
        if not isinstance(cls.op_type, str) or not re.fullmatch(r"[\w.:-]+", cls.op_type, re.ASCII):
            raise ValueError(f"an op_type is a name such as 'acme_swish', got {cls.op_type!r}")
        if cls.op_type.startswith(registry.OUR_PREFIX):
            raise ValueError(f"{cls.op_type}: names that begin with mxops_ are kept for mxops' own")
        super().check_definition()
        for name in cls.parameter_kinds():
            if name in TAKEN or hasattr(UserOperator, name):
                raise TypeError(
                    f"{cls.op_type}: a parameter can't be called {name}; that name is taken"
                )

        cls._try_out({name: STAND_IN for name in cls.parameter_kinds() if not hasattr(cls, name)})

    @classmethod
    def _try_out(cls, stand_ins: dict[str, object]) -> None:
        """No shapes are known yet, so only a slip that is wrong at all of them counts."""
        for shape in PROBE_SHAPES:
            try:
                prop = cls(**stand_ins)
                prop.formula(*prop.input_tensors([Spec(shape, "float32")] * len(prop.arguments)))
            except SlipError as error:
                raise TypeError(f"{cls.op_type}: {error}") from None
            except (TypeError, ValueError):
                continue

    @classmethod
    @functools.cache
    def parameter_kinds(cls) -> dict[str, Kind]:
        kinds = {}
        inherited = typing.get_type_hints(UserOperator)
        for name, hint in typing.get_type_hints(cls).items():
            if hint == inherited.get(name) or ClassVar in (hint, typing.get_origin(hint)):
                continue
            if hint not in PLAIN_KINDS:
                raise TypeError(
                    f"{cls.op_type}: the parameter {name} must be annotated as int, float, bool, "
                    f"str or tuple[int, ...], got {hint}"
                )
            kinds[name] = PLAIN_KINDS[hint]
        return kinds

    def infer(self, *inputs: Spec) -> tuple[Sequence[Spec], Spec]:
        dtype, shape = self.shared_dtype(inputs), None
        if all(spec.shape is not None for spec in inputs):
            tensors = self.input_tensors([Spec(x.shape, dtype or self.dtypes[0]) for x in inputs])
            try:
                result = self.formula(*tensors)
                if not isinstance(result, Tensor):
                    raise TypeError(f"the formula must return an array, got {result!r}")
                shape = result.shape
            except ValueError:
                # MXNet asks again when it knows more.
                if all(UNKNOWN not in x.shape for x in tensors):
                    raise
        return [Spec(None, dtype)] * len(inputs), Spec(shape, dtype)

    @classmethod
    def apply(cls, *arrays: Any, name: str | None = None, **parameters: Any) -> Any:
        """Runs it on any kind of array, as ``mxops.tanh`` does."""
        if "op_type" not in vars(cls):
            raise TypeError(f"{cls.__name__} needs an op_type of its own in its class statement")
        arrays += tuple(parameters.pop(x) for x in cls.arguments[len(arrays) :] if x in parameters)
        if len(arrays) != len(cls.arguments):
            names = ", ".join(cls.arguments)
            raise TypeError(
                f"{cls.op_type}: it takes the arrays {names} and then keywords, "
                f"got {len(arrays)} arrays"
            )
        return apply(cls, *arrays, name=name, **parameters)

    @classmethod
    def block(cls, **parameters: Any) -> Any:
        """A HybridBlock that applies it with these parameters."""
        return block_class(cls.__name__, cls.apply, cls)(**parameters)


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: UserOperator, *inputs: Tensor) -> Any:
        return run_formula(
            functools.partial(method, self), inputs, reads_extents=not self.fits_any_size
        )

    vars(guarded)["is_guarded"] = True
    return guarded
