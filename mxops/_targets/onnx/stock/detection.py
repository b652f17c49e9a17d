"""The operators of object detectors."""

from __future__ import annotations

import math

from mxops._targets.onnx.stock.borrowed import convert_with_mx_onnx
from mxops._targets.onnx.stock.site import END, NodeSite, converts

import numpy as np


@converts("_contrib_ROIAlign")
def _roi_align(site: NodeSite) -> list[str]:
    # ONNX writes 0 for a number of samples that follows the size of the box.
    return convert_with_mx_onnx(site, sample_ratio=max(site.attrs["sample_ratio"], 0))


@converts("_contrib_MultiBoxPrior")
def _anchors(site: NodeSite) -> str:
    attrs, emit = site.attrs, site.emit
    extents = site.extents()[2:]
    height, width = (site.cast(site.vector([n]), site.output.dtype) for n in extents)
    centres = []
    for axis, (extent, length) in enumerate(zip(extents, (height, width))):
        places = site.cast(site.positions(extent), site.output.dtype)
        places = emit("Add", places, site.number(attrs["offsets"][axis]))
        step = site.number(attrs["steps"][axis])
        centres.append(
            emit("Mul", places, step if min(attrs["steps"]) > 0 else emit("Reciprocal", length))
        )

    sizes, ratios = attrs["sizes"], attrs["ratios"]
    kinds = [(size, ratios[0]) for size in sizes] + [(sizes[0], ratio) for ratio in ratios[1:]]
    across = site.number([np.multiply((-1, 0, 1, 0), s * r**0.5 / 2) for s, r in kinds])
    down = site.number([np.multiply((0, -1, 0, 1), s / r**0.5 / 2) for s, r in kinds])
    corners = emit("Add", emit("Mul", across, emit("Div", height, width)), down)
    for centre, shape, picks in zip(centres, ((-1, 1, 1, 1), (-1, 1, 1)), ((0, 1), (1, 0))):
        corners = emit(
            "Add", corners, emit("Mul", site.reshape(centre, shape), site.number(2 * picks))
        )
    if attrs["clip"]:
        corners = emit("Clip", corners, site.number(0), site.number(1))
    return site.reshape(corners, [1, -1, 4])


@converts("_contrib_box_nms")
def _suppress(site: NodeSite) -> str:
    """The boxes that survive come first, by falling score. Rows of -1 fill the rest."""
    attrs, emit = site.attrs, site.emit
    if attrs["in_format"] != attrs["out_format"]:
        raise ValueError("in_format and out_format must be the same")
    count, width = site.extents()[-2:]
    rows = site.reshape(site.x, [-1, count, width])
    scores = emit("Where", _is_valid(site, rows), _column(site, rows, "score_index"), _never(site))
    scores, rows = _sorted_by(site, scores, rows)
    if attrs["topk"] > 0:
        is_top = emit("Less", site.positions(count), site.constant(attrs["topk"]))
        scores = emit("Where", is_top, scores, _never(site))

    limits = (
        site.constant([attrs[name]], "float32") for name in ("overlap_thresh", "valid_thresh")
    )
    chosen = emit(
        "NonMaxSuppression",
        site.cast(_boxes(site, rows), "float32"),
        site.cast(_by_class(site, rows, scores), "float32"),
        site.vector([count]),
        *limits,
        center_point_box=int(attrs["in_format"] == "center"),
    )
    places = emit("Gather", chosen, site.constant([0, 2]), axis=1)
    ones = emit("Expand", site.number(1), site.slice(emit("Shape", places), [0], [0], [1]))
    kept = emit("ScatterND", emit("Expand", site.number(0), emit("Shape", scores)), places, ones)
    kept, rows = _sorted_by(site, kept, rows)
    is_kept = emit("Unsqueeze", site.cast(kept, "bool"), site.constant([2]))
    return emit("Reshape", emit("Where", is_kept, rows, site.number(-1)), emit("Shape", site.x))


def _never(site: NodeSite) -> str:
    return site.number(-math.inf)


def _column(site: NodeSite, rows: str, attribute: str) -> str:
    return site.emit("Gather", rows, site.constant(site.attrs[attribute]), axis=2)


def _is_valid(site: NodeSite, rows: str) -> str:
    attrs = site.attrs
    scores = _column(site, rows, "score_index")
    is_valid = site.emit("Greater", scores, site.number(attrs["valid_thresh"]))
    if attrs["id_index"] < 0:
        return is_valid
    is_background = site.emit(
        "Equal", _column(site, rows, "id_index"), site.number(attrs["background_id"])
    )
    return site.emit("And", is_valid, site.emit("Not", is_background))


def _sorted_by(site: NodeSite, keys: str, rows: str) -> tuple[str, str]:
    """Falling, and stable."""
    count = site.slice(site.emit("Shape", keys), [0], [1], [END])
    keys, order = site.builder.emit_several("TopK", 2, keys, count, axis=1)
    order = site.emit("Unsqueeze", order, site.constant([2]))
    return keys, site.emit("GatherND", rows, order, batch_dims=1)


def _boxes(site: NodeSite, rows: str) -> str:
    """To MXNet a box that is inside out is empty. ONNX would turn it round."""
    start = site.attrs["coord_start"]
    first, second = (site.slice(rows, [2], [start + n], [start + n + 2]) for n in (0, 2))
    least = first if site.attrs["in_format"] == "corner" else site.number(0)
    return site.emit("Concat", first, site.emit("Max", second, least), axis=2)


def _by_class(site: NodeSite, rows: str, scores: str) -> str:
    """A row of scores for each class whose boxes suppress only each other."""
    middle = site.constant([1])
    scores = site.emit("Unsqueeze", scores, middle)
    if site.attrs["id_index"] < 0 or site.attrs["force_suppress"]:
        return scores
    ids = site.cast(_column(site, rows, "id_index"), "int64")
    classes = site.emit("Unsqueeze", site.emit("Unique", ids), middle)
    is_member = site.emit("Equal", site.emit("Unsqueeze", ids, middle), classes)
    return site.emit("Where", is_member, scores, _never(site))
