"""The preprocessing of ``gluon.data.vision.transforms``, for nets that have it built in."""

from __future__ import annotations

from mxops._targets.onnx.stock.site import NodeSite, converts

import numpy as np


@converts("_image_to_tensor")
def _to_tensor(site: NodeSite) -> str:
    order = [*range(site.rank - 3), site.rank - 1, site.rank - 3, site.rank - 2]
    return site.emit("Div", site.emit("Transpose", site.promoted(), perm=order), site.number(255))


@converts("_image_normalize")
def _normalize(site: NodeSite) -> str:
    shape = site.shape[-3], 1, 1
    mean, deviation = (site.number(np.resize(site.attrs[name], shape)) for name in ("mean", "std"))
    return site.emit("Div", site.emit("Sub", site.x, mean), deviation)
