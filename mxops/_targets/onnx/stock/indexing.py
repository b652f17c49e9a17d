"""Operators that pick some of an array's elements."""

from __future__ import annotations

import itertools

from mxops._targets.onnx.stock.site import END, Extent, NodeSite, converts


@converts("slice", "reverse")
def _slice(site: NodeSite) -> str:
    attrs = site.attrs
    spans: dict[int, tuple[int | None, ...]]
    if site.op == "reverse":
        spans = dict.fromkeys(attrs["axis"], (None, None, -1))
    else:
        spans = dict(enumerate(itertools.zip_longest(attrs["begin"], attrs["end"], attrs["step"])))
    rows = []
    for axis, (begin, end, step) in spans.items():
        first, last = (-1, -END) if (step or 1) < 0 else (0, END)
        rows.append(
            (first if begin is None else begin, last if end is None else end, axis, step or 1)
        )
    return site.emit("Slice", site.x, *map(site.constant, zip(*rows)))


@converts("slice_axis")
def _slice_axis(site: NodeSite) -> str:
    axis, begin, end = (site.attrs[name] for name in ("axis", "begin", "end"))
    return site.slice(site.x, [axis], [begin], [END if end is None else end])


@converts("slice_like")
def _slice_like(site: NodeSite) -> str:
    axes = [axis % site.rank for axis in site.attrs["axes"] or range(site.rank)]
    like = site.extents(1)
    return site.slice(site.x, axes, [0] * len(axes), [like[axis] for axis in axes])


@converts("SliceChannel", "_split_v2")
def _split(site: NodeSite) -> list[str]:
    axis, count = site.attrs["axis"], site.attrs.get("num_outputs") or site.attrs["sections"]
    if count:
        parts = site.builder.emit_several("Split", count, site.x, axis=axis)
    else:
        starts = site.attrs["indices"]
        parts = [site.slice(site.x, [axis], [a], [b]) for a, b in zip(starts, (*starts[1:], END))]
    if site.attrs["squeeze_axis"]:
        return [site.emit("Squeeze", part, site.constant([axis])) for part in parts]
    return parts


def _within(site: NodeSite, places: str, extent: Extent) -> str:
    """MXNet clips or wraps positions that lie outside an axis."""
    places = site.cast(places, "int64")
    size = site.reshape(site.vector([extent]), [])
    if site.attrs.get("mode") == "wrap":
        return site.emit("Mod", places, size)
    return site.emit("Clip", places, site.constant(0), site.emit("Sub", size, site.constant(1)))


@converts("take")
def _take(site: NodeSite) -> str:
    axis = site.attrs["axis"]
    return site.emit(
        "Gather", site.x, _within(site, site.inputs[1], site.extents()[axis]), axis=axis
    )


@converts("pick")
def _pick(site: NodeSite) -> str:
    axis = site.attrs["axis"] % site.rank
    places = _within(site, site.inputs[1], site.extents()[axis])
    if len(site.values[1].shape) < site.rank:
        places = site.emit("Unsqueeze", places, site.constant([axis]))
    picked = site.emit("GatherElements", site.x, places, axis=axis)
    return picked if site.attrs["keepdims"] else site.emit("Squeeze", picked, site.constant([axis]))


@converts("Embedding")
def _embedding(site: NodeSite) -> str:
    return site.emit("Gather", site.inputs[1], _within(site, site.x, site.attrs["input_dim"]))


@converts("one_hot")
def _one_hot(site: NodeSite) -> str:
    places = site.emit("Unsqueeze", site.cast(site.x, "int64"), site.constant([-1]))
    is_on = site.emit("Equal", places, site.positions(site.attrs["depth"]))
    return site.emit(
        "Where", is_on, *(site.number(site.attrs[k]) for k in ("on_value", "off_value"))
    )
