"""Reads the strings in which MXNet carries parameters. Nothing here evaluates them."""

from __future__ import annotations

import re
from typing import Union

import numpy as np

MAX_LENGTH = 256
MAX_NESTING = 2

Literal = Union[None, bool, int, float, str, tuple["Literal", ...]]

_TOKEN = re.compile(r"[][(),]|[^][(),\s]+")
_INTEGER = re.compile(r"[+-]?[0-9]+l?")
_REAL = re.compile(r"[+-]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity|nan)")
_CONSTANTS = {"none": None, "null": None, "true": True, "false": False}
_CLOSERS = {"(": ")", "[": "]"}


def spell(value: object) -> str:
    """Writes a value as MXNet would, but a NumPy number with all its digits."""
    if isinstance(value, (np.generic, np.ndarray)):
        return str(value.tolist())
    return str(tuple(value) if isinstance(value, range) else value)


def parse(text: str) -> Literal:
    """Gives a number, a constant, a lower-case word, or tuples of them; else raises ValueError."""
    if len(text) > MAX_LENGTH:
        raise ValueError(f"it is longer than {MAX_LENGTH} characters")
    tokens = _TOKEN.findall(text.lower())[::-1]
    value = _take_value(tokens, depth=0)
    if tokens:
        raise ValueError(f"{tokens[-1]!r} is unexpected")
    return value


def _take(tokens: list[str]) -> str:
    if not tokens:
        raise ValueError("it ends too early")
    return tokens.pop()


def _take_value(tokens: list[str], depth: int) -> Literal:
    token = _take(tokens)
    if token not in _CLOSERS:
        return _atom(token)
    if depth == MAX_NESTING:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")
    items = []
    while tokens[-1:] != [_CLOSERS[token]]:
        items.append(_take_value(tokens, depth + 1))
        # NumPy prints arrays without commas.
        if tokens[-1:] == [","]:
            tokens.pop()
    tokens.pop()
    return tuple(items)


def _atom(token: str) -> Literal:
    if token in ",)]":
        raise ValueError(f"{token!r} is unexpected")
    if _INTEGER.fullmatch(token):
        return int(token.rstrip("l"))
    if _REAL.fullmatch(token):
        return float(token)
    return _CONSTANTS.get(token, token)
