"""Operators that change the size of an image."""

from __future__ import annotations

import functools

from mxops._targets.onnx.stock.site import Extent, NodeSite, converts


@converts("UpSampling")
def _upsampling(site: NodeSite) -> str:
    scale = site.attrs["scale"]
    if site.attrs["sample_type"] == "bilinear":
        window = {"strides": [scale] * 2, "pads": [scale // 2] * 4}
        return site.emit("ConvTranspose", *site.inputs, group=site.attrs["num_filter"], **window)
    parts = []
    for x, value in zip(site.inputs, site.values):
        factor = site.output.shapes[0][2] // value.shapes[0][2]
        scales = site.constant([1, 1, factor, factor], "float32")
        # Pixel centres are never near a tie, as corners are when divided by 3 in floating point.
        parts.append(site.emit("Resize", x, "", scales, mode="nearest"))
    if site.attrs["multi_input_mode"] == "sum" or len(parts) == 1:
        return functools.reduce(functools.partial(site.emit, "Add"), parts)
    return site.emit("Concat", *parts, axis=1)


@converts("_contrib_BilinearResize2D")
def _bilinear(site: NodeSite) -> str:
    extents = site.extents()
    fixed = site.output.shape[2:]
    sizes = [n if n > 0 else _resized(site, extents[axis], axis) for axis, n in enumerate(fixed, 2)]
    mode = "align_corners" if site.attrs["align_corners"] else "pytorch_half_pixel"
    return site.emit(
        "Resize",
        *(site.x, "", "", site.vector(extents[:2] + sizes)),
        mode="linear",
        coordinate_transformation_mode=mode,
    )


def _resized(site: NodeSite, extent: Extent, axis: int) -> Extent:
    mode = site.attrs["mode"]
    if mode == "like":
        return site.extents(1)[axis]

    def scaled(n: Extent) -> str:
        factor = site.constant(
            site.attrs["scale_height" if axis == 2 else "scale_width"], "float32"
        )
        return site.cast(site.emit("Mul", site.cast(site.vector([n]), "float32"), factor), "int64")

    if mode == "size":
        return scaled(extent)
    odd = site.emit("Mod", site.vector([extent]), site.constant(2))
    if mode == "odd_scale":
        return site.combine("Add", scaled(site.combine("Sub", extent, odd)), odd)
    change = odd if "even" in mode else site.combine("Sub", 1, odd)
    return site.combine("Add" if mode.endswith("up") else "Sub", extent, change)


@converts("Crop")
def _crop(site: NodeSite) -> str:
    sizes = site.extents(1)[2:] if len(site.inputs) > 1 else site.attrs["h_w"]
    begin = site.attrs["offset"]
    if site.attrs["center_crop"]:
        spare = (site.combine("Sub", n, size) for n, size in zip(site.extents()[2:], sizes))
        begin = [site.combine("Div", n, 2) for n in spare]
    end = [site.combine("Add", start, size) for start, size in zip(begin, sizes)]
    return site.slice(site.x, [2, 3], begin, end)
