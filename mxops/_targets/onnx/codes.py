"""The ONNX nodes for what an `IntegerPlan` holds as integers."""

from __future__ import annotations

import dataclasses

from mxops._core import UNKNOWN, Array
from mxops._graph import Grid
from mxops._graph.kinds import Clip, PixelShuffle
from mxops._targets.onnx.builder import Builder
from mxops._targets.onnx.kernels import Fused, Sums
from mxops._targets.onnx.stock import convert_stock
from mxops._targets.onnx.stock.layers import as_rows
from mxops._targets.onnx.stock.site import NodeSite
from mxops._targets.onnx.weights import IntegerWeights

import numpy as np

LEAST_QUICK_BROADCAST = 256
"""ONNX Runtime is slow to add fewer bytes at a time."""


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


def _halves(builder: Builder, codes: str) -> list[str]:
    """Neither can saturate. As uint8, the whole weights would be slower."""
    whole = builder.cast(codes, "int32")
    half = builder.emit("Div", whole, builder.constant(2, "int32"))
    return [builder.cast(each, "int8") for each in (half, builder.emit("Sub", whole, half))]


def _halved(builder: Builder, data: str, codes: str, axis: int) -> tuple[str, str]:
    """Each channel comes twice, with half of its weights."""
    halves = builder.emit("Concat", *_halves(builder, codes), axis=1)
    return builder.emit("Concat", data, data, axis=axis), halves


def _with_spares(site: NodeSite, x: str, *counts: int) -> str:
    """At the end of its first axes."""
    ends = [*counts, *[0] * (site.rank - len(counts))]
    return site.emit("Pad", x, site.constant([0] * site.rank + ends)) if any(counts) else x


def _fused_inputs(site: NodeSite, data: str, grid: Grid, kernel: Fused) -> list[str]:
    def dequantized(codes: str, scale: Array, dtype: str) -> str:
        # OpenVINO leaves convolutions in float if they share these with a dense layer.
        site.builder.store(np.zeros(scale.shape, dtype), zeros := site.builder.new_name("zeros"))
        return site.emit("DequantizeLinear", codes, site.constant(scale, "float32"), zeros, axis=0)

    codes = site.constant(kernel.weights.codes, "int8")
    if kernel.is_halved:
        data, codes = _halved(site.builder, data, codes, axis=1)
    data = _with_spares(site, data, 0, kernel.spare_channels)
    codes = _with_spares(site, codes, kernel.spare_filters, kernel.spare_channels)
    scale = np.pad(kernel.weights.scale.astype("f"), (0, kernel.spare_filters), "edge")
    x = dequantize(site.builder, as_rows(site, data) if site.op == "FullyConnected" else data, grid)
    inputs = [x, dequantized(codes, scale, "int8")]
    if kernel.bias.any():
        bias = site.constant(np.pad(kernel.bias, (0, kernel.spare_filters)), "int32")
        inputs.append(dequantized(bias, scale * grid.spacing.astype("f"), "int32"))
    return inputs


def fused_layer(site: NodeSite, data: str, grid: Grid, kernel: Fused) -> str:
    site.inputs = _fused_inputs(site, data, grid, kernel)
    if site.op == "FullyConnected":
        return site.emit("Gemm", *site.inputs, transB=1)
    return convert_stock(site)[0]


def trimmed(site: NodeSite, result: str, kernel: Fused, output: Grid) -> str:
    """A fused layer's result, without its spare filters and below its ceilings."""
    builder = site.builder
    if kernel.spare_filters:
        wanted = site.slice(quantize(builder, result, output), [1], [0], [len(kernel.bias)])
        result = dequantize(builder, wanted, output)
    if kernel.ceilings is None or kernel.ceilings.min() == 255:
        return result
    ceilings = kernel.ceilings.reshape(1, -1, *[1] * (site.rank - 2))
    if (width := site.output.shape[-1]) != UNKNOWN and ceilings.size < LEAST_QUICK_BROADCAST:
        ceilings = ceilings.repeat(width, axis=-1)
    lowering = site.constant(ceilings, "uint8")
    lowering = dequantize(builder, lowering, dataclasses.replace(output, zero=255))
    return site.emit(
        "Add", dequantize(builder, quantize(builder, result, output), output), lowering
    )


def summing_layer(site: NodeSite, data: str, grid: Grid, kernel: Sums) -> str:
    """The runtime makes each form of the weights as it loads, so that they are stored once."""
    builder, weights, zero = site.builder, kernel.weights, site.constant(grid.zero, "uint8")
    codes, taps = site.constant(weights.codes, "int8"), range(2, weights.codes.ndim)
    if kernel.by_rows:
        rows = site.emit("Transpose", data, perm=[0, *taps, 1]) if taps else as_rows(site, data)
        codes = site.emit("Flatten", codes) if taps else codes
        parts = _halves(builder, codes) if kernel.can_saturate else [codes]
        terms = [site.emit("MatMulInteger", rows, site.emit("Transpose", w), zero) for w in parts]
        sums, shape = site.emit("Add", *terms) if terms[1:] else terms[0], [-1]
    else:  # It has to take uint8, which cannot saturate.
        raised = site.emit("Add", site.cast(codes, "int32"), site.constant(128, "int32"))
        operands = data, site.cast(raised, "uint8"), zero, site.constant(128, "uint8")
        sums, shape = site.emit("ConvInteger", *operands), [-1, *(1 for _ in taps)]
    result = expand(builder, sums, (weights.scale * grid.spacing).reshape(shape), 0, "float32")
    if site.inputs[2:]:
        result = site.emit("Add", result, site.reshape(site.inputs[2], shape))
    if taps and kernel.by_rows:
        return site.emit("Transpose", result, perm=[0, taps[-1], *range(1, taps[-1])])
    return result


def shuffled_codes(site: NodeSite, shuffle: PixelShuffle) -> str:
    """With the channels last, as the next layer wants them, whole pixels move and not bytes."""
    (down, across), (_, _, height, width) = shuffle.factors, site.extents()
    channels = site.shape[1] // (down * across)
    outer = 1 if shuffle.order == "CRD" else down * across
    x = site.swap(site.reshape(site.x, [0, outer, channels, -1]), 4, 2, 3)
    x = site.reshape(x, [0, down, across, height, width, channels])
    x = site.emit("Transpose", x, perm=[0, 3, 1, 4, 2, 5])
    image = site.combine("Mul", height, down), site.combine("Mul", width, across)
    return site.emit("Transpose", site.reshape(x, [0, *image, channels]), perm=[0, 3, 1, 2])


def quick_prelu(site: NodeSite) -> str | None:
    """ONNX Runtime's PRelu takes longer than the integer layers around it."""
    slopes = site.values[1].constant if site.op == "LeakyReLU" and site.values[1:] else None
    if slopes is None or slopes.ndim != 1 or site.rank < 2:
        return None
    excess = site.number(slopes.reshape(-1, *[1] * (site.rank - 2)) - 1)
    negative = site.emit("Min", site.x, site.number(0))
    return site.emit("Add", site.x, site.emit("Mul", negative, excess))
