"""A stock node's attributes in one complete form, however the graph spells them."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from mxops._core import literals
from mxops.export.graph import Node

from mxnet.operator import get_operator_arguments

WINDOW_DEFAULTS = {"stride": 1, "dilate": 1, "pad": 0, "adj": 0}
"""What an empty tuple stands for on each axis of a kernel."""


class Field(NamedTuple):
    kind: str
    default: str | None


def attributes_of(node: Node) -> dict[str, Any]:
    """Every attribute of the operator as a Python value, with MXNet's defaults filled in."""
    attributes: dict[str, Any] = {}
    for name, field in _fields(node["op"]).items():
        text = node["attrs"].get(name, field.default)
        try:
            attributes[name] = None if text is None else _read(field.kind, text.strip())
        except (TypeError, ValueError) as error:
            raise ValueError(f"node {node['name']!r}: cannot read {name}: {error}") from None
    for name, neutral in WINDOW_DEFAULTS.items():
        if "kernel" in attributes and attributes.get(name) == ():
            attributes[name] = (neutral,) * len(attributes["kernel"])
    return attributes


def canonical(node: Node) -> Node:
    """The node with its attributes as Python prints them. Those that say nothing are left out."""
    stated = {k: str(v) for k, v in attributes_of(node).items() if v not in (None, (), "")}
    return {**node, "attrs": stated}


@functools.cache
def _fields(op: str) -> dict[str, Field]:
    """From MXNet's own descriptions, such as ``int or None, optional, default='-1'``."""
    arguments = get_operator_arguments(op)
    fields = {}
    for name, description in zip(arguments.names, arguments.types):
        match = re.fullmatch(r"(.*?), ?(?:required|optional, default='?(.*?)'?)", description)
        if match:
            fields[name] = Field(match[1], match[2])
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
