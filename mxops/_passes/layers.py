"""Finds the layers whose weights are known, each with the nodes after it that it can absorb."""

from __future__ import annotations

from collections.abc import Callable, Container
from dataclasses import dataclass, field

from mxops._core import Array
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import Add, Affine, Clip, Linear, Pool

import numpy as np


@dataclass(eq=False)
class Layer:
    """Its `output` is ``pool(clip(gain * products + bias + residual))``."""

    node: Node
    linear: Linear
    output: Value
    gain: Array
    """For each slice of the weights' axis 0."""
    bias: Array | None
    """None if it is computed from the input."""
    residual: Value | None = None
    clip: Clip = field(default_factory=Clip)
    pool: Pool | None = None
    absorbed: list[Node] = field(default_factory=list)

    @property
    def is_low_bit(self) -> bool:
        """Whether its weights have a grid with one step, or with one for each filter."""
        grid = self.linear.weight.grid
        is_by_filter = grid is not None and (grid.axis in (None, 0) or self.linear.is_transposed)
        return is_by_filter and not (grid and grid.is_lopsided)


def find_layers(graph: Graph, accepts: Callable[[Layer, object], bool]) -> list[Layer]:
    """In the graph's order. `accepts` says whether the target's layer can take in such a kind."""
    layers = []
    taken: set[Node] = set()
    for node in graph:
        linear = Linear.of(node)
        if not linear or linear.weight.constant is None or node.output.constant is not None:
            continue
        filters = len(linear.weight.constant)
        bias = linear.bias.constant if linear.bias else np.zeros(filters)
        bias = None if bias is None else bias.astype(float).ravel()
        layers.append(layer := Layer(node, linear, node.output, np.ones(filters), bias))
        while reader := _absorb_next(layer, accepts, taken):
            taken.add(reader)
            layer.absorbed.append(reader)
            layer.output = reader.output
    return layers


def _absorb_next(
    layer: Layer, accepts: Callable[[Layer, object], bool], taken: Container[Node]
) -> Node | None:
    node = layer.output.sole_reader
    if node is None or node in taken or layer.bias is None or layer.linear.is_transposed:
        return None
    kind = Affine.of(node) or Add.of(node) or Clip.of(node) or Pool.of(node)
    if kind is None or not accepts(layer, kind):
        return None
    is_ordinary = not layer.linear.has_channels_last
    is_linear = layer.residual is None and layer.clip == Clip() and layer.pool is None
    if isinstance(kind, Affine):
        fits = is_ordinary or not (kind.gain.ndim or kind.shift.ndim)
        if not fits or not is_linear:
            return None
        layer.gain, layer.bias = layer.gain * kind.gain, layer.bias * kind.gain + kind.shift
    elif isinstance(kind, Add) and is_linear and is_ordinary:
        layer.residual = kind.right if kind.left is layer.output else kind.left
    elif isinstance(kind, Clip):  # It keeps order, so it may as well come before the pooling.
        layer.clip = layer.clip.then(kind)
    elif isinstance(kind, Pool) and kind.kind == "max" and layer.pool is None and is_ordinary:
        layer.pool = kind
    else:
        return None
    return node
