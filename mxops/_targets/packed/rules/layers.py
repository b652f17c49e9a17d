"""Convolutions, transposed ones and dense layers."""

from __future__ import annotations

from mxops._core import Array, Shape
from mxops._graph import Grid, Node, Value
from mxops._graph.kinds import Linear, Pad
from mxops._runtime.assembly import FLOAT_BITS
from mxops._targets.packed.builder import ProgramBuilder, levels_of
from mxops._targets.packed.rules.rule import (
    ANY_AXIS,
    FIRST_AXIS,
    LAST,
    OutsideError,
    Rule,
    windows,
)
from mxops._targets.packed.streams import Buffer, Flow, StoredWeights

import numpy as np


def stored_codes(codes: Array, grid: Grid) -> tuple[StoredWeights, Array]:
    """With what a level is worth. Levels are whole, so they are odd if 0 is none."""
    spacing = 1 if grid.holds_zero else 2
    weights = StoredWeights(codes, grid.bits, -int(grid.zero * spacing), spacing)
    return weights, grid.spacing / spacing


def _by_filter(array: Array, linear: Linear, groups: int) -> Array:
    """From the shape of MXNet's weights, to filters, taps and channels."""
    if linear.is_transposed:
        grouped = array.reshape(groups, -1, *array.shape[1:]).swapaxes(1, 2)
        array = grouped.reshape(-1, *grouped.shape[2:])
    return np.moveaxis(array, 1, -1)


def _weights(linear: Linear, groups: int) -> tuple[StoredWeights, Array]:
    """With what a level is worth in each filter."""
    floats, grid = np.asarray(linear.weight.constant), linear.weight.grid
    if grid is None:
        return StoredWeights(_by_filter(floats, linear, groups), FLOAT_BITS), np.ones(())
    weights, unit = stored_codes(_by_filter(grid.encode(floats), linear, groups), grid)
    return weights, _unit_of_filters(linear, unit, groups)


def _unit_of_filters(linear: Linear, unit: Array, groups: int) -> Array:
    axis = linear.weight.grid.axis if linear.weight.grid else None
    if axis is None:
        return unit
    if axis < 2:
        units = np.broadcast_to(np.expand_dims(unit, 1 - axis), linear.weight.shapes[0][:2])
        units = _by_filter(units, linear, groups)
        if (units == units[:, :1]).all():
            return np.asarray(units[:, 0])
    raise OutsideError("its weights have several steps in a filter")


def _layer(node: Node) -> Rule | None:
    if not (linear := Linear.of(node)):
        return None
    settings, grid = node.settings, linear.weight.grid
    if linear.weight.constant is None or (linear.bias and linear.bias.constant is None):
        raise OutsideError("its weights or its bias are computed from the input")
    if not linear.is_dense and (linear.has_channels_last or len(settings["kernel"]) > 2):
        raise OutsideError("the engine takes 1-D and 2-D convolutions, channels first")
    if any(settings.get("target_shape") or ()):
        raise OutsideError("it has a target_shape")
    if grid:
        _unit_of_filters(linear, grid.spacing, settings.get("num_group", 1))
    axes = FIRST_AXIS
    if linear.is_dense:
        axes = frozenset((LAST,)) if linear.has_channels_last else ANY_AXIS
    return Rule([linear.data], lambda builder: _build(builder, node, linear), axes, bool(grid))


def _build(builder: ProgramBuilder, node: Node, linear: Linear) -> Flow:
    settings, name = node.settings, node.name.removesuffix("_fwd")
    groups, filters = settings.get("num_group", 1), builder.channels_of(node.output)
    weights, unit = _weights(linear, groups)
    levels, obstacle = _integer_input(builder, linear.data, weights)
    before = settings.get("pad", ())
    if levels is None:
        buffer = builder.floats(linear.data)
    else:
        buffer, before = _padded_codes(builder, linear, levels, before)

    after = np.subtract(before, settings["adj"]).tolist() if linear.is_transposed else before
    kernel, stride, dilate = (settings.get(key, ()) for key in ("kernel", "stride", "dilate"))
    slides = windows(kernel, stride, dilate, before, after)
    kind = "transpose" if linear.is_transposed else "convolve"
    label = f"{name} ({_widths(weights, levels)}{obstacle})"
    term = builder.begin(label, filters, kind, buffer, filters, groups, *slides, weights)
    if linear.is_transposed:
        term.stream.destinations = np.tile(np.arange(filters), np.prod(stride))
    else:
        term.stream.takes_any_order = groups == 1
    bias = np.ravel(linear.bias.constant) if linear.bias else 0  # type: ignore[arg-type]
    return [term.scaled(unit * buffer.unit_for(filters), bias)]


def _padded_codes(
    builder: ProgramBuilder, linear: Linear, levels: Buffer, widths: Shape
) -> tuple[Buffer, Shape]:
    """A layer without padding of its own takes over a node's, as the border of its input."""
    data, border = linear.data, 0
    pad = None if linear.is_transposed or any(widths) else Pad.of(data.producer)
    if pad and pad.widths and pad.value is not None and data.producer.inputs[0] in builder.flows:
        inner, level = data.producer.inputs[0], round(pad.value / float(levels.unit))
        if level == 0 or (inner.grid and inner.grid.windows is None):
            data, widths, border = inner, pad.widths, level
    return builder.codes(data, border) or builder.floats(data), widths


def _widths(weights: StoredWeights, levels: Buffer | None) -> str:
    if weights.bits == FLOAT_BITS:
        return "float"
    if levels is None:
        return f"W{weights.bits}"
    return f"W{weights.bits}A{1 if levels.are_signs else levels.top.bit_length()}"


def _integer_input(
    builder: ProgramBuilder, data: Value, weights: StoredWeights
) -> tuple[Buffer | None, str]:
    """The input's levels if the layer can multiply integers, or else why not."""
    levels = levels_of(data, builder.channel_axis)
    if weights.bits == FLOAT_BITS:
        return None, ""
    if levels is None or (levels.unit.ndim and weights.values.shape[-1] > 1):
        return None, ", in float: its input is not on one set of levels of up to 8 bits"
    largest = max(-weights.first, weights.first + weights.spacing * (2**weights.bits - 1))
    if weights.values[0].size * largest * levels.largest_level >= 2**31:
        return None, ", in float: its sums could exceed 32 bits"
    return levels, ""


RECOGNIZERS = (_layer,)
