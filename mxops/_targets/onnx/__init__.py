"""Export to ONNX. Nothing here imports onnx until it is needed."""

from __future__ import annotations

from mxops._graph import Graph
from mxops._graph.labels import drop_labels
from mxops._passes import COMMON, after
from mxops._targets.onnx.plan import plan_integers
from mxops._targets.result import Export


def export_onnx(model: Graph) -> Export:
    _require_onnx()
    from mxops._targets.onnx.conversion import convert

    graph = after([drop_labels, *COMMON], model)
    return convert(graph, plan_integers(graph))


def _require_onnx() -> None:
    advice = "Install mxops with its [onnx] extra, or run pip install 'onnx<1.19' onnxruntime."
    try:
        import onnx
    except ImportError as error:
        raise ImportError(f"Export to ONNX needs the onnx package. {advice}") from error
    version = onnx.version.version
    if tuple(map(int, version.split(".")[:2])) >= (1, 19):
        raise ImportError(f"mx.onnx does not work with onnx {version}. {advice}")
