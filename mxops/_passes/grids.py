"""Finds the values that lie on few levels, which are known before the graph runs."""

from __future__ import annotations

import math

from mxops._graph import CUSTOM, Graph, Grid, Node, Value
from mxops._graph.grid import MAX_BITS
from mxops._graph.kinds import Concat, Pad, Pool, Quantize, is_identity, keeps_levels
from mxops._passes.fold import compute_constants
from mxops.ops.fake_quantize import FakeQuantizeChannelsProp, FakeQuantizeProp
from mxops.ops.quantize import QuantizeActivationProp, QuantizeWeightProp

import numpy as np


def mark_grids(graph: Graph) -> None:
    compute_constants(graph)
    for node in graph:
        if quantizer := Quantize.of(node):
            node.output.grid = _stated(node, quantizer) if quantizer.bits <= MAX_BITS else None
        elif node.inputs and (grid := node.inputs[0].grid):
            node.output.grid = grid if is_identity(node) else _passed_on(node, grid)


def clip_before_windows(graph: Graph) -> None:
    """For a runtime that has one zero point for all channels. The values stay the same."""
    for node in graph:
        grid = node.output.grid
        if not grid or grid.windows is None:
            continue
        node.output.grid = grid.without_windows
        if not isinstance(node.operator, FakeQuantizeChannelsProp):
            continue
        (data, step, lows), (top, windows) = node.inputs, grid.in_use
        for side, level in (("maximum", -windows), ("minimum", top - windows)):
            bounds = (level * grid.step).reshape(lows.shape).astype(data.dtype)
            bound = graph.add_parameter(f"{node.name}_{side}_bound", bounds)
            data = graph.add(f"broadcast_{side}", f"{node.name}_{side}", data, bound)
            data.typed_like(node.output)
        plain = FakeQuantizeProp(bits=grid.bits, zero_point=grid.zero)
        node.become(CUSTOM, data, step, op_type=plain.op_type, **plain.attributes())


def share_quantizers(graph: Graph) -> None:
    """Layers that quantize one value alike then read the same codes."""
    first: dict[object, Value] = {}
    for node in graph:
        value = node.output
        kind = Quantize.of(node)
        if kind and kind.treats_pixels_alike and value.grid and not value.is_output:
            earlier = first.setdefault((node.inputs[0], node.label, value.grid.key), value)
            if earlier is not value:
                graph.replace(value, earlier)


def _stated(node: Node, quantizer: Quantize) -> Grid | None:
    operator, bits = quantizer.operator, quantizer.bits
    if isinstance(operator, QuantizeActivationProp):
        return Grid(bits, np.array(1.0), 0, operator.steps)
    if isinstance(operator, QuantizeWeightProp) and bits > 1:
        return Grid(bits, np.array(2.0), operator.steps / 2, operator.steps)
    if isinstance(operator, QuantizeWeightProp):
        if (weights := node.output.constant) is None:
            return None
        sizes = np.abs(weights.reshape(len(weights), -1)[:, 0].astype(float))
        axis = None if operator.per == "tensor" else 0
        return Grid(1, np.array(2 * sizes[0] if axis is None else 2 * sizes), 0.5, 1, axis)
    if isinstance(operator, FakeQuantizeProp):
        if (steps := node.inputs[1].constant) is None:
            return None
        axis = (operator.axis or 0) % len(node.output.shape) if steps.size > 1 else None
        step = steps.astype(float).reshape(() if axis is None else -1)
        if operator.is_binary:
            return Grid(1, np.array(2 * step), 0.5, 1, axis)
        return Grid(bits, step, -operator.bounds[0], 1, axis)
    if isinstance(operator, FakeQuantizeChannelsProp):
        steps, lows = (value.constant for value in node.inputs[1:])
        if steps is None or lows is None or bits == MAX_BITS:
            return None
        windows = np.abs(lows.astype(float).ravel())
        return Grid(bits + 1, steps.astype(float).reshape(()), operator.top, windows=windows)
    return Grid(1, np.array(2.0), 0.5)


def _passed_on(node: Node, grid: Grid) -> Grid | None:
    """From the grid of the first input."""
    if grid.axis is not None:
        return None
    is_shared = all(value.grid and value.grid.key == grid.key for value in node.inputs)
    grid = grid.without_windows
    if keeps_levels(node) or (Concat.of(node) and is_shared):
        return grid
    if pad := Pad.of(node):
        return grid if pad.value is None or grid.holds(pad.value) else None
    # Not a global one, whose window would follow the size of the image.
    if (pool := Pool.of(node)) and pool.kind == "avg":
        is_uniform = not pool.rounds_up and (pool.counts_padding or not any(pool.pad))
        return _of_means(grid, math.prod(pool.kernel)) if is_uniform else None
    return None


def _of_means(grid: Grid, count: int) -> Grid | None:
    """The mean of n values lies on levels that are n times finer."""
    parts = 1 if grid.holds_zero else 2
    least, most = (int(count * parts * (code - grid.zero)) for code in (0, grid.top))
    bits = max(most, -least - 1).bit_length() + (least < 0)
    zero, step = 2 ** (bits - 1) if least < 0 else 0, np.array(grid.step / parts)
    return Grid(bits, step, zero, grid.gain * count) if bits <= MAX_BITS else None
