"""Rounds a layer's weights again, to as many levels as every processor multiplies exactly."""

from __future__ import annotations

from mxops._calibration.rounding import Rounder
from mxops._core import Array
from mxops._graph import Graph, Node
from mxops._graph.kinds import Linear
from mxops._targets.onnx.plan import input_grid
from mxops._targets.onnx.weights import INT8, IntegerWeights, bias_of, safe_code, set_weights

import numpy as np

LIKENESS = 0.8
"""The correlation that is assumed between neighbouring pixels."""


def narrow_weights(graph: Graph, node: Node, means: Array, gains: Array | None) -> None:
    """`gains` multiply the channels of the input. `means` are those of the product."""
    linear, data = Linear.of(node), input_grid(node)
    assert linear is not None
    assert data is not None
    old, limit = IntegerWeights.of(linear.weight), safe_code(node, data)
    if gains is None and old.codes.dtype == np.int8 and old.largest_code <= limit:
        return
    # From the codes alone, so that tied layers with other scales get the same.
    factors = np.ones(()) if gains is None else _along_inputs(node, gains, old)
    exact = (old.codes.astype(np.float32) - old.zero) * factors.astype(np.float32)
    codes, steps = _rounded(exact, old.axis, Rounder(8 if limit >= INT8.max else 7))
    new = IntegerWeights(codes, old.scale * steps, 0, old.axis)
    bias = None if linear.is_transposed or linear.has_channels_last else bias_of(linear)
    if bias is not None:
        lost = (old.values() - new.values() / factors) * _along_inputs(node, means, old)
        bias += lost.reshape(len(lost), -1).sum(axis=1)
    set_weights(graph, node, new, bias)


def _along_inputs(node: Node, vector: Array, weights: IntegerWeights) -> Array:
    """A number for each channel of the input, shaped to broadcast with the weights."""
    (filters, width, *kernel), vector = weights.codes.shape, vector.reshape(-1)
    taps = (1,) * len(kernel)
    if vector.size == 1 or node.op == "Deconvolution":
        return vector.reshape(-1, 1, *taps)
    if node.op == "FullyConnected":
        return vector.repeat(width // len(vector))
    by_group = vector.reshape(-1, width, *taps)
    return by_group.repeat(filters // len(by_group), axis=0)


def _rounded(exact: Array, axis: int, rounder: Rounder) -> tuple[Array, Array]:
    """The codes, and a step for each slice of `axis`. A kernel's taps make up for each other."""
    slices = np.moveaxis(exact, axis, 0).reshape(1, exact.shape[axis], -1)
    steps = rounder.steps(slices, np.ones((1, slices.shape[2]))).ravel()
    steps = np.where(steps > 0, steps, 1)
    scaled = exact / steps.reshape(-1, *[1] * (exact.ndim - 1 - axis))
    taps = np.indices(exact.shape[2:] or (1,)).reshape(max(exact.ndim - 2, 1), -1)
    distances = np.abs(taps[:, :, None] - taps[:, None]).sum(axis=0)
    factor = np.linalg.cholesky(LIKENESS**distances).astype(np.float32)
    levels = rounder.with_feedback(scaled.reshape(1, -1, len(factor)), factor[None])
    return levels.reshape(exact.shape).astype(np.int8), steps
