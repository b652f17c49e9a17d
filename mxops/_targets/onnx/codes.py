"""The ONNX nodes for what an `IntegerPlan` holds as integers."""

from __future__ import annotations

from mxops._core import Array
from mxops._graph import Grid
from mxops._graph.kinds import Clip
from mxops._targets.onnx.builder import Builder
from mxops._targets.onnx.plan import Kernel
from mxops._targets.onnx.stock import convert_stock
from mxops._targets.onnx.stock.layers import as_rows
from mxops._targets.onnx.stock.site import NodeSite
from mxops._targets.onnx.weights import IntegerWeights

import numpy as np


def _scale_and_zero(builder: Builder, grid: Grid) -> tuple[str, str]:
    return builder.constant(grid.spacing, "float32"), builder.constant(grid.zero, "uint8")


def quantize(builder: Builder, x: str, grid: Grid) -> str:
    """To all codes of a byte, even if the grid has fewer."""
    return builder.emit("QuantizeLinear", x, *_scale_and_zero(builder, grid))


def dequantize(builder: Builder, codes: str, grid: Grid) -> str:
    return builder.emit("DequantizeLinear", codes, *_scale_and_zero(builder, grid))


def clip(builder: Builder, codes: str, grid: Grid, bounds: Clip) -> str:
    """To the grid's levels that the bounds round to. Those at its top are left to its quantizer."""
    low, high = np.clip(
        np.rint(np.array([bounds.low, bounds.high]) / grid.spacing) + grid.zero, 0, 255
    )
    if low == 0 and high >= grid.top:
        return codes
    return builder.emit("Clip", codes, *(builder.constant(n, "uint8") for n in (low, high)))


def limit(builder: Builder, codes: str, grid: Grid) -> str:
    if grid.top == 255:
        return codes
    return builder.emit("Clip", codes, *(builder.constant(n, "uint8") for n in (0, grid.top)))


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


def integer_convolution(site: NodeSite, data: str, grid: Grid, kernel: Kernel) -> str:
    def dequantized(codes: str, scale: Array, dtype: str) -> str:
        zeros = site.constant(np.zeros(scale.shape), dtype)
        return site.emit("DequantizeLinear", codes, site.constant(scale, "float32"), zeros, axis=0)

    codes, scale = site.constant(kernel.weights.codes, "int8"), kernel.weights.scale.astype("f")
    if kernel.can_saturate:
        # Each channel comes twice, with half of its weights. As uint8 they would be slower.
        site.inputs[0] = dequantize(site.builder, site.emit("Concat", data, data, axis=1), grid)
        whole = site.cast(codes, "int32")
        half = site.emit("Div", whole, site.constant(2, "int32"))
        codes = site.cast(site.emit("Concat", half, site.emit("Sub", whole, half), axis=1), "int8")
    site.inputs[1:] = [dequantized(codes, scale, "int8")]
    if kernel.bias is not None:
        unit = scale * grid.spacing.astype("f")
        site.inputs.append(dequantized(site.constant(kernel.bias, "int32"), unit, "int32"))
    return convert_stock(site)[0]


def integer_dense(site: NodeSite, data: str, grid: Grid, kernel: Kernel) -> str:
    """Not as a Gemm of dequantized codes, whose bias ONNX Runtime would round."""
    weights = kernel.weights.unsigned() if kernel.can_saturate else kernel.weights
    dtype = weights.codes.dtype
    zeros = site.constant(grid.zero, "uint8"), site.constant(weights.zero, dtype)
    codes = site.constant(weights.codes.T, dtype)
    sums = site.emit("MatMulInteger", as_rows(site, data), codes, *zeros)
    result = expand(site.builder, sums, weights.scale * grid.spacing, 0, "float32")
    return site.emit("Add", result, site.inputs[2]) if len(site.inputs) > 2 else result
