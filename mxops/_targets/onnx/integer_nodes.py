"""The ONNX nodes for what an `IntegerPlan` holds as integers."""

from __future__ import annotations

from mxops._core import Array
from mxops._graph import Grid
from mxops._graph.grid import MAX_BITS
from mxops._targets.onnx.builder import Builder
from mxops._targets.onnx.integer_weights import IntegerWeights
from mxops._targets.onnx.stock import convert_stock
from mxops._targets.onnx.stock.layers import as_rows
from mxops._targets.onnx.stock.site import NodeSite

import numpy as np


def _scale_and_zero(builder: Builder, grid: Grid) -> tuple[str, str]:
    return builder.constant(grid.spacing, "float32"), builder.constant(grid.zero, "uint8")


def quantize(builder: Builder, x: str, grid: Grid) -> str:
    codes = builder.emit("QuantizeLinear", x, *_scale_and_zero(builder, grid))
    if grid.bits == MAX_BITS:
        return codes
    return builder.emit("Clip", codes, *(builder.constant(n, "uint8") for n in (0, grid.top)))


def dequantize(builder: Builder, codes: str, grid: Grid) -> str:
    return builder.emit("DequantizeLinear", codes, *_scale_and_zero(builder, grid))


def expand(builder: Builder, codes: str, scale: Array, zero: float, dtype: str) -> str:
    """Unlike DequantizeLinear, ONNX Runtime folds this if it can, and sees no pattern in it."""
    values = builder.cast(codes, dtype)
    if zero:
        values = builder.emit("Sub", values, builder.constant(zero, dtype))
    return builder.emit("Mul", values, builder.constant(scale, dtype))


def expand_weights(builder: Builder, weights: IntegerWeights, dtype: str) -> str:
    codes = builder.constant(weights.codes, weights.codes.dtype)
    scale = weights.along_filters(weights.scale) if np.ptp(weights.scale) else weights.scale[0]
    return expand(builder, codes, scale, weights.zero, dtype)


def integer_convolution(
    site: NodeSite, grid: Grid, weights: IntegerWeights, bias: Array | None
) -> str:
    def dequantized(codes: Array, scale: Array) -> str:
        # ONNX Runtime may rewrite these in place, and fails if they are shared.
        arrays = codes, scale.astype(np.float32), np.zeros(scale.shape, codes.dtype)
        return site.emit("DequantizeLinear", *map(site.builder.own_constant, arrays), axis=0)

    site.inputs[1] = dequantized(weights.codes, weights.scale)
    if bias is not None:
        unit = weights.scale.astype(np.float32) * grid.spacing.astype(np.float32)
        site.inputs[2] = dequantized(np.rint(bias / unit.astype(float)).astype(np.int32), unit)
    return convert_stock(site)[0]


def integer_dense(site: NodeSite, data: str, grid: Grid, weights: IntegerWeights) -> str:
    """Not as a Gemm of dequantized codes, whose bias ONNX Runtime would round."""
    weights = weights.unsigned() if weights.can_saturate else weights
    codes = site.builder.own_constant(weights.codes.T)
    zeros = (
        site.constant(grid.zero, "uint8"),
        site.constant(weights.zero, weights.codes.dtype),
    )
    sums = site.emit("MatMulInteger", as_rows(site, data), codes, *zeros)
    result = expand(site.builder, sums, weights.scale * grid.spacing, 0, "float32")
    return site.emit("Add", result, site.inputs[2]) if len(site.inputs) > 2 else result
