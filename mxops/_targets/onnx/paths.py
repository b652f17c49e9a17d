"""Where codes come from, and the nodes that they can pass: those with which rounding commutes."""

from __future__ import annotations

from mxops._graph import Grid, Node, Value
from mxops._graph.kinds import TRANSPOSES, Clip, Concat, Linear, Quantize, keeps_levels
from mxops.ops.pixel_shuffle import PixelShuffleProp, PixelUnshuffleProp

SHUFFLES = PixelShuffleProp, PixelUnshuffleProp


def moves_codes(node: Node) -> bool:
    """Whether it only picks or moves the values of its first input."""
    return keeps_levels(node) or node.op in TRANSPOSES or isinstance(node.operator, SHUFFLES)


def passed_inputs(node: Node) -> tuple[Value, ...]:
    """Those that may as well be rounded in place of its output."""
    if Concat.of(node):
        return node.inputs
    return node.inputs[:1] if moves_codes(node) or Clip.of(node) else ()


def path_from(value: Value) -> list[Value]:
    """From the value on through such nodes, for as long as nothing else reads it."""
    path = [value]
    while (reader := path[-1].sole_reader) and path[-1] in passed_inputs(reader):
        path.append(reader.output)
    return path


def linear_grid(node: Node | None) -> Grid | None:
    """That of a quantizer of data, if QuantizeLinear can stand for it."""
    if node is None or not Quantize.of(node) or node.output.constant is not None:
        return None
    grid = node.output.grid
    is_plain = grid and grid.holds_zero and grid.axis is None and node.output.dtype == "float32"
    return grid if is_plain else None


def source_of_codes(value: Value) -> Node:
    while moves_codes(value.producer):
        value = value.producer.inputs[0]
    return value.producer


def grid_of_codes(value: Value) -> Grid | None:
    """That of the quantizer whose codes the value holds."""
    return linear_grid(source_of_codes(value))


def is_low_bit(linear: Linear) -> bool:
    """Whether its weights are known, on a grid with one step or with one for each filter."""
    grid = linear.weight.grid if linear.weight.constant is not None else None
    return grid is not None and (grid.axis in (None, 0) or linear.is_transposed)


def takes_codes(node: Node) -> bool:
    """Whether it is a layer with low-bit weights whose input is codes."""
    linear = Linear.of(node)
    return bool(linear and is_low_bit(linear) and grid_of_codes(linear.data))


def layer_input(layer: Node) -> Grid:
    """The grid of one that `takes_codes`."""
    grid = grid_of_codes(layer.inputs[0])
    assert grid is not None
    return grid
