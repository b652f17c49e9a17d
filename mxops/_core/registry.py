"""Every operator class, by its ``op_type``. Blocks, the self-check and the reference follow it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mxops._core.operator import Operator

OUR_PREFIX = "mxops_"

operators: dict[str, type[Operator]] = {}
replaced: list[type[Operator]] = []
"""Classes whose ``op_type`` was defined again, oldest first. Older nodes still run on them."""
listeners: list[Callable[[str], None]] = []


def register(operator: type[Operator]) -> None:
    if operator.op_type in operators:
        replaced.append(operators[operator.op_type])
    operators[operator.op_type] = operator
    for listener in listeners:
        listener(operator.op_type)


def as_of(generation: int, op_type: str) -> type[Operator]:
    """The class that `op_type` had when so many classes had been replaced."""
    later = (old for old in replaced[generation:] if old.op_type == op_type)
    return next(later, None) or operators[op_type]


def public_functions() -> dict[Callable[..., Any], type[Operator]]:
    """Of our own operators: ``mxops_tanh`` has the function ``tanh`` beside its class."""
    found = (
        (
            getattr(sys.modules[operator.__module__], op_type.removeprefix(OUR_PREFIX), None),
            operator,
        )
        for op_type, operator in sorted(operators.items())
        if op_type.startswith(OUR_PREFIX)
    )
    return {function: operator for function, operator in found if function is not None}
