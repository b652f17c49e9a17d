"""What a target gives back, for the verifier to run and for the command to write."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from mxops._core import Array
from mxops.export.naming import Point

Runner = Callable[[Mapping[str, Array], Mapping[Point, Array]], list[Array]]
"""From the inputs, and the arrays that stand in at the cuts, to the watched values."""


@dataclass(frozen=True)
class Codec:
    """For a node that holds the original's values in another form, such as integer codes."""

    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]
    slack: float = 0
    """By how much the target's arithmetic may move the value or, for a quantizer, its input."""


UNCHANGED = Codec(lambda values: values, lambda values: values)


class Export(Protocol):
    """A node that has the name of an original node must compute that node's value."""

    @property
    def codecs(self) -> Mapping[str, Codec]:
        """By node name."""

    @property
    def notes(self) -> Sequence[str]:
        """Lines for the command to print."""

    def points(self) -> Collection[Point]: ...

    def runner(self, watched: Sequence[Point], cuts: Collection[Point], fused: bool) -> Runner:
        """Whatever reads a cut gets a stand-in. `fused` lets the runtime optimise as it will."""

    def files(self, out: Path) -> dict[Path, bytes]: ...
