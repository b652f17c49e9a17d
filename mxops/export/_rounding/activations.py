"""Rounds to a byte what integer nodes give, where the model has no quantizer right after them.

Each value gets one grid, for all its readers. So the 8-bit quantizers that read it give way, and
the gains before those go into their layers' weights.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from mxops._core import Array
from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.grid import MAX_BITS
from mxops._graph.kinds import Add, Affine, Clip, Concat, Linear
from mxops._targets.onnx.paths import (
    grid_of_codes,
    linear_grid,
    moves_codes,
    path_from,
    takes_codes,
)
from mxops._targets.onnx.weights import bias_of, scale_filters
from mxops.export._rounding.sensitivity import coarsest_steps
from mxops.export._rounding.statistics import Statistics, slopes_of

import numpy as np

MERE_ROUNDING = 1.0
"""A mean squared error, in steps. A quantizer with more clips, which may be what it is for."""
NARROW_SHARE, FEWEST_LEVELS = 0.1, 8
"""With no quantizer to judge by, all but this share of the channels must keep so many levels."""


def values_to_watch(graph: Graph) -> Iterator[Value]:
    for node in graph:
        if linear_grid(node):
            yield node.inputs[0]
        elif _is_convolution(node) or _is_between_layers(node):
            yield path_from(node.output)[-1]


def _is_convolution(node: Node) -> bool:
    return node.op == "Convolution" and takes_codes(node)


def _is_between_layers(node: Node) -> bool:
    is_float = node.output.dtype == "float32" and node.output.constant is None
    return is_float and bool(
        Add.of(node) or Concat.of(node) or Clip.of(node) or slopes_of(node).size
    )


def _gains_of(node: Node | None, quantizers: Container[Node]) -> Array | None:
    """If it applies those for one of the quantizers, whose layers can take them in."""
    affine = Affine.of(node) if node else None
    if not node or not affine or affine.shift.any() or not affine.gain.all():
        return None
    quantizer = node.output.sole_reader
    if quantizer is None or quantizer not in quantizers:
        return None
    for reader in quantizer.output.readers:
        linear = Linear.of(reader)
        if not linear or not takes_codes(reader) or linear.has_channels_last:
            return None
    return affine.gain


class Rounding:
    def __init__(self, graph: Graph, statistics: Mapping[Value, Statistics]) -> None:
        self._graph, self._statistics, self._coarsest = graph, statistics, coarsest_steps(graph)
        grids = {node: grid for node in graph if (grid := linear_grid(node))}
        self._of_bytes = {node for node, grid in grids.items() if grid.bits == MAX_BITS}
        self._replaceable = {
            node
            for node in self._of_bytes
            if statistics[node.inputs[0]].error_on(grids[node]) <= MERE_ROUNDING
        }
        self._ends = {node: path_from(node.output)[-1] for node in graph}
        self._input_gains: dict[Node, Array] = {}

    def run(self) -> dict[Node, Array]:
        """Returns, by layer, what the weights must multiply the input's channels by."""
        for node in self._graph:
            end = self._ends[node]
            if linear_grid(end.sole_reader):
                continue
            if _is_convolution(node):
                needs_rounding = not self._take_gains_before_clip(node)
            else:
                has_codes = _is_between_layers(node) and any(map(grid_of_codes, node.inputs))
                # A PReLU runs in float, and so can gains after it.
                stays_float = (
                    slopes_of(node).size > 1
                    and _gains_of(end.sole_reader, self._replaceable) is not None
                )
                needs_rounding = has_codes and not stays_float and len(end.readers) > end.is_output
            if needs_rounding:
                self._round(end)
        return self._input_gains

    def _round(self, value: Value) -> None:
        seen = self._statistics[value]
        if not seen.values.size:
            return
        graph, grid = self._graph, seen.byte_grid()
        if grid.step > self._coarsest_step(value):
            return
        step = graph.add_parameter(f"{value.name}_step", np.array([grid.step], np.float32))
        levels = {"op_type": "mxops_fake_quantize", "bits": grid.bits, "zero_point": grid.zero}
        rounded = graph.add(CUSTOM, f"{value.name}_byte", value, step, **levels).typed_like(value)
        rounded.grid = grid
        if value.is_output:
            rounded.producer.name, value.producer.name = value.name, rounded.name
        value.hand_over(rounded)
        self._replace_quantizers_of(rounded)

    def _coarsest_step(self, value: Value) -> float:
        if value in self._coarsest:
            return self._coarsest[value]
        ranges = self._statistics[value].highs - self._statistics[value].lows
        return (
            float(np.quantile(ranges[ranges > 0], NARROW_SHARE)) / FEWEST_LEVELS
            if ranges.any()
            else 0
        )

    def _replace_quantizers_of(self, value: Value) -> None:
        for reader in dict.fromkeys(value.readers):
            if reader in self._replaceable:
                self._graph.replace(reader.output, value)
            elif (gains := _gains_of(reader, self._replaceable)) is not None:
                quantized = reader.output.readers[0].output
                self._input_gains.update(dict.fromkeys(quantized.readers, gains))
                self._graph.replace(quantized, value)
            elif moves_codes(reader) and reader.inputs[0] is value:
                self._replace_quantizers_of(reader.output)

    def _take_gains_before_clip(self, layer: Node) -> bool:
        """After a ReLU6 they are raised until the top level does its work, and then can pass it."""
        clipping = layer.output.sole_reader
        scaling = clipping.output.sole_reader if clipping else None
        bounds, bias = Clip.of(clipping) if clipping else None, bias_of(layer)
        gains = _gains_of(scaling, self._of_bytes)  # The quantizer stays, so it may clip.
        if not (scaling and bounds and bounds.rectifies):
            return False
        if gains is None or bias is None or gains.min() < 0:
            return False
        quantized = scaling.output.readers[0].output
        assert quantized.grid is not None
        raised = np.maximum(
            gains, quantized.grid.decode(np.array(quantized.grid.top)) / bounds.high
        )
        self._input_gains.update(dict.fromkeys(quantized.readers, gains / raised))
        scale_filters(self._graph, layer, raised, bias * raised)
        scaling.become("Activation", layer.output, act_type="relu")
        return True
