"""A layer's weights as bytes, with a scale for each filter."""

from __future__ import annotations

import dataclasses
import hashlib
from dataclasses import dataclass

from mxops._core import Array
from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.grid import MAX_BITS
from mxops._graph.kinds import Affine, Linear
from mxops._targets.onnx.paths import is_low_bit, layer_input

import numpy as np

INT8 = np.iinfo(np.int8)
LARGEST_PAIR = np.iinfo(np.int16).max
"""Without VNNI, x86 adds each two products of a byte and an int8 in 16 bits, and saturates."""
SAFE_CODE = LARGEST_PAIR // (2 * 255)
LARGEST_BIAS = 2**30
"""In units of the integer sum, which has 32 bits."""


@dataclass(frozen=True)
class IntegerWeights:
    """``weights = scale * (codes - zero)``"""

    codes: Array
    """int8 with a zero of 0, if they fit. Else uint8."""
    scale: Array
    """One for each slice of `axis`."""
    zero: float = 0
    axis: int = 0

    @classmethod
    def of(cls, weight: Value) -> IntegerWeights:
        """From a constant on a grid. Few levels are spread out, so that a bias rounds finely."""
        grid = weight.grid
        assert grid is not None
        unsigned, axis = grid.encode(np.asarray(weight.constant)), grid.axis or 0
        scale, factor = grid.spacing * np.ones(unsigned.shape[axis]), 1 if grid.holds_zero else 2
        codes = unsigned.astype(np.int16) * factor - int(grid.zero * factor)
        if codes.min() < INT8.min or codes.max() > INT8.max:
            return cls(unsigned, scale, grid.zero, axis)
        spread = 1 << max((SAFE_CODE // max(_largest(codes), 1)).bit_length() - 1, 0)
        return cls((codes * spread).astype(np.int8), scale / (factor * spread), 0, axis)

    @property
    def digest(self) -> bytes:
        """Tied layers have the same."""
        return hashlib.sha256(repr(self.codes.shape).encode() + self.codes.tobytes()).digest()

    def times(self, gains: Array) -> IntegerWeights:
        return dataclasses.replace(self, scale=self.scale * gains)

    def with_positive_scales(self) -> IntegerWeights:
        """Some runtimes want those. A filter that holds -128 cannot change its sign."""
        can_turn = self.codes.reshape(len(self.codes), -1).min(axis=1) > INT8.min
        signs = np.where((self.scale < 0) & can_turn, -1, 1).astype(np.int8)
        return IntegerWeights(self.codes * self.along_filters(signs), self.scale * signs)

    def with_room_for(self, bias: Array) -> IntegerWeights:
        """Coarser for a filter so faint that `bias`, in whole scales, would overflow."""
        least = np.maximum(np.abs(bias) / LARGEST_BIAS, 1e-30)
        scale = np.where(np.abs(self.scale) < least, least, self.scale)
        codes = np.rint(self.codes * self.along_filters(self.scale / scale))
        return IntegerWeights(codes.astype(np.int8), scale)

    def along_filters(self, vector: Array) -> Array:
        return vector.reshape((-1,) + (1,) * (self.codes.ndim - 1 - self.axis))

    def values(self) -> Array:
        return np.asarray(self.along_filters(self.scale) * (self.codes.astype(float) - self.zero))


def _largest(codes: Array) -> int:
    return max(int(codes.max()), -int(codes.min()))


def safe_code(layer: Node) -> int:
    """The largest weight that cannot saturate. A depthwise layer has no two channels to add."""
    filters, channels, *_ = layer.inputs[1].shape
    is_depthwise = (
        layer.op == "Convolution" and layer.settings["num_group"] == filters > channels == 1
    )
    return -INT8.min if is_depthwise else LARGEST_PAIR // (2 * layer_input(layer).top)


def can_saturate(layer: Node, weights: IntegerWeights) -> bool:
    return weights.codes.dtype != np.int8 or _largest(weights.codes) > safe_code(layer)


def bias_of(layer: Node) -> Array | None:
    """In float64, for each slice of the weights' axis 0. None if it is computed from the input."""
    _, weight, *biases = layer.inputs
    bias = biases[0].constant if biases else np.zeros(weight.shape[0])
    return None if bias is None else bias.astype(float).ravel()


def set_weights(graph: Graph, node: Node, weights: IntegerWeights, bias: Array | None) -> None:
    """The layer gets parameters of its own. With no `bias`, it keeps the one that it has."""
    (data, _, *biases), dtype = node.inputs, node.output.dtype
    weight = graph.add_parameter(f"{node.name}_weight", weights.values().astype(dtype))
    zero = 128 if weights.codes.dtype == np.int8 else weights.zero
    weight.grid = Grid(MAX_BITS, weights.scale, zero, axis=weights.axis)
    if bias is not None:
        biases = [graph.add_parameter(f"{node.name}_bias", bias.astype(dtype))]
    node.become(node.op, data, weight, *biases, **{**node.attributes, "no_bias": not biases})


def scale_filters(graph: Graph, node: Node, gains: Array, bias: Array | None) -> None:
    set_weights(graph, node, IntegerWeights.of(node.inputs[1]).times(gains), bias)


def fold_into_layers(graph: Graph) -> None:
    """A low-bit layer takes the BatchNorm and the gains after it into its scales and its bias."""
    for layer, linear in [(node, each) for node in graph if (each := Linear.of(node))]:
        bias = linear.bias.constant if linear.bias else np.zeros(())
        if linear.is_transposed or not is_low_bit(linear) or bias is None:
            continue
        node, gains = layer, np.ones(len(np.asarray(linear.weight.constant)))
        bias = gains * bias.ravel()
        while (reader := node.output.sole_reader) and (affine := Affine.of(reader)):
            if linear.has_channels_last and (affine.gain.ndim or affine.shift.ndim):
                break
            node, gains, bias = reader, gains * affine.gain, bias * affine.gain + affine.shift
        if node is not layer:
            node.become(layer.op, *layer.inputs, **layer.attributes)
            scale_filters(graph, node, gains, bias)
