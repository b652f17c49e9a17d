"""Finds the shapes and dtypes in a graph, and which extents are free."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import UNKNOWN, Shape
from mxops._core.specs import dtype_name
from mxops.export import sizes
from mxops.export.graph import CUSTOM, Entry, Graph, cause_of
from mxops.export.labels import find_labels, prediction_nodes

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP


@dataclass(frozen=True)
class Value:
    dtype: str
    example_shape: Shape
    """At the input shapes that were given."""
    other_shapes: tuple[Shape, ...] = ()
    """At other sizes of the free axes, which are the same for all values of a graph."""

    @property
    def shape(self) -> Shape:
        """UNKNOWN where the extent follows the batch size or a dynamic axis."""
        return tuple(seen[0] if len(set(seen)) == 1 else UNKNOWN for seen in self.extents)

    @property
    def extents(self) -> list[Shape]:
        """For each axis, its extents at all those sizes."""
        return list(zip(self.example_shape, *self.other_shapes))


def infer(
    graph: Graph,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any],
    dynamic_axes: sizes.Axes | None = None,
) -> dict[Entry, Value]:
    """For every entry whose shape can be known.

    That includes the outputs, the inputs of Custom nodes, and all variables but labels.
    """
    probe = sizes.Probe(graph)
    given = sizes.checked_shapes(probe.symbol, input_shapes)
    axes = sizes.checked_axes(dynamic_axes or {}, given)
    with _blaming(given):
        example = probe.shapes(given)
        _check_known(graph, example)
        types = dict(zip(probe.entries, _dtypes(probe.symbol, dtypes, given)))

    others = sizes.at_other_batch_sizes(probe, given)
    if axes:
        resized = sizes.at_other_extents(probe, {**_weight_shapes(graph, example), **given}, axes)
        if others and not any(0 in free for free in axes.values()):
            batches = {given[name][0] for name in axes}
            _check_batch_is_kept(graph, example, batches, others[0], resized)
        others += resized
    return {
        entry: Value(
            types[entry], shape, tuple(_of_rank(each.get(entry), shape) for each in others)
        )
        for entry, shape in example.items()
    }


def variable_shapes(graph: Graph, given: sizes.Shapes) -> dict[str, Shape | None]:
    """As far as they follow from the `given` ones."""
    with _blaming(given):
        shapes = sizes.Probe(graph).shapes(given)
    return {name: shapes.get(entry) for name, entry in graph.variables().items()}


@contextlib.contextmanager
def _blaming(given: sizes.Shapes) -> Iterator[None]:
    try:
        yield
    except mx.MXNetError as error:
        raise ValueError(f"the inputs {given} don't fit the graph: {cause_of(error)}") from None


def _of_rank(other: Shape | None, example: Shape) -> Shape:
    """A bare ``squeeze`` changes its rank with the batch size. Then no extent is fixed."""
    return other if other is not None and len(other) == len(example) else (0,) * len(example)


def _weight_shapes(graph: Graph, example: sizes.Outcome) -> dict[str, Shape]:
    """Unless they are held, MXNet would fit a dense layer's weights to any image."""
    labels = find_labels(graph)
    shapes = {name: example.get(entry) for name, entry in graph.variables().items()}
    return {name: shape for name, shape in shapes.items() if shape and name not in labels}


def _check_batch_is_kept(
    graph: Graph,
    example: sizes.Outcome,
    batches: set[int],
    doubled: sizes.Outcome,
    resized: list[sizes.Outcome],
) -> None:
    """A reshape to ``(-1, 800)`` fits a larger image too, by taking it for more images."""
    scrambled = [
        entry
        for entry, shape in example.items()
        if shape
        and shape[0] in batches
        and doubled.get(entry, ())[:1] == (2 * shape[0],)
        and any(other.get(entry, shape)[:1] != shape[:1] for other in resized)
    ]
    if outputs := set(scrambled).intersection(graph.heads):
        first = min(graph.needed_for(outputs).intersection(index for index, _ in scrambled))
        raise ValueError(
            f"the dynamic axes cannot be free: node {graph.nodes[first]['name']!r} would take a "
            "larger input for a larger batch"
        )


def _check_known(graph: Graph, shapes: sizes.Outcome) -> None:
    predicting = prediction_nodes(graph)
    needed = [entry for node in graph.nodes if node["op"] == CUSTOM for entry in node["inputs"]]
    needed += [head for head in graph.heads if head[0] in predicting]
    unknown = [entry for entry in needed if entry not in shapes]
    sources = predicting | graph.needed_for(unknown)
    for name, entry in graph.variables().items():
        if entry[0] in sources and entry not in shapes:
            raise ValueError(f"the shape of input {name!r} is missing")
    if unknown:
        first = min(e for e in graph.entries() if e not in shapes and e[0] in sources)
        raise ValueError(
            f"node {graph.nodes[first[0]]['name']!r} has a shape that depends on its data, "
            "and cannot be exported"
        )


def _dtypes(probe: mx.sym.Symbol, given: Mapping[str, Any], inputs: Iterable[str]) -> list[str]:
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
