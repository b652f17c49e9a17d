"""An export that runs on MXNet."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxops._core import Array
from mxops.export.cpu_stand_ins import entry_dtypes, with_cpu_stand_ins
from mxops.export.files import checkpoint_paths, serialize_parameters
from mxops.export.graph import Entry, Graph
from mxops.export.inference import variable_shapes
from mxops.export.labels import with_unused_labels
from mxops.export.naming import Point, points_of, with_unique_outputs
from mxops.export.result import Codec, Runner
from mxops.export.running import evaluate, evaluate_fused

import mxnet as mx
import numpy as np


@dataclass
class MXNetExport:
    graph: Graph
    params: Mapping[str, Any]
    codecs: Mapping[str, Codec] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def symbol(self) -> mx.sym.Symbol:
        return self.graph.symbol()

    def files(self, out: Path) -> dict[Path, bytes]:
        """A checkpoint of epoch 0, with `out` for its prefix."""
        symbol = self.symbol()
        states = set(symbol.list_auxiliary_states())
        saved = {f"{'aux' if k in states else 'arg'}:{k}": v for k, v in self.params.items()}
        symbol_path, parameters_path = checkpoint_paths(out, 0)
        return {
            symbol_path: symbol.tojson(remove_amp_cast=False).encode(),
            parameters_path: serialize_parameters(saved),
        }

    def points(self) -> dict[Point, Entry]:
        return self._points

    @functools.cached_property
    def _points(self) -> dict[Point, Entry]:
        return points_of(self.runnable)

    @functools.cached_property
    def runnable(self) -> Graph:
        return with_unused_labels(with_unique_outputs(self.graph))

    def runner(self, watched: Sequence[Point], cuts: Collection[Point], fused: bool) -> Runner:
        entries = self.points()
        stand_in_names = {point: f"{point} stand-in" for point in cuts}
        graph = self.runnable.pruned(
            [entries[point] for point in watched],
            {entries[point]: name for point, name in stand_in_names.items()},
        )

        def run(inputs: Mapping[str, Array], stand_ins: Mapping[Point, Array]) -> list[Array]:
            arrays = {
                **self.params,
                **inputs,
                **{n: stand_ins[p] for p, n in stand_in_names.items()},
            }
            arrays = {name: arrays[name] for name in graph.variables() if name in arrays}
            dtypes = entry_dtypes(graph, arrays)
            ready, labels = with_cpu_stand_ins(graph, dtypes), _zero_labels(graph, arrays, dtypes)
            return (evaluate_fused if fused else evaluate)(ready, ready.heads, arrays | labels)

        return run


class SymbolExport(MXNetExport):
    """One that goes with the original's parameters."""

    def files(self, out: Path) -> dict[Path, bytes]:
        return {out: self.symbol().tojson(remove_amp_cast=False).encode()}


def _zero_labels(
    graph: Graph, arrays: Mapping[str, Any], dtypes: Mapping[Entry, str]
) -> dict[str, Array]:
    missing = {name: entry for name, entry in graph.variables().items() if name not in arrays}
    shapes = variable_shapes(graph, {k: v.shape for k, v in arrays.items()}) if missing else {}
    labels = {}
    for name, entry in missing.items():
        if (shape := shapes[name]) is None:
            raise ValueError(f"the shape of input {name!r} is missing")
        labels[name] = np.zeros(shape, dtypes[entry])
    return labels
