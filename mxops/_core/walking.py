"""Walks the small graphs that formulas are traced and rendered into."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from mxops._core.tensor import Tensor


class HasOperands(Protocol):
    @property
    def operands(self) -> Sequence[Any]: ...


Walked = TypeVar("Walked", bound=HasOperands)


def ordered(outputs: Iterable[Walked]) -> list[Walked]:
    """All that `outputs` are made of, each after its operands. MXNet lists a symbol's nodes so."""
    found: dict[Walked, None] = {}

    def visit(node: Walked) -> None:
        if node not in found:
            for operand in node.operands:
                visit(operand)
            found[node] = None

    for output in outputs:
        visit(output)
    return list(found)


def substitute(outputs: Sequence[Tensor], replacements: Mapping[Tensor, Tensor]) -> list[Tensor]:
    copies = dict(replacements)
    for tensor in ordered(outputs):
        if tensor not in copies and any(operand in copies for operand in tensor.operands):
            operands = tuple(copies.get(operand, operand) for operand in tensor.operands)
            copies[tensor] = dataclasses.replace(tensor, operands=operands)
    return [copies.get(output, output) for output in outputs]
