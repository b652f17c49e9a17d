"""The ONNX nodes for what an `IntegerPlan` holds as integers."""

from __future__ import annotations

from dataclasses import dataclass

from mxops._core import Array
from mxops.export.low_bit import MAX_BITS, Levels
from mxops.export.onnx.builder import Builder
from mxops.export.onnx.integer_weights import IntegerWeights
from mxops.export.onnx.stock import convert_stock
from mxops.export.onnx.stock.layers import as_rows
from mxops.export.onnx.stock.site import Site

import numpy as np


@dataclass(frozen=True)
class Codes:
    """A tensor of uint8."""

    name: str
    levels: Levels


def _scale_and_zero(builder: Builder, levels: Levels) -> tuple[str, str]:
    return builder.constant(levels.scale, "float32"), builder.constant(levels.zero, "uint8")


def quantize(builder: Builder, x: str, levels: Levels) -> Codes:
    codes = builder.emit("QuantizeLinear", x, *_scale_and_zero(builder, levels))
    if levels.bits < MAX_BITS:
        bounds = (builder.constant(bound, "uint8") for bound in (0, 2**levels.bits - 1))
        codes = builder.emit("Clip", codes, *bounds)
    return Codes(codes, levels)


def dequantize(builder: Builder, codes: Codes) -> str:
    return builder.emit("DequantizeLinear", codes.name, *_scale_and_zero(builder, codes.levels))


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
    site: Site, data: Codes, weights: IntegerWeights, bias: Array | None
) -> str:
    def dequantized(codes: Array, scale: Array) -> str:
        # ONNX Runtime may rewrite these in place, and fails if they are shared.
        arrays = codes, scale.astype(np.float32), np.zeros(scale.shape, codes.dtype)
        return site.emit("DequantizeLinear", *map(site.builder.own_constant, arrays), axis=0)

    site.inputs[1] = dequantized(weights.codes, weights.scale)
    if bias is not None:
        unit = weights.scale.astype(np.float32) * data.levels.scale.astype(np.float32)
        site.inputs[2] = dequantized(np.rint(bias / unit.astype(float)).astype(np.int32), unit)
    return convert_stock(site)[0]


def integer_dense(site: Site, data: Codes, weights: IntegerWeights) -> str:
    """Not as a Gemm of dequantized codes, whose bias ONNX Runtime would round."""
    weights = weights.unsigned() if weights.can_saturate else weights
    codes = site.builder.own_constant(weights.codes.T)
    zeros = (
        site.constant(data.levels.zero, "uint8"),
        site.constant(weights.zero, weights.codes.dtype),
    )
    sums = site.emit("MatMulInteger", as_rows(site, data.name), codes, *zeros)
    result = expand(site.builder, sums, weights.scale * data.levels.scale, 0, "float32")
    return site.emit("Add", result, site.inputs[2]) if len(site.inputs) > 2 else result
