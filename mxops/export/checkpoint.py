"""Exports a checkpoint to files."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path

from mxops._core import Shape
from mxops.export import files
from mxops.export.builtin import export_builtin, export_folded
from mxops.export.model import MissingParameterError, Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.onnx_model import export_onnx
from mxops.export.packed import export_packed
from mxops.export.packed_costs import compare_costs
from mxops.export.result import Export
from mxops.export.sizes import Axes
from mxops.export.verification import verify

import mxnet as mx

Target = Callable[[Model], Export]

TARGETS: dict[str, Target] = {
    "builtin": export_builtin,
    "onnx": export_onnx,
    "packed": export_packed,
}
FOLDING_TARGETS: dict[str, Target] = {"builtin": export_folded}
"""What ``--fold`` puts in their place. The other targets always fold."""


def export_checkpoint(
    prefix: str,
    epoch: int,
    input_shapes: Mapping[str, Shape],
    target: str,
    out: Path,
    *,
    dynamic_axes: Axes | None = None,
    fold: bool = False,
    verified: bool = True,
    word_bits: int | None = None,
) -> list[str]:
    """Returns the lines to print. Writes nothing if the result differs from the original."""
    sources = files.checkpoint_paths(prefix, epoch)
    with mx.np_shape(files.saved_in_numpy_mode(sources[1])):
        model = _load(*sources, input_shapes, dynamic_axes, word_bits)
        export = {**TARGETS, **(FOLDING_TARGETS if fold else {})}[target](model)
        contents = export.files(out)
        for source in sources:
            if any(path.exists() and path.samefile(source) for path in contents):
                raise ValueError(f"--out would overwrite the input {source}")
        report = verify(model, export) if verified else []
        if target == "packed" and isinstance(export, MXNetExport):
            report += compare_costs(model, export)
    files.write_together(contents)
    return [*(f"Wrote {path}" for path in contents), *export.notes, *report]


def _load(
    symbol_path: Path,
    parameters_path: Path,
    shapes: Mapping[str, Shape],
    axes: Axes | None,
    word_bits: int | None,
) -> Model:
    symbol, params = files.load_checkpoint(symbol_path, parameters_path, word_bits)
    try:
        return Model.of(symbol, params, shapes, dynamic_axes=axes)
    except MissingParameterError as error:
        if error.looks_like_input:
            raise ValueError(f"the shape of input {error.name!r} is missing") from None
        raise ValueError(f"{parameters_path} lacks the parameter {error.name!r}") from None
