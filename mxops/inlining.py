"""Training graphs without Custom nodes. On a GPU even an empty one loses to stock operators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mxops._core import UNKNOWN, Operator, Tensor
from mxops._core.specs import dtype_name
from mxops._core.tensor import ACROSS_ELEMENTS
from mxops._core.trainable import trainable_formula
from mxops._core.walking import ordered
from mxops._graph import Graph
from mxops._graph.shapes import infer
from mxops._passes.lower import input_tensors, lower_nodes

import mxnet as mx
from mxnet import gluon
from mxnet.gluon.block import _flatten, _regroup

STATIC = {"static_alloc": True, "static_shape": True}


def inline(net: Any, *example_inputs: Any) -> Any:
    """The same outputs and gradients, from stock operators in place of our Custom nodes.

    ``inline(net, *example_inputs)`` returns a hybridized block that shares the parameters of
    `net`: train that, then save or export `net`. ``inline(sym, input_shapes)`` returns a symbol.
    The batch size stays free. An operator that has no such form stays a Custom node.
    """
    if isinstance(net, mx.sym.Symbol):
        if len(example_inputs) != 1 or not isinstance(example_inputs[0], Mapping):
            raise TypeError("inline takes a symbol with its input shapes by name, as a dict")
        return _inline_symbol(net, example_inputs[0], {})
    if not isinstance(net, gluon.HybridBlock):
        raise TypeError(f"inline takes a HybridBlock or a Symbol, got {type(net).__name__}")
    return InlinedBlock(net, example_inputs)


class InlinedBlock(gluon.HybridBlock):
    """Runs the graph that `net` has for inputs like the examples."""

    def __init__(self, net: gluon.HybridBlock, examples: Sequence[Any]) -> None:
        super().__init__(prefix="")
        try:
            arrays, self._input_format = _flatten(list(examples), "input")
        except ValueError:  # Something else than arrays.
            arrays = []
        if not any(isinstance(x, mx.nd.NDArray) for x in arrays):
            raise TypeError("inline needs example inputs after the net, all of them NDArrays")
        self._dtypes = [getattr(x, "dtype", None) for x in arrays]
        parameters = net.collect_params()
        if any(parameter._deferred_init for parameter in parameters.values()):
            with mx.autograd.pause():
                net(*examples)
        self._params.update(parameters)
        self._reg_params = net._collect_params_with_prefix()

        self._inputs = [
            None if x is None else _variable(f"data{i}", x) for i, x in enumerate(arrays)
        ]
        outputs, self._output_format = _flatten(
            net(*_regroup(self._inputs, self._input_format)), "output"
        )
        graph = mx.sym.Group([output.as_nd_ndarray() for output in outputs])
        used = {v.name: x for v, x in zip(self._inputs, arrays) if v is not None}
        used = {name: used[name] for name in graph.list_inputs() if name in used}
        dtypes = {name: x.dtype for name, x in {**parameters, **used}.items()}
        self._graph = _inline_symbol(graph, {name: x.shape for name, x in used.items()}, dtypes)
        self.hybridize(**(dict(net._flags) or STATIC))

    def forward(self, x: Any, *args: Any) -> Any:
        flat, input_format = _flatten([x, *args], "input")
        if input_format != self._input_format:
            raise TypeError("an inlined net takes as many inputs as its examples, nested alike")
        if any(isinstance(each, mx.sym.Symbol) for each in flat):
            return self.hybrid_forward(mx.sym, x, *args)
        dtypes = [getattr(each, "dtype", None) for each in flat]
        if dtypes != self._dtypes:
            wanted, got = ([x and dtype_name(x) for x in each] for each in (self._dtypes, dtypes))
            raise TypeError(f"this net was inlined for {wanted}, got {got}; inline it again")
        with next(each for each in flat if each is not None).ctx:
            return self._call_cached_op(x, *args)

    def hybrid_forward(self, F: Any, *inputs: Any, **_: Any) -> Any:
        given = {
            v.name: x
            for v, x in zip(self._inputs, _flatten(list(inputs), "input")[0])
            if v is not None
        }
        wanted = set(self._graph.list_inputs())
        graph = self._graph(
            **{name: x.as_nd_ndarray() for name, x in given.items() if name in wanted}
        )
        in_numpy_mode = any(type(x) is not mx.sym.Symbol for x in given.values())
        outputs = [each.as_np_ndarray() if in_numpy_mode else each for each in graph]
        return _regroup(outputs, self._output_format)


def _variable(name: str, like: Any) -> Any:
    symbol = mx.sym.var(name)
    return symbol.as_np_ndarray() if isinstance(like, mx.np.ndarray) else symbol


def _inline_symbol(
    symbol: mx.sym.Symbol, input_shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, Any]
) -> mx.sym.Symbol:
    graph = Graph.of(symbol)
    infer(graph, input_shapes, dtypes)
    traces = {
        node: (prop, trace)
        for node in graph
        if (prop := node.operator) and (trace := _traced(prop, input_tensors(prop, node)))
    }
    rigid = any(_depends_on_extents(*each) for each in traces.values())
    # Inputs of one shape in the example may broadcast at another size.
    may_broadcast = any(sum(UNKNOWN in x.shape for x in node.inputs) > 1 for node in traces)

    def inlined(axes: Mapping[str, Sequence[int]]) -> mx.sym.Symbol:
        copy = graph.copy()
        if axes:
            infer(copy, input_shapes, dtypes, axes)
        nodes = {twin for twin, node in zip(copy, graph) if node in traces}
        lower_nodes(copy, nodes, rigid=rigid, trainable=True)
        return copy.symbol() if type(symbol) is mx.sym.Symbol else copy.symbol().as_np_ndarray()

    for axes in _image_axes(input_shapes) if rigid or may_broadcast else ():
        with contextlib.suppress(ValueError):
            return inlined(axes)
    return inlined({})


def _image_axes(input_shapes: Mapping[str, Sequence[int]]) -> Iterator[dict[str, list[int]]]:
    """Those that may stay free: with channels first or else last, and perhaps no extents of 1."""
    for first, spared in ((2, 0), (1, 1)):
        axes = {k: list(range(first, len(shape) - spared)) for k, shape in input_shapes.items()}
        yield axes
        longer = {k: [axis for axis in axes[k] if input_shapes[k][axis] > 1] for k in axes}
        if longer != axes and any(longer.values()):
            yield longer


def _traced(prop: Operator, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Nothing for an operator that has no form in stock operators with a free batch size."""
    with contextlib.suppress(ValueError):
        if (result := trainable_formula(prop, inputs)) is not None:
            return ordered([result])
    return []


def _depends_on_extents(prop: Operator, trace: Sequence[Tensor]) -> bool:
    """Whether it moves, reduces or broadcasts to an array whose size follows the inputs'."""
    return any(
        UNKNOWN in x.shape
        for y in trace
        if y.op in ACROSS_ELEMENTS or not prop.fits_any_size
        for x in (y, *y.operands)
    )
