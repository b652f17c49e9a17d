"""Layers with weights, normalisations and activations."""

from __future__ import annotations

import math

from mxops._core import UNKNOWN
from mxops._targets.onnx.stock.site import NodeSite, converts


def _window(site: NodeSite) -> dict[str, object]:
    attrs = site.attrs
    if attrs["layout"] and attrs["layout"][1] != "C":
        raise ValueError(f"the layout {attrs['layout']} has no form in ONNX")
    return {
        "kernel_shape": attrs["kernel"],
        "strides": attrs["stride"],
        "dilations": attrs["dilate"],
        "group": attrs["num_group"],
    }


@converts("Convolution")
def _convolution(site: NodeSite) -> str:
    return site.emit("Conv", *site.inputs, pads=2 * site.attrs["pad"], **_window(site))


@converts("Deconvolution")
def _deconvolution(site: NodeSite) -> str:
    attrs = site.attrs
    pad, extra = attrs["pad"], attrs["adj"]
    if any(attrs["target_shape"]):
        if UNKNOWN in site.shape[2:]:
            raise ValueError("its target_shape needs an input of one size, which cannot be free")
        axes = zip(
            site.shape[2:], *(attrs[k] for k in ("stride", "kernel", "dilate", "target_shape"))
        )
        excess = [s * (n - 1) + (k - 1) * d + 1 - target for n, s, k, d, target in axes]
        pads = [(n + 1) // 2 for n in excess] + [n // 2 for n in excess]
        return site.emit("ConvTranspose", *site.inputs, pads=pads, **_window(site))
    return site.emit(
        "ConvTranspose", *site.inputs, pads=2 * pad, output_padding=extra, **_window(site)
    )


def as_rows(site: NodeSite, x: str) -> str:
    """The input of a dense layer, with its features on the last axis."""
    return site.emit("Flatten", x) if site.attrs["flatten"] and site.rank != 2 else x


@converts("FullyConnected")
def _dense(site: NodeSite) -> str:
    rows, (weight, *bias) = as_rows(site, site.x), site.inputs[1:]
    if len(site.output.shape) == 2:
        return site.emit("Gemm", rows, weight, *bias, transB=1)
    product = site.emit("MatMul", rows, site.emit("Transpose", weight))
    return site.emit("Add", product, *bias) if bias else product


@converts("dot")
def _dot(site: NodeSite) -> str:
    """Contracts the last axis of one with the first of the other, whatever their ranks."""
    matrices, kept = [], []
    for place, flag in enumerate(("transpose_a", "transpose_b")):
        extents = site.extents(place)
        is_first = site.attrs[flag] != bool(place)
        kept += extents[1:] if is_first else extents[:-1]
        matrix = site.reshape(
            site.inputs[place], [extents[0], -1] if is_first else [-1, extents[-1]]
        )
        matrices.append(site.emit("Transpose", matrix) if site.attrs[flag] else matrix)
    return site.reshape(site.emit("MatMul", *matrices), kept)


@converts("batch_dot", "_linalg_gemm2")
def _batched_product(site: NodeSite) -> str:
    if site.attrs.get("axis", -2) % site.rank != site.rank - 2:
        raise ValueError("the matrices must be on the last two axes")
    matrices = [
        site.swap(x, site.rank, -1, -2) if site.attrs[flag] else x
        for x, flag in zip(site.inputs, ("transpose_a", "transpose_b"))
    ]
    product, factor = site.emit("MatMul", *matrices), site.attrs.get("alpha", 1)
    return product if factor == 1 else site.emit("Mul", product, site.number(factor))


@converts("BatchNorm")
def _batch_norm(site: NodeSite) -> str:
    attrs, axis = site.attrs, site.attrs["axis"] % site.rank
    gamma, *rest = (site.promoted(place) for place in range(1, 5))
    if attrs["fix_gamma"]:
        gamma = site.number([1] * site.shape[axis])
    if axis == 1:
        return site.emit("BatchNormalization", site.x, gamma, *rest, epsilon=attrs["eps"])
    gamma, beta, mean, variance = (site.along(x, axis) for x in (gamma, *rest))
    return _normalized(site, site.emit("Sub", site.x, mean), variance, gamma, beta)


def _normalized(site: NodeSite, centred: str, variance: str, gamma: str, beta: str) -> str:
    deviation = site.emit("Sqrt", site.emit("Add", variance, site.number(site.attrs["eps"])))
    return site.emit("Add", site.emit("Mul", site.emit("Div", centred, deviation), gamma), beta)


def _moments(site: NodeSite, x: str, axis: int) -> tuple[str, str]:
    """`x` less its mean, and its variance."""
    centred = site.emit("Sub", x, site.emit("ReduceMean", x, axes=[axis]))
    return centred, site.emit("ReduceMean", site.emit("Mul", centred, centred), axes=[axis])


@converts("LayerNorm")
def _layer_norm(site: NodeSite) -> str:
    axis = site.attrs["axis"]
    gamma, beta = (site.along(x, axis) for x in site.inputs[1:])
    return _normalized(site, *_moments(site, site.x, axis), gamma, beta)


@converts("GroupNorm")
def _group_norm(site: NodeSite) -> str:
    groups = site.reshape(site.x, [0, site.attrs["num_groups"], -1])
    gamma, beta = (site.reshape(x, [-1, 1]) for x in site.inputs[1:])
    result = _normalized(site, *_moments(site, groups, 2), gamma, beta)
    return site.emit("Reshape", result, site.emit("Shape", site.x))


@converts("L2Normalization")
def _l2_normalization(site: NodeSite) -> str:
    first, last = {"instance": (1, site.rank), "channel": (1, 2), "spatial": (2, site.rank)}[
        site.attrs["mode"]
    ]
    squares = site.emit("ReduceSumSquare", site.x, axes=list(range(first, last)))
    length = site.emit("Sqrt", site.emit("Add", squares, site.number(site.attrs["eps"])))
    return site.emit("Div", site.x, length)


@converts("LeakyReLU")
def _leaky_relu(site: NodeSite) -> str:
    attrs, kind = site.attrs, site.attrs["act_type"]
    if kind == "prelu":
        slope = site.inputs[1]
        if len(site.values[1].shape) == 1 and site.rank > 2:
            slope = site.along(slope, 1)
        return site.emit("PRelu", site.x, slope)
    if kind == "gelu":
        erf = site.emit("Erf", site.emit("Div", site.x, site.number(math.sqrt(2))))
        doubled = site.emit("Mul", site.x, site.emit("Add", erf, site.number(1)))
        return site.emit("Mul", doubled, site.number(0.5))
    if kind == "selu":
        return site.emit("Selu", site.x)
    slope = (attrs["lower_bound"] + attrs["upper_bound"]) / 2 if kind == "rrelu" else attrs["slope"]
    return site.emit("Elu" if kind == "elu" else "LeakyRelu", site.x, alpha=slope)


@converts("softmax", "log_softmax", "softmin")
def _softmax(site: NodeSite) -> str:
    x, axis = site.promoted(), site.attrs["axis"] % site.rank
    divisor = (site.attrs["temperature"] or 1) * (-1 if site.op == "softmin" else 1)
    if divisor != 1:
        x = site.emit("Div", x, site.number(divisor))
    op = "LogSoftmax" if site.op == "log_softmax" else "Softmax"
    if len(site.inputs) == 1:
        return site.emit(op, x, axis=axis)
    lengths = site.emit("Unsqueeze", site.cast(site.inputs[1], "int64"), site.constant([axis]))
    counts = site.emit("Less", site.along(site.positions(site.extents()[axis]), axis), lengths)
    shares = site.emit(op, site.emit("Where", counts, x, site.number(-math.inf)), axis=axis)
    return site.emit("Where", counts, shares, site.number(0))


@converts("SoftmaxActivation")
def _softmax_layer(site: NodeSite) -> str:
    is_by_channel = site.rank > 1 and site.attrs["mode"] == "channel"
    return site.emit("Softmax", site.x, axis=1 if is_by_channel else -1)
