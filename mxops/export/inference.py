"""Finds the shapes and dtypes in a graph, and which extents follow the batch size."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import Shape
from mxops._core.operator import dtype_name
from mxops._runtime.protocol import UNKNOWN
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, last_line

import mxnet as mx
import numpy as np


@dataclass(frozen=True)
class Value:
    shape: Shape
    """UNKNOWN where the extent follows the batch size."""
    dtype: str
    example_shape: Shape
    """At the batch size that was given."""


def infer(
    graph: Graph, input_shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, Any]
) -> dict[Entry, Value]:
    """For the outputs, the variables, and the inputs of Custom nodes."""
    variables = {
        node["name"]: (i, 0) for i, node in enumerate(graph.nodes) if node["op"] == VARIABLE
    }
    used = [entry for node in graph.nodes if node["op"] == CUSTOM for entry in node["inputs"]]
    entries = list(dict.fromkeys([*graph.heads, *variables.values(), *used]))
    probe = graph.symbol(entries)
    given = {name: _checked(name, shape, probe) for name, shape in input_shapes.items()}
    try:
        shapes = _shapes(probe, given)
        types = _dtypes(probe, {k: v for k, v in dtypes.items() if k in variables}, list(given))
    except mx.MXNetError as error:
        raise ValueError(f"the inputs {given} don't fit the graph: {last_line(error)}") from None
    try:
        doubled = _shapes(probe, {name: (2 * s[0], *s[1:]) for name, s in given.items()})
    except mx.MXNetError:
        doubled = shapes  # The graph itself fixes the batch size.
    return {
        entry: Value(tuple(m if m == n else UNKNOWN for m, n in zip(shape, other)), dtype, shape)
        for entry, shape, other, dtype in zip(entries, shapes, doubled, types)
    }


def check_parameters(graph: Graph, values: dict[Entry, Value], arrays: dict[str, Any]) -> None:
    for index, node in enumerate(graph.nodes):
        if node["op"] == VARIABLE and node["name"] in arrays:
            wanted, got = values[index, 0].example_shape, arrays[node["name"]].shape
            if wanted != got:
                raise ValueError(
                    f"parameter {node['name']!r} has shape {got}, but these inputs need {wanted}"
                )


def _checked(name: str, shape: Sequence[int], probe: mx.sym.Symbol) -> Shape:
    if name not in probe.list_arguments():
        known = ", ".join(probe.list_arguments()[:5])
        raise ValueError(f"the graph has no input {name!r}; its first arguments are {known}")
    try:
        extents = tuple(map(operator.index, shape))
    except TypeError:
        extents = ()
    if not extents or not 0 < min(extents) <= max(extents) < 2**30:
        raise ValueError(f"the shape of input {name!r} must be positive integers, got {shape}")
    return extents


def _shapes(probe: mx.sym.Symbol, given: Mapping[str, Shape]) -> list[Shape]:
    arguments, outputs, _ = probe.infer_shape_partial(**given)
    for name, shape in zip(probe.list_arguments(), arguments):
        if shape is None or min(shape, default=int(mx.is_np_shape())) <= 0:
            raise ValueError(f"the shape of input {name!r} is missing")
    if any(shape is None or min(shape, default=1) <= 0 for shape in outputs):
        raise ValueError("the graph has shapes that depend on its data, and cannot be exported")
    return [tuple(shape) for shape in outputs]


def _dtypes(probe: mx.sym.Symbol, given: Mapping[str, Any], inputs: list[str]) -> list[str]:
    """An input is float32 unless the graph or the caller says otherwise."""
    known = {name: np.dtype(dtype).type for name, dtype in given.items()}
    for name in [*inputs, *probe.list_arguments()]:
        arguments, outputs, _ = probe.infer_type_partial(**known)
        if None not in outputs:
            break
        if arguments[probe.list_arguments().index(name)] is None:
            known[name] = np.float32
    return [dtype_name(dtype) for dtype in probe.infer_type_partial(**known)[1]]
