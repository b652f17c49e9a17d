"""The ONNX nodes for what an `IntegerPlan` holds as integers."""

from __future__ import annotations

import dataclasses

from mxops._core import Array
from mxops._graph import Grid
from mxops._graph.kinds import Clip
from mxops._targets.onnx.builder import Builder
from mxops._targets.onnx.plan import Fused, Sums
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


def expand_weights(builder: Builder, weights: IntegerWeights, dtype: str, is_veiled: bool) -> str:
    """OpenVINO finds bytes that are cast to float, but not by way of int32."""
    codes = builder.constant(weights.codes, weights.codes.dtype)
    scale = weights.along_filters(weights.scale) if np.ptp(weights.scale) else weights.scale[0]
    codes = builder.cast(codes, "int32") if is_veiled else codes
    return expand(builder, codes, scale, weights.zero, dtype)


def fused_layer(site: NodeSite, data: str, grid: Grid, kernel: Fused, output: Grid | None) -> str:
    def dequantized(codes: str, scale: Array, dtype: str) -> str:
        zeros = site.constant(np.zeros(scale.shape), dtype)
        return site.emit("DequantizeLinear", codes, site.constant(scale, "float32"), zeros, axis=0)

    builder, is_dense = site.builder, site.op == "FullyConnected"
    codes, scale = site.constant(kernel.weights.codes, "int8"), kernel.weights.scale.astype("f")
    if kernel.is_halved:
        data, whole = site.emit("Concat", data, data, axis=1), site.cast(codes, "int32")
        half = site.emit("Div", whole, site.constant(2, "int32"))
        codes = site.cast(site.emit("Concat", half, site.emit("Sub", whole, half), axis=1), "int8")
    x = dequantize(builder, as_rows(site, data) if is_dense else data, grid)
    site.inputs = [x, dequantized(codes, scale, "int8")]
    if kernel.bias.any():
        unit = scale * grid.spacing.astype("f")
        site.inputs.append(dequantized(site.constant(kernel.bias, "int32"), unit, "int32"))
    result = site.emit("Gemm", *site.inputs, transB=1) if is_dense else convert_stock(site)[0]
    if kernel.ceilings is None or output is None:
        return result
    lowering = site.constant(kernel.ceilings.reshape(1, -1, *[1] * (site.rank - 2)), "uint8")
    lowering = dequantize(builder, lowering, dataclasses.replace(output, zero=255))
    return site.emit(
        "Add", dequantize(builder, quantize(builder, result, output), output), lowering
    )


def summing_layer(site: NodeSite, data: str, grid: Grid, kernel: Sums) -> str:
    """The runtime makes each form of the weights as it loads, so that they are stored once."""
    codes, zero = site.constant(kernel.weights.codes, "int8"), site.constant(0, "int8")
    if kernel.is_unsigned:
        raised = site.emit("Add", site.cast(codes, "int32"), site.constant(128, "int32"))
        codes, zero = site.cast(raised, "uint8"), site.constant(128, "uint8")
    zeros, taps = (site.constant(grid.zero, "uint8"), zero), [1] * (kernel.weights.codes.ndim - 2)
    if taps:
        sums = site.emit("ConvInteger", data, codes, *zeros)
    else:
        sums = site.emit(
            "MatMulInteger", as_rows(site, data), site.emit("Transpose", codes), *zeros
        )
    scale = (kernel.weights.scale * grid.spacing).reshape(-1, *taps)
    result = expand(site.builder, sums, scale, 0, "float32")
    if not site.inputs[2:]:
        return result
    return site.emit("Add", result, site.reshape(site.inputs[2], [-1, *taps]))


def quick_prelu(site: NodeSite) -> str | None:
    """ONNX Runtime's PRelu takes longer than the integer layers around it."""
    slopes = site.values[1].constant if site.op == "LeakyReLU" and site.values[1:] else None
    if slopes is None or slopes.ndim != 1 or site.rank < 2:
        return None
    excess = site.number(slopes.reshape(-1, *[1] * (site.rank - 2)) - 1)
    negative = site.emit("Min", site.x, site.number(0))
    return site.emit("Add", site.x, site.emit("Mul", negative, excess))
