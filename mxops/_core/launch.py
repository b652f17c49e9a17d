"""How an operator asks for a C++ kernel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Union

from mxops._core.specs import Shape

GRADIENT = "gradient"
OUTPUT = "output"

Arguments = Mapping[str, Union[float, Sequence[int]]]


@dataclass(frozen=True)
class Launch:
    """One call of a kernel. It sees the arrays by their places in `reads` and `writes`."""

    kernel: str
    arguments: Arguments
    """By the names of the kernel's parameters."""
    reads: Sequence[str] | None = None
    """Inputs, GRADIENT or OUTPUT. By default the inputs, or the gradient and what is saved."""
    writes: Sequence[str] | None = None
    """OUTPUT, or the inputs whose gradients it gives. By default, all that the pass writes."""
    scratch: int = 0
    """Bytes of working memory."""
    dtype: str | None = None
    """Chooses the kernel's instance. By default, that of the first input."""
    elementwise: bool = False
    """Whether it may write over an input."""


Launches = Union[Launch, Sequence[Launch]]


def elementwise(kernel: str, shape: Shape, **arguments: float) -> Launch:
    return Launch(kernel, {"size": math.prod(shape), **arguments}, elementwise=True)
