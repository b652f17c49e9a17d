"""What the engine makes of one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mxops._core import Shape
from mxops._graph import Value
from mxops._targets.packed.builder import ProgramBuilder
from mxops._targets.packed.streams import Flow

FIRST, LAST = 1, -1
ANY_AXIS, FIRST_AXIS = frozenset((FIRST, LAST)), frozenset((FIRST,))


class OutsideError(Exception):
    """The node stays MXNet's, for this reason."""


@dataclass(frozen=True)
class Rule:
    operands: Sequence[Value]
    build: Callable[[ProgramBuilder], Flow]
    axes: frozenset[int] = FIRST_AXIS
    """Those that may be the channels'. A program has them on one throughout."""
    is_low_bit: bool = False


def windows(*axes: Shape) -> list[int]:
    """From a kernel, stride, dilation, and padding before and after, each for up to two axes."""
    *_, rows, columns = (1, 1, 1, 0, 0), (1, 1, 1, 0, 0), *zip(*axes)
    return [*rows, *columns]
