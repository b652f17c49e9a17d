"""Reads a stock operator's attributes, in whichever way a front end has written them."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from mxops._core import literals

from mxnet.operator import get_operator_arguments

WINDOW_DEFAULTS = {"stride": 1, "dilate": 1, "pad": 0, "adj": 0}
"""What an empty tuple stands for on each axis of a kernel."""


def read_settings(op: str, attributes: Mapping[str, str]) -> dict[str, Any]:
    """Every attribute of the operator as a Python value, with MXNet's defaults filled in."""
    settings: dict[str, Any] = {}
    for name, (kind, default) in _fields(op).items():
        text = attributes.get(name, default)
        try:
            settings[name] = None if text is None else _read(kind, text.strip())
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot read {name}: {error}") from None
    for name, neutral in WINDOW_DEFAULTS.items():
        if "kernel" in settings and settings.get(name) == ():
            settings[name] = (neutral,) * len(settings["kernel"])
    return settings


@functools.cache
def _fields(op: str) -> dict[str, tuple[str, str | None]]:
    """Kinds and defaults, from descriptions like ``int or None, optional, default='-1'``."""
    arguments = get_operator_arguments(op)
    fields = {}
    for name, description in zip(arguments.names, arguments.types):
        match = re.fullmatch(r"(.*?), ?(?:required|optional, default='?(.*?)'?)", description)
        if match:
            fields[name] = match[1], match[2]
    return fields


def _read(kind: str, text: str) -> Any:
    if kind == "string" or kind.startswith("{"):
        return None if text == "None" else text
    value: Any = literals.parse(text)
    if value is None:
        return None
    if kind.startswith(("Shape", "tuple")):
        return value if isinstance(value, tuple) else (value,)
    if kind.startswith("boolean"):
        return bool(value)
    return int(value) if kind.startswith(("int", "long")) else float(value)
