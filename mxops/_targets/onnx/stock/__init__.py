"""MXNet's own operators in ONNX: by our converters, or else by those of ``mx.onnx``."""

from __future__ import annotations

from mxops._targets.onnx.stock import (  # noqa: F401  (They register their converters.)
    arithmetic,
    detection,
    images,
    indexing,
    layers,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
)
from mxops._targets.onnx.stock.borrowed import convert_with_mx_onnx
from mxops._targets.onnx.stock.site import CONVERTERS, NodeSite


def convert_stock(site: NodeSite) -> list[str]:
    """The names of the node's outputs."""
    results = CONVERTERS.get(site.op, convert_with_mx_onnx)(site)
    return [results] if isinstance(results, str) else results
