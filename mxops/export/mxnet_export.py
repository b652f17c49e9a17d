"""An export that runs on MXNet."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mxops._core import Array
from mxops.export.files import checkpoint_paths, serialize_parameters
from mxops.export.graph import VARIABLE, Entry, Graph, Node, make_node
from mxops.export.inference import variable_shapes
from mxops.export.labels import with_unused_labels
from mxops.export.naming import Point, points_of, with_unique_outputs
from mxops.export.result import Codec, Runner
from mxops.export.running import evaluate, evaluate_fused

import mxnet as mx
import numpy as np

LACK_FLOAT16 = ("Convolution", "Deconvolution", "FullyConnected", "LRN", "batch_dot", "dot")
"""On a CPU."""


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
        return points_of(self.runnable)

    @functools.cached_property
    def runnable(self) -> Graph:
        return with_unused_labels(with_unique_outputs(self.graph))

    def runner(self, watched: Sequence[Point], cuts: Collection[Point], fused: bool) -> Runner:
        entries, names = self.points(), self.runnable.names()
        stand_in_names = {point: names.new(f"{point[0]}_stand_in") for point in cuts}
        graph = Graph(self.runnable.nodes, [entries[point] for point in watched], self.graph.attrs)
        graph = _cut(graph, {entries[point]: name for point, name in stand_in_names.items()})

        def run(inputs: Mapping[str, Array], stand_ins: Mapping[Point, Array]) -> list[Array]:
            arrays = {
                **self.params,
                **inputs,
                **{n: stand_ins[p] for p, n in stand_in_names.items()},
            }
            arrays = {name: arrays[name] for name in graph.variables() if name in arrays}
            ready, labels = _ready_for_cpu(graph, arrays)
            return (evaluate_fused if fused else evaluate)(ready, ready.heads, arrays | labels)

        return run


class SymbolExport(MXNetExport):
    """One that goes with the original's parameters."""

    def files(self, out: Path) -> dict[Path, bytes]:
        return {out: self.symbol().tojson(remove_amp_cast=False).encode()}


def _cut(graph: Graph, stand_ins: Mapping[Entry, str]) -> Graph:
    placed: dict[Entry, Entry] = {}

    def redirect(copy: Graph, index: int, node: Node) -> None:
        for place, entry in enumerate(graph.nodes[index]["inputs"]):
            if entry in stand_ins:
                if entry not in placed:
                    placed[entry] = copy.add(make_node(VARIABLE, stand_ins[entry]))
                node["inputs"][place] = placed[entry]

    return graph.rewrite(redirect).pruned()


def _ready_for_cpu(graph: Graph, arrays: Mapping[str, Any]) -> tuple[Graph, dict[str, Array]]:
    """The graph with float16 layers computed in float32, and zeros for its labels."""
    layers = [index for index, node in enumerate(graph.nodes) if node["op"] in LACK_FLOAT16]
    missing = {name: entry for name, entry in graph.variables().items() if name not in arrays}
    probe = graph.symbol([*((i, 0) for i in layers), *missing.values(), *graph.heads])
    types = probe.infer_type_partial(**{name: array.dtype for name, array in arrays.items()})[1]
    halves = {index for index, dtype in zip(layers, types) if dtype == np.float16}

    def widen(copy: Graph, index: int, node: Node) -> Entry | None:
        if index not in halves:
            return None
        name = node["name"]
        node["inputs"] = [
            copy.add(make_node("Cast", f"{name}_wide{place}", [entry], dtype="float32"))
            for place, entry in enumerate(node["inputs"])
        ]
        return copy.add(make_node("Cast", f"{name}_narrow", [copy.add(node)], dtype="float16"))

    shapes = variable_shapes(graph, {k: v.shape for k, v in arrays.items()}) if missing else {}
    labels = {}
    for name, dtype in zip(missing, types[len(layers) :]):
        if (shape := shapes[name]) is None:
            raise ValueError(f"the shape of input {name!r} is missing")
        labels[name] = np.zeros(shape, dtype or np.float32)
    return graph.rewrite(widen), labels
