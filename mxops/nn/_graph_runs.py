"""Runs a graph from layer to layer. It knows what is added to each, and where the ends are."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from mxops._graph import VARIABLE, Graph, Node, Value
from mxops._graph.kinds import Add, Affine, Linear, has_open_extent, is_identity
from mxops._graph.model import give_parameters, plain
from mxops._graph.running import compiled
from mxops._graph.shapes import infer
from mxops.nn._graph_sites import is_layer
from mxops.nn._sites import Arrival, Call, Run, Site
from mxops.nn._trees import arrays_in

import numpy as np
from mxnet import gluon


class GraphRunner:
    def __init__(
        self,
        graph: Graph,
        input_names: Sequence[str],
        parameters: gluon.ParameterDict,
        calls: Mapping[Node, Call],
    ) -> None:
        self._graph = graph.copy()
        self._input_names, self._parameters = input_names, parameters
        self._calls = {new: calls[old] for old, new in zip(graph, self._graph) if old in calls}
        self._ends = _Ends(self._graph, input_names)
        self._residuals: dict[Node, tuple[Value, Any]] = {}
        self._stages: list[Node | _Stretch] | None = None

    def ends(self, inputs: list[Any]) -> tuple[set[Site], set[Site]]:
        first, last = (
            {self._calls[node].site for node in nodes if node in self._calls}
            for nodes in (self._ends.first, self._ends.last)
        )
        return first, last

    def start(self, inputs: list[Any]) -> Run:
        given = dict(zip(self._input_names, arrays_in(inputs)))
        device = next(iter(given.values())).context
        arrays = {
            value: given[name] if name in given else self._parameters[name].data(device)
            for name, value in self._graph.variables().items()
        }
        arrays = {value: array.as_nd_ndarray() for value, array in arrays.items()}
        if self._stages is None:
            self._stages = self._plan(given)
        unread = Counter(value for stage in self._stages for value in stage.inputs)
        unread.update(self._graph.outputs)
        for stage in self._stages:
            if isinstance(stage, Node):
                arrays[stage.output] = yield self._arrival(stage, arrays)
            else:
                with device:
                    arrays.update(zip(stage.outputs, stage.run(map(arrays.get, stage.inputs))))
            unread.subtract(stage.inputs)
            for value in {value for value in stage.inputs if not unread[value]}:
                del arrays[value]
        return [arrays[value] for value in self._graph.outputs]

    def _arrival(self, node: Node, arrays: Mapping[Value, Any]) -> Arrival:
        call, x = self._calls[node], node.inputs[0]
        bias = arrays[node.inputs[2]] if call.site.has_bias else None
        residual, scale = self._residuals.get(node, (None, 1.0))
        return Arrival(call, arrays[x], bias, x, arrays[residual] if residual else None, scale)

    def _plan(self, inputs: Mapping[str, Any]) -> list[Node | _Stretch]:
        graph = self._graph
        give_parameters(graph, plain(self._parameters))
        used = {name: inputs[name] for name in graph.variables() if name in inputs}
        # Without shapes, sums are not recognised, and the layers aim at their own outputs.
        with contextlib.suppress(ValueError):
            infer(
                graph, {k: x.shape for k, x in used.items()}, {k: x.dtype for k, x in used.items()}
            )
        self._find_residuals()
        give_parameters(graph, {})
        stages: list[Node | _Stretch] = []
        # Only the whole graph tells the batch size of such a node, as an RNN's first state.
        if unsized := [node.output for node in graph if has_open_extent(node)]:
            stages.append(_Stretch(graph, list(graph), unsized, graph.outputs))
        for node, (residual, _) in self._residuals.items():
            node.rewire([*node.inputs, residual])  # So it is computed before the layer.
        working = (n for n in graph if n.op != VARIABLE and n.output not in unsized)
        for halts, group in itertools.groupby(working, self._calls.__contains__):
            nodes = dict.fromkeys(group)
            wanted = [v for n in nodes for v in n.outputs if not set(v.readers) <= nodes.keys()]
            stages += nodes if halts else [_Stretch(graph, nodes, wanted)]
        return stages

    def _find_residuals(self) -> None:
        """Of two layers that meet in a sum, the larger makes up for the other."""
        claims = {}
        layers = [(node, linear) for node in self._calls if (linear := Linear.of(node))]
        for node, linear in sorted(layers, key=lambda pair: math.prod(pair[1].weight.shape)):
            value, scale = node.output, np.ones(())
            while (reader := value.sole_reader) and not Add.of(reader):
                affine = Affine.of(reader)
                if affine and not (linear.has_channels_last and affine.gain.ndim):
                    scale = scale * affine.gain
                elif not is_identity(reader):
                    break
                value = reader.output
            if reader and (add := Add.of(reader)):
                claims[reader] = node, (add.right if add.left is value else add.left, scale)
        self._residuals = dict(claims.values())


class _Stretch:
    """The nodes between two halts, as one operator."""

    def __init__(
        self,
        graph: Graph,
        nodes: Iterable[Node],
        outputs: Sequence[Value],
        for_shapes: Sequence[Value] = (),
    ) -> None:
        inside = dict.fromkeys(node for node in nodes if node.op != VARIABLE)
        read = (value for node in inside for value in node.inputs if value.producer not in inside)
        self._names = {value: f"cut{place}" for place, value in enumerate(dict.fromkeys(read))}
        self.inputs, self.outputs = tuple(self._names), outputs
        self._run = compiled(graph.copy([*outputs, *for_shapes], self._names))

    def run(self, arrays: Iterable[Any]) -> list[Any]:
        return self._run(dict(zip(self._names.values(), arrays)))[: len(self.outputs)]


class _Ends:
    """The layers next to an input or an output.

    A chain of skip connections can bring many layers next to one. Only the outermost count.
    """

    def __init__(self, graph: Graph, input_names: Sequence[str]) -> None:
        def before(node: Node) -> Iterable[Node]:
            return (value.producer for value in node.inputs)

        def after(node: Node) -> Iterable[Node]:
            return (reader for value in node.outputs for reader in value.readers)

        inputs = (value for name, value in graph.variables().items() if name in input_names)
        self.first = {each for x in inputs for each in _outermost(x.readers, after)}
        self.last = {each for y in graph.outputs for each in _outermost([y.producer], before)}


def _outermost(starts: Iterable[Node], inwards: Callable[[Node], Iterable[Node]]) -> set[Node]:
    def reached(nodes: Iterable[Node], passes_layers: bool) -> set[Node]:
        found, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += inwards(node) if passes_layers or not is_layer(node) else ()
        return found

    nearest = set(filter(is_layer, reached(starts, passes_layers=False)))
    return nearest - reached((each for node in nearest for each in inwards(node)), True)
