"""Runs a user's formula, and says where a slip in it is."""

from __future__ import annotations

import linecache
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from mxops._core import UNKNOWN, Tensor
from mxops._core.tensor import SlipError
from mxops._core.walking import ordered

LIBRARIES = ("mxops", "mxnet", "numpy")
VARYING_WITH_EXTENTS = {"input", "reshape", "split_axes", "merge_axes", "broadcast", "slice"}
PROBE_EXTENT = 5040
"""Divisible by all small numbers."""


def place_of(function: Callable[..., Any]) -> str:
    code = function.__code__
    return f"{code.co_filename}, line {code.co_firstlineno}"


def run_formula(
    formula: Callable[..., Any], inputs: Sequence[Tensor], *, reads_extents: bool
) -> Any:
    """It computes float16 in float32."""
    result = _run(formula, [x.for_arithmetic() for x in inputs])
    if reads_extents and any(UNKNOWN in x.shape for x in inputs):
        probes = [
            Tensor.input(
                "probe", tuple(PROBE_EXTENT if n == UNKNOWN else n for n in x.shape), x.dtype
            )
            for x in inputs
        ]
        try:
            probed = _run(formula, [x.for_arithmetic() for x in probes])
        except ValueError:  # The free extents are tied to others.
            return result
        if not _agree(result, probed):
            raise ValueError(
                "the formula computes with an extent that has to stay free here, such as the batch "
                "size, and that x.shape gives as -1; x.mean(axes) and a slice's negative end "
                "need none"
            )
    return result


def _run(formula: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
    try:
        return formula(*inputs)
    except Exception as error:  # A slip can raise anything.
        frames = list(traceback.walk_tb(error.__traceback__))
        packages = [frame.f_globals.get("__name__", "").partition(".")[0] for frame, _ in frames]
        theirs = [each for each, package in zip(frames, packages) if package not in LIBRARIES]
        if not theirs:
            raise
        path, number = theirs[-1][0].f_code.co_filename, theirs[-1][1]
        line = linecache.getline(path, number).strip()
        cause = str(error) or type(error).__name__
        if "mxnet" in packages:
            cause = "MXNet's functions can't take a formula's array; call its methods, as x.exp()"
        kind: type[Exception] = (
            ValueError if isinstance(error, (ValueError, ArithmeticError)) else TypeError
        )
        kind = SlipError if isinstance(error, SlipError) or "mxnet" in packages else kind
        raise kind(f"{path}, line {number}{f' ({line})' if line else ''}: {cause}") from None


def _agree(free: Any, probed: Any) -> bool:
    """Whether two traces take the same steps, with the same numbers and slices."""

    def traced(result: Any) -> list[Tensor]:
        results = result if isinstance(result, (tuple, list)) else [result]
        return ordered(each for each in results if isinstance(each, Tensor))

    def steps(result: Any) -> set[tuple[str, str]]:
        return {(x.op, repr(x.detail)) for x in traced(result) if x.op not in VARYING_WITH_EXTENTS}

    taken = set()
    for x in traced(probed):
        if x.op == "slice":
            axis, begin, end = x.detail
            taken |= {x.detail, (axis, begin, end - x.operands[0].shape[axis] or None)}
    slices = {x.detail for x in traced(free) if x.op == "slice"}
    return steps(free) == steps(probed) and slices <= taken
