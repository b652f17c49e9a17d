"""Finds the shapes and dtypes in a graph, and which extents follow the batch size."""

from __future__ import annotations

import contextlib
import operator
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import Shape
from mxops._core.operator import dtype_name
from mxops._runtime.protocol import UNKNOWN
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, cause_of

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP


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
        types = _dtypes(probe, {k: v for k, v in dtypes.items() if k in variables}, given)
    except mx.MXNetError as error:
        raise ValueError(f"the inputs {given} don't fit the graph: {cause_of(error)}") from None
    doubled = _at_another_batch_size(probe, given) or shapes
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


def _at_another_batch_size(probe: mx.sym.Symbol, given: Mapping[str, Shape]) -> list[Shape] | None:
    """Not every input need have a batch axis. None if the graph itself fixes the batch size."""
    alike = ([name for name in given if given[name][0] == shape[0]] for shape in given.values())
    for batched in (list(given), *alike, *([name] for name in given)):
        doubled = {name: (2 * given[name][0], *given[name][1:]) for name in batched}
        with contextlib.suppress(mx.MXNetError):
            return _shapes(probe, {**given, **doubled})
    return None


def _dtypes(probe: mx.sym.Symbol, given: Mapping[str, Any], inputs: Iterable[str]) -> list[str]:
    """An input without a dtype gets the float type that most variables have, or else float32."""
    attributes = probe.attr_dict()
    flags = {
        name: int(attributes.get(name, {}).get("__dtype__", -1)) for name in probe.list_inputs()
    }
    known = {name: _DTYPE_MX_TO_NP[flag] for name, flag in flags.items() if flag >= 0}
    known.update((name, np.dtype(dtype).type) for name, dtype in given.items())
    floats = [dtype for dtype in known.values() if np.dtype(dtype).kind == "f"]
    default = statistics.mode(floats or [np.float32])
    known = {**dict.fromkeys(inputs, default), **known}
    for name, dtype in zip(probe.list_arguments(), probe.infer_type_partial(**known)[0]):
        known[name] = dtype or default
    return [dtype_name(dtype) for dtype in probe.infer_type(**known)[1]]
