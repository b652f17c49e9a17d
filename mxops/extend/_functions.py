"""Operators from plain functions of arrays that broadcast."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
from collections.abc import Callable
from operator import sub
from typing import Any

from mxops._core import Tensor, registry
from mxops._core.elementwise_operator import ElementwiseOperator
from mxops._core.gradients import summed_like
from mxops._core.shapes import broadcast_shape
from mxops._core.walking import ordered
from mxops.extend._classes import UserOperator
from mxops.extend._guards import place_of

Formula = Callable[..., Any]


class _Base(ElementwiseOperator, UserOperator):
    fits_any_size = True

    @classmethod
    def _try_out(cls, stand_ins: dict[str, object]) -> None:
        # A value that the formula was never meant for may divide by zero.
        with contextlib.suppress(*([ValueError] if stand_ins else [])):
            cls(**stand_ins).check_formula()

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.parameter_kinds()}


def elementwise(op_type: str) -> Callable[[Formula], ElementwiseFunction]:
    """Makes an operator of a function of arrays, which broadcast, and then numbers, by keyword."""
    if not isinstance(op_type, str):
        raise TypeError(
            'elementwise needs an op_type first, as in @extend.elementwise("acme_swish")'
        )
    return functools.partial(ElementwiseFunction, op_type)


class ElementwiseFunction:
    """Takes any kind of array, as ``mxops.tanh`` does."""

    def __init__(self, op_type: str, formula: Formula) -> None:
        functools.update_wrapper(self, formula)
        self.op_type, self._formula = op_type, formula
        self._define({})

    def __call__(self, *arrays: Any, **parameters: Any) -> Any:
        return self._operator.apply(*arrays, **parameters)

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return self._formula.__qualname__

    def block(self, **parameters: Any) -> Any:
        """A HybridBlock that applies it with these parameters."""
        return self._operator.block(**parameters)

    def gradient(self, formula: Formula) -> Formula:
        """Decorates ``formula(g, *arrays, **parameters)``, which returns a gradient per array.

        None stands for zeros. The sum for an array that was broadcast is taken for it.
        """
        taken = inspect.signature(formula).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in taken.values())

        def gradient_formula(prop: _Base, g: Tensor, *inputs: Tensor) -> list[Tensor | None]:
            settings = {k: v for k, v in prop.settings().items() if takes_all or k in taken}
            found = formula(g, *inputs, **settings)
            found = found if isinstance(found, (tuple, list)) else [found]
            if len(found) != len(inputs):
                raise TypeError(
                    f"{place_of(formula)}: it returns {len(found)} gradients; return one for each "
                    f"of {', '.join(prop.arguments)}, or None for one that has none"
                )
            return [
                None if each is None else summed_like(_as_large_as(each, inputs, formula), x)
                for each, x in zip(found, inputs)
            ]

        self._define({"gradient_formula": gradient_formula})
        return formula

    def _define(self, methods: dict[str, Formula]) -> None:
        function = self._formula

        def formula(prop: _Base, *inputs: Tensor) -> Tensor:
            value = _as_tensor(function(*inputs, **prop.settings()), inputs, function)
            # An input that it ignores has a say in the shape all the same, at any size.
            used = set(ordered([value]))
            return functools.reduce(sub, (x.full_like(0) for x in inputs if x not in used), value)

        body = {**_declarations(self.op_type, function), "formula": formula, **methods}
        name = "".join(word.title() for word in function.__name__.strip("<>").split("_"))
        operator: Any = type(name, (_Base,), body)
        operator.op_type = self.op_type
        operator.check_definition()
        registry.register(operator)
        self._operator: type[UserOperator] = operator


def _declarations(op_type: str, function: Formula) -> dict[str, Any]:
    """What the class would say, from the function's signature."""
    arguments, kinds, defaults = [], {}, {}
    for each in inspect.signature(function).parameters.values():
        if each.kind is each.KEYWORD_ONLY:
            kinds[each.name] = _kind_of(each)
            if each.default is not each.empty:
                defaults[each.name] = each.default
        elif each.default is each.empty and each.kind not in (
            each.VAR_POSITIONAL,
            each.VAR_KEYWORD,
        ):
            arguments.append(each.name)
        else:
            raise TypeError(
                f"{op_type}: {place_of(function)}: name each array, and put the numbers after a *, "
                f"as in def swish(x, *, gain=1.0); got {each}"
            )
    for name, value in defaults.items():
        if not isinstance(value, numbers.Real):
            raise TypeError(
                f"{op_type}: {place_of(function)}: {name} must be a number, got {value!r}"
            )
    return {
        **defaults,
        "arguments": tuple(arguments),
        "__annotations__": kinds,
        "__doc__": function.__doc__,
    }


def _kind_of(parameter: inspect.Parameter) -> type:
    if parameter.annotation in (bool, "bool") or isinstance(parameter.default, bool):
        return bool
    return int if parameter.annotation in (int, "int") else float


def _as_tensor(result: Any, inputs: tuple[Tensor, ...], source: Formula) -> Tensor:
    if not isinstance(result, (Tensor, int, float)):
        raise TypeError(
            f"{place_of(source)}: it must return an array or a number, got {type(result).__name__}"
        )
    return inputs[0].constant(result)


def _as_large_as(result: Any, inputs: tuple[Tensor, ...], source: Formula) -> Tensor:
    """A gradient need not use all the inputs, or any."""
    shape = broadcast_shape(*(x.shape for x in inputs))
    like = next((x for x in inputs if x.shape == shape), None)
    gradient = _as_tensor(result, inputs, source)
    return gradient.broadcast_like(sum(inputs[1:], inputs[0]) if like is None else like)
