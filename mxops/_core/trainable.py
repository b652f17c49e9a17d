"""Restates an operator so that MXNet's own differentiation of it gives the operator's gradient."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from mxops._core.gradients import derive, following
from mxops._core.launch import GRADIENT
from mxops._core.operator import Operator
from mxops._core.tensor import REARRANGING, Tensor, straight_through
from mxops._core.walking import ordered, substitute

LINEAR = REARRANGING | {"cast", "negative", "sum", "mean"}
AGREED = LINEAR | {
    *("add", "sub", "mul", "div", "abs", "sqrt", "exp", "log", "log1p", "sigmoid", "tanh"),
    *("clip", "round_small", "positive", "straight_through", "concat"),
}
"""MXNet differentiates these as we do. Its `max`, for one, gives each tie the whole gradient."""


def trainable_formula(prop: Operator, inputs: Sequence[Tensor]) -> Tensor | None:
    """None if there is no such form: the gradient isn't linear in the incoming one."""
    if prop.observes or prop.draws_noise or not prop.has_formula:
        return None
    live = [x.detach() if name in prop.constants else x for name, x in zip(prop.arguments, inputs)]
    value = prop.trace(live)
    steps = following(inputs, [value]).difference(inputs)
    if not prop.states_gradient and all(map(_is_agreed, steps)):
        return value

    # The backward pass is a linear map. Its transpose, applied to the inputs, has it as gradient.
    frozen = [x.detach() for x in inputs]
    value = prop.trace(frozen)
    incoming = Tensor.input(GRADIENT, value.shape, value.dtype)
    terms = []
    for x, gradient in zip(inputs, prop.trace_gradients(incoming, value, frozen)):
        if gradient is None:
            continue
        if not _is_linear(gradient, incoming):
            return None
        terms += derive(gradient, x, [incoming], gate_last=False)
    surrogates = [term for term in terms if term is not None]
    if not surrogates:
        return value
    # What is left of the incoming gradient only lends its shape.
    (surrogate,) = substitute([functools.reduce(operator.add, surrogates)], {incoming: value})
    return straight_through(value, surrogate)


def _is_agreed(y: Tensor) -> bool:
    if y.op != "clip":
        return y.op in AGREED
    # MXNet would multiply the zeros outside the range by a slope that may not be finite.
    divisors = (x.operands[1] for x in ordered([y]) if x.op == "div")
    rest = substitute([y], {x: x.constant(1) for x in divisors if _is_positive(x)})
    return not any(
        x.op in ("exp", "log", "log1p", "sqrt")
        or (x.op == "div" and x.operands[1].op != "constant")
        for x in ordered(rest)
    )


def _is_positive(x: Tensor) -> bool:
    return _is_positive(x.operands[0]) if x.op in REARRANGING else x.op == "positive"


def _is_linear(output: Tensor, variable: Tensor) -> bool:
    linear = {variable}

    def is_linear_or_zero(x: Tensor) -> bool:
        if x.op == "repeat" and x not in linear:
            return is_linear_or_zero(x.operands[0])
        return x in linear or (x.op in ("constant", "full_like") and x.detail == 0)

    for tensor in ordered([output]):
        operands = tensor.operands[: {"full_like": 0, "broadcast": 1}.get(tensor.op)]
        varies = [operand in linear for operand in operands]
        if not any(varies):
            continue
        if tensor.op in ("add", "sub", "concat"):
            holds = all(map(is_linear_or_zero, operands))
        elif tensor.op == "choose":
            holds = not varies[0] and all(map(is_linear_or_zero, operands[1:]))
        elif tensor.op == "mul":
            holds = not all(varies)
        elif tensor.op == "div":
            holds = not varies[1] and tensor.is_float
        else:
            holds = tensor.op in LINEAR or tensor.op == "broadcast"
        if not holds:
            return False
        linear.add(tensor)
    return is_linear_or_zero(output)
