"""Exports a checkpoint to files."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mxops._core import Shape
from mxops._graph.files import checkpoint_paths, read_checkpoint, saved_in_numpy_mode
from mxops._graph.model import model_of
from mxops._graph.sizes import Axes
from mxops._graph.writing import write_together
from mxops._sources import Source
from mxops.export._calibrated import export_calibrated, read_source
from mxops.export._steps import FOLDING_TARGETS, TARGETS, costs_of, files_of, run_target

import mxnet as mx


def export_checkpoint(
    prefix: str,
    epoch: int,
    input_shapes: Mapping[str, Shape],
    to: str,
    out: str | os.PathLike[str],
    *,
    dynamic_axes: Axes | None = None,
    fold: bool = False,
    verified: bool = True,
    force: bool = False,
    word_bits: int | None = None,
    data: Source | None = None,
) -> list[str]:
    """Returns the lines to print. Writes nothing if the result differs from the original."""
    if data and to != "onnx":
        raise ValueError("--data is for --to onnx; the other targets add no rounding")
    sources, target = checkpoint_paths(prefix, epoch), (FOLDING_TARGETS if fold else TARGETS)[to]
    with mx.np_shape(saved_in_numpy_mode(sources[1])):
        stored = read_checkpoint(*sources, word_bits)
        model = model_of(stored.symbol(), stored.parameters(), input_shapes, None, dynamic_axes)
        if data:
            export, report = export_calibrated(model, read_source(model, data), verified)
        else:
            export, report = run_target(target, model, verified)
        contents = files_of(export, out, force, sources)
        report += costs_of(target, model, export)
    write_together(contents)
    return [*(f"Wrote {path}" for path in contents), *report]
