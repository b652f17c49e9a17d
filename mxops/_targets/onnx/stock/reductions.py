"""Operators that reduce or order an axis."""

from __future__ import annotations

from mxops._targets.onnx.stock.site import NodeSite, converts

REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd"}
REDUCTIONS |= {"max": "ReduceMax", "min": "ReduceMin", "_npi_mean": "ReduceMean"}


@converts(*REDUCTIONS, "norm")
def _reduce(site: NodeSite) -> str:
    stated = {axis % site.rank for axis in site.attrs["axis"] or ()}
    is_excluded = bool(site.attrs.get("exclude"))
    axes = [axis for axis in range(site.rank) if not stated or (axis in stated) != is_excluded]
    x, keep = site.promoted(), int(site.attrs["keepdims"])
    if not axes:
        return x
    if site.op == "sum":
        return site.emit("ReduceSum", x, site.constant(axes), keepdims=keep)
    op = REDUCTIONS.get(site.op) or f"ReduceL{site.attrs['ord']}"
    return site.emit(op, x, axes=axes, keepdims=keep)


def _along_axis(site: NodeSite) -> tuple[str, int]:
    """Without an axis, these operators take the array as flat."""
    if site.attrs["axis"] is None:
        return site.reshape(site.x, [-1]), 0
    return site.x, site.attrs["axis"] % site.rank


@converts("argmax", "argmin")
def _position(site: NodeSite) -> str:
    x, axis = _along_axis(site)
    op = "ArgMax" if site.op == "argmax" else "ArgMin"
    found = site.emit(op, x, axis=axis, keepdims=int(site.attrs["keepdims"]))
    return site.cast(found, site.output.dtype)


@converts("topk", "sort", "argsort")
def _order(site: NodeSite) -> list[str]:
    kind = site.attrs.get("ret_typ", "value" if site.op == "sort" else "indices")
    if kind == "mask":
        raise ValueError("topk with ret_typ='mask' has no form in ONNX")
    x, axis = _along_axis(site)
    count = site.constant([site.attrs.get("k", 0)])
    if site.attrs.get("k", 0) <= 0:
        count = site.emit("Gather", site.emit("Shape", x), site.constant([axis]))
    largest = int(not site.attrs["is_ascend"])
    values, places = site.builder.emit_several("TopK", 2, x, count, axis=axis, largest=largest)
    if kind == "value":
        return [values]
    places = site.cast(places, site.attrs["dtype"])
    return [values, places] if kind == "both" else [places]
