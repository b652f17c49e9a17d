"""Derives the gradients of a traced formula, in reverse mode.

A gradient may travel in a wider dtype than its tensor, so that a sum of float16 doesn't overflow
on its way to a division.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from mxops._core.shapes import product
from mxops._core.specs import UNKNOWN
from mxops._core.tensor import COMPARISONS, Tensor
from mxops._core.walking import ordered

import numpy as np

FLAT = COMPARISONS | {"detach", "floor", "round_even", "round_away", "full_like"}
"""Their derivative is zero."""


def carriers(tensor: Tensor) -> range:
    """The places of the operands that a gradient flows to."""
    if tensor.op in FLAT or (tensor.op == "cast" and tensor.operands[0].is_float > tensor.is_float):
        return range(0)
    if tensor.op in ("choose", "straight_through"):
        return range(1, len(tensor.operands))
    return range(1 if tensor.op in ("broadcast", "clip", "mod") else len(tensor.operands))


def following(sources: Iterable[Tensor], outputs: Sequence[Tensor]) -> set[Tensor]:
    """The tensors from which a gradient reaches one of `sources`, and these themselves."""
    found = set(sources)
    for tensor in ordered(outputs):
        if any(tensor.operands[place] in found for place in carriers(tensor)):
            found.add(tensor)
    return found


def tanh_slope(y: Tensor) -> Tensor:
    """The derivative from the value. The factors are exact near ±1, where 1 - y² isn't."""
    return (1 - y) * (y + 1)


def _product(y: Tensor, g: Tensor, place: int) -> Tensor:
    factor = y.operands[1 - place]
    # A quantizer divides by what it multiplied by. That must not round the gradient.
    return g.operands[0] if g.op == "div" and g.operands[1] is factor else g * factor


def _quotient(y: Tensor, g: Tensor, place: int) -> Tensor:
    divisor = y.operands[1]
    if g.op == "mul" and g.operands[1] is divisor:  # Nor must the other order.
        return -(g.operands[0] * y) if place else g.operands[0]
    return -(g * y) / divisor if place else g / divisor


def _power(y: Tensor, g: Tensor, place: int) -> Tensor:
    # At a base or an exponent of 0, the general form would give 0 * inf.
    base, exponent = y.operands
    if place == 1 and base.op == "constant":
        return g * (y * (math.nan if base.detail < 0 else math.log(base.detail or 1)))
    if place == 1:
        return g * (base == 0).choose(0, y * base.log())
    if exponent.op == "constant":
        return g * (exponent * base ** ((exponent.detail or 1) - 1))
    return g * (exponent == 0).choose(0, exponent * base ** (exponent - 1))


def _sign(x: Tensor) -> Tensor:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


_SLOPES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "negative": lambda g, x, y: -g,
    "abs": lambda g, x, y: g * _sign(x),
    "sqrt": lambda g, x, y: g / (y + y),
    "exp": lambda g, x, y: g * y,
    "expm1": lambda g, x, y: g * x.exp(),
    "log": lambda g, x, y: g / x,
    "log1p": lambda g, x, y: g / (x + 1),
    "softplus": lambda g, x, y: g * x.sigmoid(),
    "sigmoid": lambda g, x, y: g * (y * (1 - y)),
    "tanh": lambda g, x, y: g * tanh_slope(y),
    "erf": lambda g, x, y: g * ((-(x * x)).exp() * (2 / math.sqrt(math.pi))),
    "round_small": lambda g, x, y: g,
    "positive": lambda g, x, y: g,
}

_ARITHMETIC: dict[str, Callable[[Tensor, Tensor, int], Tensor]] = {
    "add": lambda y, g, place: g,
    "sub": lambda y, g, place: -g if place else g,
    "mul": _product,
    "div": _quotient,
    "power": _power,
    "mod": lambda y, g, place: g,
}


class _Gate(NamedTuple):
    """Lets a gradient through only where a condition holds, or only where it doesn't."""

    condition: Tensor
    when: bool

    def apply(self, g: Tensor) -> Tensor:
        return self.condition.choose(g, 0) if self.when else self.condition.choose(0, g)


_GATES: dict[str, Callable[[Tensor, int], _Gate]] = {
    "choose": lambda y, place: _Gate(y.operands[0], place == 1),
    "clip": lambda y, place: _Gate(y == y.operands[0], True),
    "maximum": lambda y, place: _Gate(y.operands[0] >= y.operands[1], place == 0),
    "minimum": lambda y, place: _Gate(y.operands[0] <= y.operands[1], place == 0),
}


def _maximum(y: Tensor, g: Tensor, x: Tensor) -> Tensor:
    is_below = x < y
    ties = (1 - is_below).sum(y.detail)
    if y.is_float:
        # Nothing is below a maximum of NaN, and then the whole group's gradient is NaN.
        ties = (y == y).choose(ties, math.nan)
    return is_below.choose(0, (g.for_sums() / ties).cast(x.dtype))


def _spread(g: Tensor, x: Tensor) -> Tensor:
    return g.cast(x.for_arithmetic().dtype).broadcast_like(x)


