"""Export to ONNX. Nothing here imports onnx until it is needed."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mxops.export import verification
from mxops.export.files import write_together
from mxops.export.labels import without_losses
from mxops.export.model import Model
from mxops.export.naming import with_unique_outputs
from mxops.export.onnx.integer_plan import plan_integers
from mxops.export.result import Export

import mxnet as mx


def to_onnx(
    sym: mx.sym.Symbol,
    params: Any,
    input_shapes: Mapping[str, Sequence[int]],
    path: str | os.PathLike[str],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Mapping[str, Sequence[int]] | None = None,
    verify: bool = True,
) -> None:
    """Writes an ONNX model with a free batch size, and with low-bit weights as integers.

    `params` is a block, its ``collect_params()``, or arrays by name, with or without a
    checkpoint's ``arg:`` and ``aux:`` prefixes. `input_shapes`, `dtypes` and `dynamic_axes` are as
    in `to_builtin`. With `verify`, a model that differs from the original raises ValueError and is
    not written. It needs the ``[onnx]`` extra. With onnx alone, it warns that it cannot verify.
    """
    model = Model.of(sym, params, input_shapes, dtypes, dynamic_axes)
    export = export_onnx(model)
    if verify:
        try:
            verification.verify(model, export)
        except ImportError as error:
            warnings.warn(f"{os.fspath(path)} is not verified. {error}", stacklevel=2)
    write_together(export.files(Path(path)))


def export_onnx(model: Model) -> Export:
    _require_onnx()
    from mxops.export.onnx.conversion import convert

    graph = without_losses(with_unique_outputs(model.graph), {*model.params, *model.input_shapes})
    return convert(*plan_integers(model.replace(graph)))


def _require_onnx() -> None:
    advice = "Install mxops with its [onnx] extra, or run pip install 'onnx<1.19' onnxruntime."
    try:
        import onnx
    except ImportError as error:
        raise ImportError(f"Export to ONNX needs the onnx package. {advice}") from error
    version = onnx.version.version
    if tuple(map(int, version.split(".")[:2])) >= (1, 19):
        raise ImportError(f"mx.onnx does not work with onnx {version}. {advice}")
