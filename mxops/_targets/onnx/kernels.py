"""The forms in which a layer can run on integers, and which of them it allows."""

from __future__ import annotations

from dataclasses import dataclass

from mxops._core import Array
from mxops._graph import Node, Value
from mxops._graph.kinds import Affine, Clip
from mxops._targets.onnx.paths import layer_input, linear_grid, path_from
from mxops._targets.onnx.weights import IntegerWeights, bias_of, can_saturate

import numpy as np

BIAS_PRECISION = 0.02
"""A fused layer rounds its bias. This is the most, in steps of the quantizer after it."""
LEAST_FILTERS, FILTERS_AT_ONCE, CHANNELS_AT_ONCE = 16, 8, 4
"""With other numbers, ONNX Runtime copies out each window, and takes 2 to 4 times as long."""


@dataclass(frozen=True)
class Fused:
    """A layer on dequantized integers, in which a runtime finds its integer kernel."""

    weights: IntegerWeights
    is_halved: bool
    """Whether each weight is split in two, so that none can saturate."""
    bias: Array
    """In units of the sums."""
    slack: float
    """By how much that moves the output."""
    path: list[Value]
    """From the output to the input of its quantizer, which only a dense layer may lack."""
    ceilings: Array | None
    """Each filter's highest code, if the kernel does the work of a ReLU6 and the gains after it."""
    spare_filters: int
    spare_channels: int
    """Both are of zeros, to make up the numbers that the quick kernel takes."""


@dataclass(frozen=True)
class Sums:
    """A layer that gives its integer sums, to be scaled in float."""

    weights: IntegerWeights
    can_saturate: bool
    by_rows: bool
    """As a product with the channels last. Else as a convolution."""


def fused(node: Node, weights: IntegerWeights, may_round: bool, is_tied: bool) -> Fused | None:
    is_halved, bias = can_saturate(node, weights), bias_of(node)
    path, gains, bound = _path_through_gains(node)
    output = linear_grid(path[-1].sole_reader)
    if node.op == "FullyConnected":
        fits = may_round and not is_halved and len(node.output.shape) == 2
    else:
        is_plain = node.op == "Convolution" and output is not None
        fits = is_plain and not (is_halved and node.settings["num_group"] > 1)
    if not fits or weights.codes.dtype != np.int8 or bias is None or not np.isfinite(bias).all():
        return None

    weights, bias, ceilings = weights.times(gains), bias * gains, None
    if output and bound:
        # The codes are raised to end at 255, where they saturate, and are lowered afterwards.
        ceilings = np.rint(bound * gains / output.spacing).clip(0, 255) * np.ones(len(bias))
        bias += (255 - ceilings) * output.spacing
    step = layer_input(node).spacing
    weights = (weights if is_tied else weights.with_positive_scales()).with_room_for(bias / step)
    unit = (weights.scale.astype("f") * step.astype("f")).astype(float)
    whole = np.rint(bias / unit)
    slack = float(np.abs(whole * unit - bias).max())
    if may_round or (output and slack <= BIAS_PRECISION * output.spacing):
        return Fused(weights, is_halved, whole, slack, path, ceilings, *_spares(node, is_halved))
    return None


def _spares(layer: Node, is_halved: bool) -> tuple[int, int]:
    filters, channels, *window = layer.inputs[1].shape
    if max(window, default=1) == 1 or layer.settings["num_group"] > 1:
        return 0, 0
    spare_filters = max(LEAST_FILTERS - filters, -filters % FILTERS_AT_ONCE)
    return spare_filters, -channels * (2 if is_halved else 1) % CHANNELS_AT_ONCE


def sums(node: Node, weights: IntegerWeights, has_channels_last: bool) -> Sums | None:
    """With a window they are slow. In float, safe weights stay integers to OpenVINO."""
    is_unsafe, given = can_saturate(node, weights), node.settings
    if weights.codes.dtype != np.int8:
        return None
    if node.op == "FullyConnected":
        return Sums(weights, is_unsafe, by_rows=True)
    is_pointwise = {given["num_group"], *given["kernel"], *given["stride"]} == {1}
    if node.op == "Convolution" and is_pointwise and is_unsafe and not any(given["pad"]):
        is_one_pixel = set(node.output.shape[2:]) == {1}
        return Sums(weights, is_unsafe, by_rows=has_channels_last or is_one_pixel)
    return None


def _path_through_gains(layer: Node) -> tuple[list[Value], Array, float | None]:
    """With any gains that a ReLU6 has held up, and its bound."""
    path = path_from(layer.output)
    bounds, scaling = Clip.of(path[-1].producer), path[-1].sole_reader
    affine = Affine.of(scaling) if scaling and len(path) == 2 else None
    if scaling and affine and bounds and bounds.rectifies and bounds.high < np.inf:
        grid = linear_grid(scaling.output.sole_reader)
        if affine.is_gain and layer.op == "Convolution" and grid and grid.zero == 0:
            return [*path, scaling.output], affine.gain, bounds.high
    return path, np.ones(()), None
