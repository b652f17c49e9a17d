"""Operators that give the same elements another shape, or more often."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._core import UNKNOWN
from mxops._graph.kinds import Concat
from mxops._targets.onnx.stock.site import Extent, NodeSite, converts

KEEP, INFER, KEEP_REST, MERGE, SPLIT = 0, -1, -2, -3, -4
"""The special numbers in the shape of a Reshape."""


@converts("Reshape", "reshape_like", "_np_reshape", "_npx_reshape")
def _reshape(site: NodeSite) -> str:
    if site.output.shape.count(UNKNOWN) <= 1:
        return site.reshape(site.x, site.output.shape)
    attrs, extents = site.attrs, site.extents()
    if site.op == "reshape_like":
        extents[attrs["lhs_begin"] : attrs["lhs_end"]] = site.extents(1)[
            attrs["rhs_begin"] : attrs["rhs_end"]
        ]
        return site.reshape(site.x, extents)
    if not attrs.get("shape"):
        raise ValueError("only one axis of its output can be free")
    order = -1 if attrs["reverse"] else 1
    return site.reshape(site.x, _decoded(site, attrs["shape"][::order], extents[::order])[::order])


def _decoded(site: NodeSite, shape: Sequence[int], extents: list[Extent]) -> list[Extent]:
    result: list[Extent] = []
    codes, place = iter(shape), 0
    for code in codes:
        if code == KEEP_REST:
            result += extents[place:]
            place = len(extents)
            continue
        if code == MERGE:
            result.append(site.combine("Mul", *extents[place : place + 2]))
            place += 1
        elif code == SPLIT:
            pair = next(codes), next(codes)
            rest = site.combine("Div", extents[place], max(pair))
            result += (rest if n == INFER else n for n in pair)
        else:
            result.append(extents[place] if code == KEEP else code)
        place += 1
    return result


@converts("transpose", "_np_transpose")
def _transpose(site: NodeSite) -> str:
    axes = site.attrs["axes"] or range(site.rank)[::-1]
    return site.emit("Transpose", site.x, perm=[axis % site.rank for axis in axes])


@converts("SwapAxis")
def _swap(site: NodeSite) -> str:
    return site.swap(site.x, site.rank, site.attrs["dim1"], site.attrs["dim2"])


@converts("squeeze", "_np_squeeze")
def _squeeze(site: NodeSite) -> str:
    axes = site.attrs["axis"]
    return site.emit("Squeeze", site.x, *([site.constant(axes)] if axes else []))


@converts("Concat", "_rnn_param_concat", "_npi_concatenate")
def _concat(site: NodeSite) -> str:
    concat = Concat.of(site.node)
    if concat is None:
        raise ValueError("it needs an axis")
    return site.emit("Concat", *site.inputs, axis=concat.axis)


@converts("broadcast_to", "broadcast_axis", "broadcast_like")
def _broadcast(site: NodeSite) -> str:
    attrs = site.attrs
    if site.op == "broadcast_to":
        sizes = dict(enumerate(attrs["shape"]))
    elif site.op == "broadcast_axis":
        sizes = dict(zip(attrs["axis"], attrs["size"]))
    else:
        like, every = site.extents(1), range(site.rank)
        pairs = zip(attrs["lhs_axes"] or every, attrs["rhs_axes"] or every)
        sizes = {axis: like[other] for axis, other in pairs}
    extents: list[Extent] = [1] * site.rank
    for axis, size in sizes.items():
        extents[axis] = size or 1
    return site.emit("Expand", site.x, site.vector(extents))


@converts("tile")
def _tile(site: NodeSite) -> str:
    rank, counts = len(site.output.shape), site.attrs["reps"]
    x = site.reshape(site.x, [1] * (rank - site.rank) + site.extents())
    return site.emit("Tile", x, site.constant((1,) * (rank - len(counts)) + counts))


@converts("repeat")
def _repeat(site: NodeSite) -> str:
    x, extents, axis = site.x, site.extents(), site.attrs["axis"]
    if axis is None:
        x, extents, axis = site.reshape(x, [-1]), [-1], 0
    axis %= len(extents)
    counts = [site.attrs["repeats"]] + [1] * (len(extents) - 1 - axis)
    copies = site.emit(
        "Expand", site.emit("Unsqueeze", x, site.constant([axis + 1])), site.constant(counts)
    )
    return site.reshape(copies, [*extents[:axis], -1, *extents[axis + 1 :]])


@converts("zeros_like", "ones_like")
def _filled_like(site: NodeSite) -> str:
    return site.emit("Expand", site.number(site.op == "ones_like"), site.emit("Shape", site.x))


@converts("_zeros", "_ones", "_full")
def _filled(site: NodeSite) -> str:
    # An extent that follows the batch size is left to broadcast.
    extents = [1 if extent == UNKNOWN else extent for extent in site.output.shape]
    value = site.attrs.get("value", site.op == "_ones")
    return site.emit("Expand", site.number(value), site.constant(extents))


@converts("_arange", "_contrib_arange_like")
def _range(site: NodeSite) -> str:
    attrs, axis = site.attrs, site.attrs.get("axis")
    if site.op == "_arange":
        count: Extent = site.output.shapes[0][0]
    else:
        count = (
            site.reshape(site.emit("Size", site.x), [1]) if axis is None else site.extents()[axis]
        )
    steps = site.emit("Div", site.positions(count), site.constant(attrs["repeat"]))
    values = site.emit("Mul", site.cast(steps, site.output.dtype), site.number(attrs["step"]))
    is_from_zero = site.op == "_arange" and attrs["stop"] is None
    values = site.emit("Add", values, site.number(0 if is_from_zero else attrs["start"]))
    if site.op == "_arange" or axis is not None:
        return values
    return site.emit("Reshape", values, site.emit("Shape", site.x))
