"""What an export starts from: a graph, its parameters, and what its inputs may be."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from mxops._core import UNKNOWN, Shape
from mxops.export import sizes
from mxops.export.graph import Entry, Graph
from mxops.export.inference import Value, infer, variable_shapes
from mxops.export.labels import find_labels, passes_for_label
from mxops.export.naming import with_unique_names
from mxops.export.running import as_ndarray

import mxnet as mx
import numpy as np
from mxnet.gluon.block import _flatten


class MissingParameterError(ValueError):
    def __init__(self, name: str, looks_like_input: bool) -> None:
        super().__init__(f"{name!r} is neither among the parameters nor an input")
        self.name, self.looks_like_input = name, looks_like_input


@dataclasses.dataclass(frozen=True)
class Model:
    graph: Graph
    """No two nodes have one name, unless both are outputs or variables."""
    params: dict[str, Any]
    """NDArrays on the CPU."""
    input_shapes: dict[str, Shape]
    dtypes: dict[str, Any]
    dynamic_axes: dict[str, tuple[int, ...]]

    @classmethod
    def of(
        cls,
        sym: mx.sym.Symbol,
        params: Any,
        input_shapes: Mapping[str, Sequence[int]],
        dtypes: Mapping[str, Any] | None = None,
        dynamic_axes: sizes.Axes | None = None,
    ) -> Model:
        """Raises ValueError unless these fit together. `sym` may be a block too."""
        sym = as_symbol(sym, input_shapes)
        graph = with_unique_names(Graph.of(sym))
        graph.custom_nodes()
        shapes = sizes.checked_shapes(sym, input_shapes)
        variables = graph.variables()
        arrays = plain_parameters(params)
        arrays = {k: v for k, v in arrays.items() if k in variables and k not in shapes}
        dtypes = {**{name: array.dtype for name, array in arrays.items()}, **(dtypes or {})}
        inferred, labels = variable_shapes(graph, shapes), find_labels(graph)
        for name, array in arrays.items():
            if inferred[name] not in (None, array.shape):
                raise ValueError(
                    f"parameter {name!r} has shape {array.shape}, "
                    f"but these inputs need {inferred[name]}"
                )
            if name not in labels:
                graph.nodes[variables[name][0]]["attrs"]["__shape__"] = str(array.shape)

        model = cls(graph, arrays, shapes, dtypes, sizes.checked_axes(dynamic_axes or {}, shapes))
        values = model.values
        for name, entry in variables.items():
            if name not in labels and not model.supplies(name):
                has_batch_axis = UNKNOWN in values[entry].shape
                if not passes_for_label(graph, name, has_batch_axis):
                    raise MissingParameterError(name, has_batch_axis)
        return model

    @functools.cached_property
    def values(self) -> dict[Entry, Value]:
        return infer(self.graph, self.input_shapes, self.dtypes, self.dynamic_axes)

    def supplies(self, variable: str) -> bool:
        return variable in self.params or variable in self.input_shapes

    def replace(self, graph: Graph, params: dict[str, Any] | None = None) -> Model:
        """The model after a pass, which may have dropped inputs."""
        variables = graph.variables()

        def used(by_name: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_name.items() if name in variables}

        arrays = used(self.params if params is None else params)
        # An input's dtype may have followed from parameters that are now gone.
        before = self.graph.variables()
        dtypes = {name: self.values[before[name]].dtype for name in self.input_shapes}
        dtypes |= {name: array.dtype for name, array in arrays.items()}
        return Model(graph, arrays, used(self.input_shapes), dtypes, used(self.dynamic_axes))


def plain_parameters(params: Any) -> dict[str, Any]:
    """Dense NDArrays on the CPU, without a checkpoint's prefixes.

    Takes a block, its ``collect_params()``, or a mapping from names to arrays.
    """
    if isinstance(params, mx.gluon.Block):
        params = params.collect_params()
    if not hasattr(params, "items"):
        raise TypeError(f"params must be a block or a dict of arrays, got {type(params).__name__}")
    arrays = {}
    for name, array in params.items():
        if isinstance(array, mx.gluon.Parameter):
            array = array._reduce()  # As Gluon saves it: from any devices, dense or sparse.
        values = array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array)
        bare = name[4:] if name.startswith(("arg:", "aux:")) else name
        arrays[bare] = as_ndarray(values)
    return arrays


def as_symbol(sym: Any, input_shapes: Mapping[str, Sequence[int]]) -> mx.sym.Symbol:
    """A block is called with a variable for each input, in their order."""
    if not isinstance(input_shapes, Mapping):
        raise TypeError(f"input_shapes must be like {{'data': (1, 3, 8, 8)}}, got {input_shapes!r}")
    if not isinstance(sym, mx.gluon.HybridBlock):
        return sym
    variables = [mx.sym.var(name) for name in input_shapes]
    outputs = sym(*(v.as_np_ndarray() if mx.is_np_array() else v for v in variables))
    if isinstance(outputs, mx.sym.Symbol):
        return outputs
    return mx.sym.Group([output.as_nd_ndarray() for output in _flatten(outputs, "output")[0]])
