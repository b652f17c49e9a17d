"""Kinds of parameter. An operator declares one as ``name: Annotated[type, kind] = default``."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Optional, Union

from mxops._core.literals import MAX_LENGTH, Literal, parse


class MismatchError(ValueError):
    """The text is well formed, but not what the parameter accepts."""


@dataclass(frozen=True)
class Kind:
    accepts: str
    """Completes "must be ..." in an error."""
    read: Callable[[str], object]


def literal(accepts: str, convert: Callable[[Literal], object]) -> Kind:
    return Kind(accepts, lambda text: convert(parse(text)))


def require(condition: bool) -> None:
    if not condition:
        raise MismatchError


def one_of(*options: str | int | None) -> Kind:
    """Words match in any case."""

    def convert(value: Literal) -> object:
        for option in options:
            if value == parse(str(option)) and not isinstance(value, bool):
                return option
        raise MismatchError

    return literal(f"{', '.join(map(repr, options[:-1]))} or {options[-1]!r}", convert)


def integer(value: Literal, least: int = -(2**31)) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise MismatchError
    return value


def integers(value: Literal, least: int = -(2**31)) -> tuple[int, ...]:
    return tuple(integer(item, least) for item in (value if isinstance(value, tuple) else [value]))


def _flag(value: Literal) -> bool:
    require(value in (False, True))
    return bool(value)


def _bound(value: Literal) -> Literal:
    require(value is None or type(value) is int or (type(value) is float and not math.isnan(value)))
    return value


def _factors(value: Literal) -> tuple[int, ...]:
    factors = integers(value, least=1)
    require(1 <= len(factors) <= 3)
    return factors


def _margins(value: Literal) -> tuple[tuple[int, ...], ...] | None:
    if value is None:
        return None
    if isinstance(value, tuple) and all(isinstance(item, tuple) for item in value):
        pairs = tuple(integers(item, least=0) for item in value)
    else:
        flat = integers(value, least=0)
        pairs = tuple(flat[i : i + 2] for i in range(0, len(flat), 2))
    require(all(len(pair) == 2 for pair in pairs))
    return pairs


def _text(text: str) -> str:
    require(len(text) <= MAX_LENGTH and text.isprintable())
    return text


def _number(value: Literal) -> Literal:
    require(value is not None)
    return _bound(value)


PLAIN_KINDS = {
    bool: literal("True or False", _flag),
    int: literal("an integer", integer),
    float: literal("a number", _number),
    str: Kind(f"printable text of at most {MAX_LENGTH} characters", _text),
    tuple[int, ...]: literal("an integer or a tuple of them", integers),
}

Flag = Annotated[bool, PLAIN_KINDS[bool]]
Text = Annotated[str, PLAIN_KINDS[str]]
Grad = Annotated[str, one_of("exact", "ste")]
Bound = Annotated[Union[int, float, None], literal("a number or None", _bound)]
Axis = Annotated[int, PLAIN_KINDS[int]]
OptionalAxis = Annotated[
    Optional[int], literal("an integer or None", lambda v: None if v is None else integer(v))
]
Axes = Annotated[
    Optional[tuple[int, ...]],
    literal("an integer, a tuple of them, or None", lambda v: None if v is None else integers(v)),
]
Layout = Annotated[Optional[str], one_of("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC", None)]
Factors = Annotated[
    tuple[int, ...], literal("a positive integer, or one per spatial axis", _factors)
]
Margins = Annotated[
    Optional[tuple[tuple[int, int], ...]],
    literal("a (before, after) pair of integers >= 0 per spatial axis, or None", _margins),
]
