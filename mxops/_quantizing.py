"""What `mxops quantize` does: load, quantize, export and save."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from mxops._checkpoints import load
from mxops._core import Shape
from mxops._graph.files import checkpoint_paths, refuse_folder
from mxops._graph.grid import MAX_BITS
from mxops._graph.model import model_of
from mxops._graph.sizes import Axes
from mxops._graph.writing import write_together
from mxops._sources import Source, SourceBatches
from mxops._targets.result import Export
from mxops._verify.costs import compare_costs
from mxops.export._calibrated import closeness_on, export_calibrated, read_source
from mxops.export._steps import TARGETS, Target, files_of, require_replaceable, run_target
from mxops.nn import quantize

QUANTIZED_TARGETS: Mapping[str, Target] = {
    "packed": TARGETS["packed"],
    "onnx": TARGETS["onnx"],
    "simulated": lambda model: Export(model.copy(), []),
}


def quantize_checkpoint(
    prefix: str,
    epoch: int,
    input_shapes: Mapping[str, Shape],
    to: str,
    out: str,
    source: Source,
    bits: tuple[int, int],
    *,
    dynamic_axes: Axes,
    force: bool,
) -> list[str]:
    """Returns the last lines to print."""
    net, sources = load(prefix, epoch), checkpoint_paths(prefix, epoch)
    # Before minutes of work.
    refuse_folder(out)
    require_replaceable([Path(out)] if to == "onnx" else checkpoint_paths(out, 0), force, sources)
    variables, symbol = net._cached_graph
    original = model_of(symbol, net, input_shapes, None, dynamic_axes)
    samples = SourceBatches(source, [original.variables()[each.name] for each in variables])

    low_bit = quantize(net, samples, *bits)
    model = model_of(low_bit, low_bit, input_shapes, None, dynamic_axes)
    if to == "onnx" and bits[0] <= MAX_BITS:
        batches = read_source(model, source)
        export, report = export_calibrated(model, batches, verified=True)
        decibels = closeness_on(batches, export.graph, original).decibels
    else:
        export, report = run_target(QUANTIZED_TARGETS[to], model, verified=to != "simulated")
        decibels = low_bit.closeness
    contents = files_of(export, out, force, sources)
    report += export.breakdown()
    costs = compare_costs(original, export)
    write_together(contents)
    closeness = f"Closeness to float: {decibels:.1f} dB"
    return [*report, *(f"Wrote {path}" for path in contents), closeness, *costs]
