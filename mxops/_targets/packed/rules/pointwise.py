"""What is done to each value on its own. It joins the step that makes the value."""

from __future__ import annotations

from collections.abc import Callable

from mxops._core import Array
from mxops._core.elementwise_operator import ElementwiseOperator
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import ARITHMETIC, Affine, Clip, Quantize, is_identity
from mxops._graph.running import evaluate
from mxops._targets.packed.builder import ProgramBuilder, levels_of
from mxops._targets.packed.rules.rule import ANY_AXIS, FIRST, FIRST_AXIS, OutsideError, Rule
from mxops._targets.packed.streams import Flow, Term, part_of, with_channels
from mxops.ops.quantize import QuantizeWeightProp
from mxops.ops.tanh import TanhProp

import mxnet as mx
import numpy as np

OTHER_FUNCTIONS = {"Activation", "LeakyReLU", "softsign", "erf", "exp", "expm1", "log", "log1p"}
OTHER_FUNCTIONS |= {"sqrt", "square", "sin", "cos", "arctan", "_power_scalar", "smooth_l1"}
NUMPY_NAMES = {"_npx_sigmoid": "sigmoid", "_npi_tanh": "tanh", "_npi_absolute": "abs"}


def _each(data: Value, change: Callable[..., Term], *constants: Array) -> Rule:
    """`change` takes a term, and its part of each constant: a scalar, or a vector on axis 1."""

    def build(builder: ProgramBuilder) -> Flow:
        terms = with_channels(builder.flows[data])
        return [change(term, *(part_of(each, own) for each in constants)) for term, own in terms]

    is_by_channel = len(data.shape) > 2 and any(each.ndim for each in constants)
    return Rule([data], build, FIRST_AXIS if is_by_channel else ANY_AXIS)


def _affine(node: Node) -> Rule | None:
    data = node.inputs[0]
    if affine := Affine.of(node):
        return _each(affine.data, Term.scaled, affine.gain, affine.shift)
    if node.op in ("negative", "_npi_negative", "_rminus_scalar", "_npi_rsubtract_scalar"):
        return _each(data, lambda term: term.scaled(-1, node.settings.get("scalar", 0)))
    return _each(data, lambda term: term) if is_identity(node) else None


def _leak(term: Term, slopes: Array) -> Term:
    return term.apply("leak", term.stream.per_source(slopes))


def _activation(node: Node) -> Rule | None:
    data, op = node.inputs[0], NUMPY_NAMES.get(node.op, node.op)
    kind = node.settings["act_type"] if op in ("Activation", "LeakyReLU") else op
    if clip := Clip.of(node):
        return _each(data, lambda term: term.clipped(clip.low, clip.high))
    if kind in ("sigmoid", "tanh") or isinstance(node.operator, TanhProp):
        return _each(data, lambda term: term.apply("sigmoid" if kind == "sigmoid" else "tanh"))
    if kind == "hard_sigmoid":
        slope, middle = node.settings["alpha"], node.settings["beta"]
        return _each(data, lambda term: term.scaled(slope, middle).clipped(0, 1))
    if kind in ("leaky", "abs"):
        return _each(data, _leak, np.array(node.settings.get("slope", -1.0)))
    if kind == "prelu" and (slopes := node.inputs[1].constant) is not None and slopes.ndim == 1:
        return _each(data, _leak, slopes.squeeze())
    return None


def _quantizer(node: Node) -> Rule | None:
    quantizer, grid = Quantize.of(node), node.output.grid
    if not quantizer or not grid or isinstance(quantizer.operator, QuantizeWeightProp):
        return None
    if not levels_of(node.output, FIRST):
        raise OutsideError(
            "its steps are not positive, or lie along another axis than the channels"
        )

    top, zeros = grid.in_use

    def rounded(term: Term, step: Array, zero: Array) -> Term:
        if not grid.holds_zero:
            return term.apply("sign").scaled(step / 2)
        levels = term.scaled(grid.gain / step).clipped(-zero, top - zero).apply("round")
        return levels.scaled(step / grid.gain)

    return _each(node.inputs[0], rounded, grid.step, zeros)


def _function_of_codes(node: Node) -> Rule | None:
    """MXNet says what it gives for each level."""
    (data, *others), grid = node.inputs, node.inputs[0].grid
    if others or not (node.op in OTHER_FUNCTIONS or isinstance(node.operator, ElementwiseOperator)):
        return None
    if not grid or grid.axis is not None:
        raise OutsideError("the engine has this function only for a quantizer's levels")
    alone = Graph.of(mx.sym.var("levels"))
    alone.set_outputs([alone.add(node.op, "table", *alone.outputs, **node.attributes)])
    (table,) = evaluate(alone, {"levels": grid.decode(np.arange(grid.top + 1)).astype(np.float32)})
    return _each(
        data, lambda term: term.scaled(1 / grid.spacing, grid.zero).apply("look_up", table)
    )


def _arithmetic(node: Node) -> Rule | None:
    sign, output = ARITHMETIC.get(node.op), node.output
    if sign not in ("+", "-", "*") or len(node.inputs) != 2:
        return None
    is_whole = [value.shapes == output.shapes for value in node.inputs]
    if not any(is_whole) or any(len(value.shape) != len(output.shape) for value in node.inputs):
        raise OutsideError("neither operand has the shape of the result, or their ranks differ")

    def build(builder: ProgramBuilder) -> Flow:
        """It joins the stream of the operand that has the whole shape, and is made last."""
        other, main = (_with_all_channels(builder, value, output) for value in node.inputs)
        other_gain, gain = 1, -1 if sign == "-" else 1
        claims = [(v.shapes == output.shapes, builder.latest_stream(v)) for v in (other, main)]
        if claims[0] > claims[1]:
            other, other_gain, main, gain = main, gain, other, other_gain
        term, other_term = _meeting(builder, node.name, main, other)
        term = term.scaled(gain)
        if other_term and sign == "*":
            return [term.apply("multiply", other=other_term.computed)]
        if other_term:
            other_term = other_term.scaled(other_gain)
            shifted = term.then(np.ones(()), other_term.shift)
            return [shifted.apply("add", other_term.gain, other=other_term.result)]
        buffer = builder.stored(other)
        if sign == "*":
            return [term.apply("multiply", other=buffer).scaled(buffer.unit)]
        return [term.apply("add", term.stream.per_source(other_gain * buffer.unit), other=buffer)]

    return Rule(node.inputs, build, ANY_AXIS if all(is_whole) else FIRST_AXIS)


def _with_all_channels(builder: ProgramBuilder, value: Value, output: Value) -> Value:
    """The engine repeats an operand along the rows and columns, but not along the channels."""
    if builder.channels_of(value) == (channels := builder.channels_of(output)):
        return value
    wide = Value(value.producer, shapes=tuple((s[0], channels, *s[2:]) for s in value.shapes))
    builder.flows[wide] = [builder.pick(output.name, value, np.zeros(channels, int))]
    return wide


def _meeting(
    builder: ProgramBuilder, name: str, main: Value, other: Value
) -> tuple[Term, Term | None]:
    """The main operand in a stream that can read the other. That too, if it is in the same one."""
    (term, *rest), (other_term, *other_rest) = builder.flows[main], builder.flows[other]
    if not rest and not other_rest and term.stream is other_term.stream:
        return term, other_term
    if rest or builder.latest_stream(other) >= builder.streams.index(term.stream):
        return builder.pick(name, main), None
    term.stream.is_shared = True
    return term, None


RECOGNIZERS = (_affine, _activation, _quantizer, _function_of_codes, _arithmetic)
