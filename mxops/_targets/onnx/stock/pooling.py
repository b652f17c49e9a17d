"""Pooling."""

from __future__ import annotations

import math

from mxops._targets.onnx.stock.site import Extent, NodeSite, converts

import numpy as np


@converts("Pooling")
def _pooling(site: NodeSite) -> str:
    if not (site.attrs["layout"] or "").endswith("C"):
        return _channels_first(site, site.x)
    spatial = range(1, site.rank - 1)
    x = site.emit("Transpose", site.x, perm=[0, site.rank - 1, *spatial])
    return site.emit("Transpose", _channels_first(site, x), perm=[0, *(a + 1 for a in spatial), 1])


def _channels_first(site: NodeSite, x: str) -> str:
    kind, power = site.attrs["pool_type"], site.attrs["p_value"]
    if kind == "max":
        return _largest(site, x)
    if kind == "avg":
        return _average(site, x)
    if kind == "sum" or power == 1:
        return _sum(site, x)
    total = _sum(site, site.emit("Pow", x, site.number(power)))
    root = site.emit("Pow", site.emit("Abs", total), site.number(1 / power))
    return site.emit("Mul", root, site.emit("Sign", total))


def _pads(site: NodeSite) -> list[int]:
    """With those at the end that give the convention's last window. ``ceil_mode`` may drop it."""
    attrs = site.attrs
    is_full = attrs["pooling_convention"] == "full"
    ends = (pad + is_full * (stride - 1) for pad, stride in zip(attrs["pad"], attrs["stride"]))
    return [*attrs["pad"], *ends]


def _pads_fit(site: NodeSite) -> bool:
    """ONNX Runtime's poolings refuse a padding as wide as the kernel."""
    return all(pad < size for pad, size in zip(_pads(site), 2 * site.attrs["kernel"]))


def _pool(site: NodeSite, op: str, x: str, **attributes: object) -> str:
    window = {"kernel_shape": site.attrs["kernel"], "strides": site.attrs["stride"]}
    return site.emit(op, x, **window, **attributes)


def _padded(site: NodeSite, x: str, pads: list[int], value: float) -> str:
    """By concatenation, because ONNX Runtime would merge a Pad into the pooling, and refuse it."""
    half = len(pads) // 2
    for axis, widths in enumerate(zip(pads[:half], pads[half:]), 2):
        edge = site.emit("Shape", site.slice(x, [axis], [0], [1]))
        sizes = ([n if place == axis else 1 for place in range(site.rank)] for n in widths)
        before, after = (
            site.emit("Expand", site.number(value), site.emit("Mul", edge, site.constant(size)))
            for size in sizes
        )
        x = site.emit("Concat", before, x, after, axis=axis)
    return x


def _largest(site: NodeSite, x: str) -> str:
    if site.attrs["global_pool"]:
        if site.output.dtype == "float32":
            return site.emit("GlobalMaxPool", x)
        return site.emit("ReduceMax", x, axes=list(range(2, site.rank)))
    if _pads_fit(site):
        return _pool(site, "MaxPool", x, pads=_pads(site))
    dtype = site.output.dtype
    lowest = np.finfo(dtype).min if dtype.startswith("float") else np.iinfo(dtype).min
    return _pool(site, "MaxPool", _padded(site, x, _pads(site), float(lowest)))


def _share_of_window(site: NodeSite, x: str) -> str:
    """The sum over each window, divided by the kernel's size."""
    if _pads_fit(site):
        return _pool(site, "AveragePool", x, pads=_pads(site), count_include_pad=1)
    return _pool(site, "AveragePool", _padded(site, x, _pads(site), 0))


def _sum(site: NodeSite, x: str) -> str:
    if site.attrs["global_pool"]:
        return site.emit("ReduceSum", x, site.constant(range(2, site.rank)))
    return site.emit("Mul", _share_of_window(site, x), site.number(math.prod(site.attrs["kernel"])))


def _average(site: NodeSite, x: str) -> str:
    if site.attrs["global_pool"]:
        return site.emit("GlobalAveragePool", x)
    stated, pads = list(2 * site.attrs["pad"]), _pads(site)
    counts_padding = site.attrs["count_include_pad"] is not False and any(stated)
    if _pads_fit(site) and (pads == stated or not counts_padding):
        return _pool(site, "AveragePool", x, pads=pads, count_include_pad=int(counts_padding))
    # What counts is the input and perhaps its stated padding, but never what lies beyond that.
    counted = site.emit(
        "Expand", site.number(1), site.emit("Shape", site.slice(x, [0, 1], [0, 0], [1, 1]))
    )
    counted = _padded(site, counted, stated, int(counts_padding))
    counted = _padded(site, counted, [a - b for a, b in zip(pads, stated)], 0)
    # A window with nothing to count gives 0.
    least = site.number(1 / math.prod(site.attrs["kernel"]))
    share = site.emit("Max", _pool(site, "AveragePool", counted), least)
    return site.emit("Div", _share_of_window(site, x), share)


@converts("_contrib_AdaptiveAvgPooling2D")
def _adaptive_average(site: NodeSite) -> str:
    height, width = (2 * site.attrs["output_size"] or (1, 1))[:2]
    if height == width == 1:
        return site.emit("GlobalAveragePool", site.x)
    rows, columns = (_bins(site, *pair) for pair in zip(site.extents()[2:], (height, width)))
    return site.emit("MatMul", site.emit("MatMul", rows, site.x), site.emit("Transpose", columns))


def _bins(site: NodeSite, extent: Extent, count: int) -> str:
    """A matrix whose rows average `count` bins. A position is in each bin that it overlaps."""
    starts = site.emit("Mul", site.constant(np.arange(count)[:, None]), site.vector([extent]))
    places = site.emit("Mul", site.positions(extent), site.constant(count))
    begun = site.emit("Greater", site.emit("Add", places, site.constant(count)), starts)
    unfinished = site.emit("Less", places, site.emit("Add", starts, site.vector([extent])))
    inside = site.cast(site.emit("And", begun, unfinished), site.output.dtype)
    return site.emit("Div", inside, site.emit("ReduceSum", inside, site.constant([1])))
