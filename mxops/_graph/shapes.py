"""Gives a graph's values their shapes and dtypes, and finds which extents are free."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from mxops._core import UNKNOWN, Shape
from mxops._core.specs import dtype_name
from mxops._graph import sizes
from mxops._graph.graph import CUSTOM, Graph, upstream
from mxops._graph.labels import find_labels, predictions
from mxops._graph.running import cause_of

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP


def infer(
    graph: Graph,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: sizes.Axes | None = None,
) -> None:
    """Raises ValueError, and changes nothing, unless these fit the graph and its parameters.

    Afterwards the outputs, the inputs of Custom nodes, and all variables but labels have shapes.
    """
    probe, labels, parameters = sizes.Probe(graph), find_labels(graph), graph.parameters()
    given = sizes.checked_shapes(probe.symbol, input_shapes)
    axes = sizes.checked_axes(dynamic_axes or {}, given)
    stored = {name: array.shape for name, array in parameters.items() if name not in labels}
    try:
        example = probe.shapes(given)
        for name, value in graph.variables().items():
            if name in stored and example.get(value, stored[name]) != stored[name]:
                raise ValueError(
                    f"parameter {name!r} has shape {stored[name]}, "
                    f"but these inputs need {example[value]}"
                )
        example = probe.shapes(stored | given)
        _check_known(graph, labels, example)
        known = {name: array.dtype for name, array in parameters.items()}
        types = _dtypes(probe.symbol, {**known, **(dtypes or {})}, given)
    except mx.MXNetError as error:
        raise ValueError(f"the inputs {given} don't fit the graph: {cause_of(error)}") from None

    others = sizes.at_other_batch_sizes(probe, given, stored)
    if axes:
        # Unless they are held, MXNet would fit a dense layer's weights to any image.
        held = {v.name: example[v] for v in example if v.is_variable and v.name not in labels}
        resized = sizes.at_other_extents(probe, {k: s for k, s in held.items() if s}, axes)
        if others and not any(0 in free for free in axes.values()):
            batches = {given[name][0] for name in axes}
            _check_batch_is_kept(graph, example, batches, others[0], resized)
        others += resized

    graph.input_shapes, graph.dynamic_axes = given, axes
    for value, dtype in zip(probe.values, types):
        value.dtype, value.shapes = dtype, ()
        if (shape := example.get(value)) is not None:
            value.shapes = shape, *(_of_rank(each.get(value), shape) for each in others)
            # A pass may drop the node that a weight's shape follows from.
            if value.is_variable and value.name not in given and UNKNOWN not in value.shape:
                value.producer.set(__shape__=shape)


def _of_rank(other: Shape | None, example: Shape) -> Shape:
    """A bare ``squeeze`` changes its rank with the batch size. Then no extent is fixed."""
    return other if other is not None and len(other) == len(example) else (0,) * len(example)


def _check_batch_is_kept(
    graph: Graph,
    example: sizes.Outcome,
    batches: set[int],
    doubled: sizes.Outcome,
    resized: list[sizes.Outcome],
) -> None:
    """A reshape to ``(-1, 800)`` fits a larger image too, by taking it for more images."""
    scrambled = {
        value
        for value, shape in example.items()
        if shape
        and shape[0] in batches
        and doubled.get(value, ())[:1] == (2 * shape[0],)
        and any(other.get(value, shape)[:1] != shape[:1] for other in resized)
    }
    for node in upstream(value for value in graph.outputs if value in scrambled):
        if scrambled.intersection(node.outputs):
            raise ValueError(
                f"the dynamic axes cannot be free: node {node.name!r} would take a larger input "
                "for a larger batch"
            )


def _check_known(graph: Graph, labels: set[str], shapes: sizes.Outcome) -> None:
    needed = [value for node in graph if node.op == CUSTOM for value in node.inputs]
    sources = upstream(value for value in (*needed, *predictions(graph)) if value not in shapes)
    unknown = [node.output for node in sources if node.output not in shapes]
    for name, value in graph.variables().items():
        if value not in shapes and (name not in labels or value in unknown):
            raise ValueError(f"the shape of input {name!r} is missing")
    if unknown:
        raise ValueError(
            f"node {unknown[0].name!r} has a shape that depends on its data, and cannot be exported"
        )


def _dtypes(probe: mx.sym.Symbol, given: Mapping[str, Any], inputs: sizes.Shapes) -> list[str]:
    """An input without a dtype gets the float type that most variables have, or else float32."""
    attributes = probe.attr_dict()
    flags = {
        name: int(attributes.get(name, {}).get("__dtype__", -1)) for name in probe.list_inputs()
    }
    known = {name: _DTYPE_MX_TO_NP[flag] for name, flag in flags.items() if flag >= 0}
    known.update((name, np.dtype(dtype).type) for name, dtype in given.items() if name in flags)
    floats = [dtype for dtype in known.values() if np.dtype(dtype).kind == "f"]
    default = statistics.mode(floats or [np.float32])
    known = {**dict.fromkeys(inputs, default), **known}
    for name, dtype in zip(probe.list_arguments(), probe.infer_type_partial(**known)[0]):
        known[name] = dtype or default
    return [dtype_name(dtype or default) for dtype in probe.infer_type_partial(**known)[1]]
