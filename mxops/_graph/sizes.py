"""Finds which extents of a graph's inputs may change, by trying other sizes."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from mxops._core import Shape
from mxops._graph.graph import Graph, Value
from mxops._graph.running import cause_of

import mxnet as mx

Shapes = Mapping[str, Shape]
Axes = Mapping[str, Sequence[int]]
Outcome = dict[Value, Shape]
"""It lacks the values whose shapes MXNet cannot tell."""


def checked_shapes(symbol: mx.sym.Symbol, input_shapes: Mapping[str, Any]) -> dict[str, Shape]:
    shapes = {}
    for name, shape in input_shapes.items():
        if name not in symbol.list_arguments():
            known = ", ".join(symbol.list_arguments()[:5])
            raise ValueError(f"the graph has no input {name!r}; its first arguments are {known}")
        shapes[name] = extents = _integers(shape) or ()
        if not extents or not 0 < min(extents) <= max(extents) < 2**30:
            raise ValueError(f"the shape of input {name!r} must be positive integers, got {shape}")
    return shapes


def checked_axes(dynamic_axes: Any, shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """Sorted, and not negative."""
    if not isinstance(dynamic_axes, Mapping):
        raise TypeError(f"dynamic_axes must be like {{'data': (2, 3)}}, got {dynamic_axes!r}")
    checked = {}
    for name, given in dynamic_axes.items():
        if name not in shapes:
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {', '.join(shapes)}")
        rank = len(shapes[name])
        axes = _integers(given if isinstance(given, Iterable) else [given])
        if axes is None or not all(-rank <= axis < rank for axis in axes):
            raise ValueError(
                f"the dynamic axes of {name!r} must be integers from {-rank} to {rank - 1}, "
                f"got {given!r}"
            )
        if axes:
            checked[name] = tuple(sorted({axis % rank for axis in axes}))
    return checked


def _integers(values: Any) -> tuple[int, ...] | None:
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        return None


class Probe:
    """Infers the shapes of all of a graph's values."""

    def __init__(self, graph: Graph) -> None:
        self.values = [value for node in graph for value in node.outputs]
        self.symbol = graph.symbol(self.values)

    def shapes(self, given: Shapes) -> Outcome:
        """Raises MXNetError if they don't fit."""
        is_np, inferred = mx.is_np_shape(), self.symbol.infer_shape_partial(**given)[1]
        shapes = {
            value: tuple(shape)
            for value, shape in zip(self.values, inferred)
            if shape is not None and min(shape, default=int(is_np)) > 0
        }
        # MXNet does not check this, and would then write out of bounds.
        for value, after in shapes.items():
            before = value.producer.op == "Reshape" and shapes.get(value.producer.inputs[0])
            if before and after and math.prod(before) != math.prod(after):
                raise mx.MXNetError(f"node {value.name!r} cannot reshape {before} to {after}")
        return shapes

    def fitting(self, trials: Iterable[Shapes]) -> list[Outcome]:
        outcomes = []
        for trial in trials:
            with contextlib.suppress(mx.MXNetError):
                outcomes.append(self.shapes(trial))
        return outcomes


def doubling(given: Shapes, batched: Iterable[str]) -> Shapes:
    return {**given, **{name: (2 * given[name][0], *given[name][1:]) for name in batched}}


def at_other_batch_sizes(probe: Probe, given: Shapes, held: Shapes) -> list[Outcome]:
    """With all batch sizes doubled, then with each that may differ from the others.

    Not every input need have a batch axis. Empty if the graph itself fixes the batch size.
    """
    alike = ([name for name in given if given[name][0] == shape[0]] for shape in given.values())
    for batched in (list(given), *alike, *([name] for name in given)):
        together = probe.fitting([doubling({**held, **given}, batched)])
        if together:
            alone = [doubling({**held, **given}, [name]) for name in batched if len(batched) > 1]
            return together + probe.fitting(alone)
    return []


def at_other_extents(probe: Probe, given: Shapes, axes: Axes) -> list[Outcome]:
    """With all inputs resized, then with each that may differ from the others.

    Raises ValueError, with MXNet's word on the node, if the axes cannot change.
    """
    # Some nets take only multiples of a stride, and some only one more than those.
    growths = (lambda n: 2 * n, lambda n: max(2 * n - 1, 3), lambda n: n + 256)
    trials = [resized(given, axes, lambda n, _, grow=grow: grow(n)) for grow in growths]
    outcomes = probe.fitting(trials)
    if not outcomes:
        try:
            probe.shapes(trials[0])
        except mx.MXNetError as error:
            raise ValueError(f"the axes {dict(axes)} cannot be free: {cause_of(error)}") from None
    alone = [{name: free} for name, free in axes.items() if len(axes) > 1]
    return outcomes + probe.fitting(resized(given, each, lambda n, _: 2 * n) for each in alone)


def nearby_sizes(given: Shapes, axes: Axes) -> Iterator[Shapes]:
    """Other extents for the axes, the small and uneven first. They need not fit a graph."""
    for step in (1, 2, 4, 8, 16, 32, 64):
        yield resized(given, axes, lambda n, place, step=step: n + step * (2 * place + 1))
        yield resized(given, axes, lambda n, _, step=step: n + step)
    yield resized(given, axes, lambda n, _: 2 * n)
    yield resized(given, axes, lambda n, _: 2 * n - 1)
    yield resized(given, axes, lambda n, _: n + 256)


def resized(given: Shapes, axes: Axes, grow: Callable[..., int]) -> Shapes:
    """`grow` takes an extent, and its place among the axes of its input."""
    grown = dict(given)
    for name, free in axes.items():
        extents = enumerate(given[name])
        grown[name] = tuple(grow(n, free.index(axis)) if axis in free else n for axis, n in extents)
    return grown