def _mean(y: Tensor, g: Tensor, x: Tensor) -> Tensor:
    count = product(x.shape[axis] for axis in y.detail)
    counted = x.full_like(1).sum(y.detail) if count == UNKNOWN else count
    return _spread(g.for_sums() / counted, x)


def _repeat(y: Tensor, g: Tensor, x: Tensor) -> Tensor:
    axis, times = y.detail
    parts = [(extent, times) if i == axis else (extent,) for i, extent in enumerate(x.shape)]
    return g.split_axes(parts).sum(axis + 1).squeeze(axis + 1)


def _slice(y: Tensor, g: Tensor, x: Tensor) -> Tensor:
    axis, begin, end = y.detail
    if end is None or end < 0:
        return g.pad(axis, begin, -(end or 0))
    if x.shape[axis] == UNKNOWN:
        raise ValueError(f"the gradient of a slice to {end} needs a fixed extent on axis {axis}")
    return g.pad(axis, begin, x.shape[axis] - end)


def _part(y: Tensor, g: Tensor, place: int) -> Tensor:
    extents = [part.shape[y.detail] for part in y.operands]
    before, after = extents[:place], extents[place + 1 :]
    if UNKNOWN in before or UNKNOWN in after:
        raise ValueError(f"the gradient of a concat needs fixed extents on axis {y.detail}")
    return g.slice(y.detail, sum(before), -sum(after) or None)


_MOVES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "max": _maximum,
    "sum": lambda y, g, x: _spread(g, x),
    "mean": _mean,
    "reshape": lambda y, g, x: g.reshape(x.shape),
    "split_axes": lambda y, g, x: g.merge_axes([len(part) for part in y.detail]),
    "merge_axes": lambda y, g, x: g.split_axes(y.detail),
    "squeeze": lambda y, g, x: g.unsqueeze(y.detail),
    "unsqueeze": lambda y, g, x: g.squeeze(y.detail),
    "transpose": lambda y, g, x: g.transpose(np.argsort(y.detail).tolist()),
    "repeat": _repeat,
    "slice": _slice,
}


class _Flow(NamedTuple):
    """A gradient with the gates that it has yet to pass, outermost first.

    Passing them last keeps the slope of a branch that was not chosen, which may be NaN, out of the
    result. While there are any, the gradient of what was broadcast is not yet summed.
    """

    gradient: Tensor
    gates: tuple[_Gate, ...] = ()

    def gated(self, kept: int = 0) -> Tensor:
        gradient = self.gradient
        for gate in reversed(self.gates[kept:]):
            gradient = gate.apply(gradient)
        return gradient

    def settled(self, x: Tensor) -> Tensor:
        return summed_like(self.gated(), x)

    def joined(self, other: _Flow, x: Tensor) -> _Flow:
        pairs = zip(self.gates, other.gates)
        shared = len(list(takewhile(lambda pair: pair[0] is pair[1], pairs)))
        if shared and self.gradient.shape == other.gradient.shape:
            a, b = self.gated(shared), other.gated(shared)
        else:
            a, b, shared = self.settled(x), other.settled(x), 0
        dtype = np.promote_types(a.dtype, b.dtype).name
        return _Flow(a.cast(dtype) + b.cast(dtype), self.gates[:shared])


def summed_like(g: Tensor, x: Tensor) -> Tensor:
    """The gradient of `x`, from that of what `x` was broadcast to."""
    added = len(g.shape) - len(x.shape)
    padded = (1,) * added + x.shape
    axes = [axis for axis, extent in enumerate(padded) if extent == 1 != g.shape[axis]]
    return (g.sum(axes) if axes else g).squeeze(range(added))


def _step_back(y: Tensor, flow: _Flow, place: int) -> _Flow:
    x, (g, gates) = y.operands[place], flow
    only_aligns = y.op == "unsqueeze" and y.detail == tuple(range(len(y.detail)))
    if y.op in _MOVES and not only_aligns:
        return _Flow(_MOVES[y.op](y, flow.settled(y), x))
    if y.op == "concat":
        return _Flow(_part(y, flow.settled(y), place))
    if y.op in _SLOPES:
        g = _SLOPES[y.op](g.cast(y.dtype), x, y)
    elif y.op in _ARITHMETIC:
        g = _ARITHMETIC[y.op](y, g.cast(y.dtype), place)
    elif y.op in _GATES:
        gates = (*gates, _GATES[y.op](y, place))
    return _Flow(g, gates) if gates else _Flow(summed_like(g, x))


def derive(
    output: Tensor, incoming: Tensor, inputs: Sequence[Tensor], *, gate_last: bool = True
) -> list[Tensor | None]:
    """The gradient of each input, in its dtype. None if it is zero everywhere."""
    sources = set(inputs)
    active = following(sources, [output])
    flows = {output: _Flow(incoming)}
    for tensor in reversed(ordered([output])):
        if tensor not in flows or tensor in sources:
            continue
        for place in carriers(tensor):
            operand = tensor.operands[place]
            if operand in active:
                flow = _step_back(tensor, flows[tensor], place)
                flow = flow if gate_last else _Flow(flow.settled(operand))
                earlier = flows.get(operand)
                flows[operand] = flow if earlier is None else earlier.joined(flow, operand)
    return [flows[x].settled(x).cast(x.dtype) if x in flows else None for x in inputs]
