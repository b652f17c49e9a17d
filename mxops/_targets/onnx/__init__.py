"""Export to ONNX. Nothing here imports onnx until it is needed."""

from __future__ import annotations

from mxops._graph import Graph
from mxops._graph.labels import drop_labels
from mxops._passes import COMMON, after
from mxops._passes.gains import scale_before_joining, split_signs
from mxops._passes.grids import clip_before_windows
from mxops._passes.shuffles import find_pixel_shuffles
from mxops._targets.onnx.plan import plan_integers
from mxops._targets.onnx.weights import fold_into_layers
from mxops._targets.result import Export


def simplified(model: Graph) -> Graph:
    """A copy in which each low-bit layer is one node."""
    first = [drop_labels, find_pixel_shuffles, split_signs]
    return after([*first, *COMMON, clip_before_windows, fold_into_layers], model)


def export_onnx(model: Graph, may_round: bool = False) -> Export:
    """With `may_round`, biases are rounded as far as integer kernels need."""
    _require_onnx()
    from mxops._targets.onnx.conversion import convert

    graph = simplified(model)
    scale_before_joining(graph)
    return convert(graph, plan_integers(graph, may_round))


def _require_onnx() -> None:
    advice = "Install mxops with its [onnx] extra, or run pip install 'onnx<1.19' onnxruntime."
    try:
        import onnx
    except ImportError as error:
        raise ImportError(f"Export to ONNX needs the onnx package. {advice}") from error
    version = onnx.version.version
    if tuple(map(int, version.split(".")[:2])) >= (1, 19):
        raise ImportError(f"mx.onnx does not work with onnx {version}. {advice}")
