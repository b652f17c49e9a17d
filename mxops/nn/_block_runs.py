"""Halts a net's own Python code at its layers: to trace it, or to run one that has no graph."""

from __future__ import annotations

import copy
import itertools
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from mxops._graph import Graph
from mxops.nn._block_sites import BlockSite
from mxops.nn._graph_runs import GraphRunner
from mxops.nn._sites import Arrival, Call, Run, Site, complete
from mxops.nn._trees import arrays_in, blocks_in, map_arrays

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.block import _regroup


def traced(net: gluon.Block, sites: Sequence[Site], inputs: list[Any]) -> GraphRunner:
    """Raises whatever the net does if it doesn't run on symbols."""
    calls: dict[str, Call] = {}
    names: list[str] = []

    def product(call: Call, x: Any, weight: Any, bias: Any) -> Any:
        y = call.site.compute(x, weight, bias, name=f"mxops_call{len(calls)}")
        calls[y.name] = call
        return y

    def variable(_: Any) -> Any:
        names.append(f"mxops_input{len(names)}")
        return _as_the_net_expects(mx.sym.var(names[-1]))

    outputs = _intercepted(net, sites, product)[net](*map_arrays(variable, inputs))
    graph = Graph.of(mx.sym.Group([each.as_nd_ndarray() for each in arrays_in(outputs)]))
    by_node = {node: calls[node.name] for node in graph if node.name in calls}
    return GraphRunner(graph, names, net.collect_params(), by_node)


class BlockRunner:
    """Each run has a thread, only so that it can halt inside the net's code. One runs at a time."""

    def __init__(
        self, net: gluon.Block, sites: Sequence[Site], graphs: Mapping[gluon.Block, GraphRunner]
    ) -> None:
        """`graphs` is for the `SymbolBlock`s in the net."""
        self._net, self._sites, self._graphs = net, sites, graphs

    def start(self, inputs: list[Any]) -> Run:
        arrivals: queue.SimpleQueue[Any] = queue.SimpleQueue()
        products: queue.SimpleQueue[Any] = queue.SimpleQueue()
        modes = mx.np_shape(mx.is_np_shape()), mx.util.np_array(mx.is_np_array())
        device = mx.Context(mx.current_context())

        def halt(arrival: Arrival) -> Any:
            arrivals.put(arrival)
            if (product := products.get()) is None:
                raise GeneratorExit
            return product

        def work() -> None:
            try:
                with modes[0], modes[1], device:
                    arrivals.put(self._run(inputs, halt))
            except BaseException as error:  # The caller's thread raises it.
                arrivals.put(error)

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        try:
            while isinstance(message := arrivals.get(), Arrival):
                products.put((yield message))
        finally:
            products.put(None)
            thread.join()
        if isinstance(message, BaseException):
            raise message
        return list(message)

    def _run(self, inputs: list[Any], halt: Callable[[Arrival], Any]) -> list[Any]:
        def run_graph(block: gluon.SymbolBlock, *given: Any) -> Any:
            outputs = complete(self._graphs[block].start(list(given)), halt)
            return _regroup(list(map(_as_the_net_expects, outputs)), block._out_format)

        def product(call: Call, x: Any, weight: Any, bias: Any) -> Any:
            return halt(Arrival(call, x, bias))

        twins = _intercepted(self._net, self._sites, product)
        for block in self._graphs:
            twins[block].forward = partial(run_graph, block)
        # The net may change its inputs in place.
        outputs = twins[self._net](*map_arrays(lambda x: x.copy(), inputs))
        return [each.as_nd_ndarray() for each in arrays_in(outputs)]

    def ends(self, inputs: list[Any]) -> tuple[set[Site], set[Site]]:
        """By experiment: which layers' inputs change when the products of others do."""
        usual: dict[Call, Any] = {}

        def unmoved(disturbed: Callable[[Call], bool]) -> set[Call]:
            same = set()

            def product(arrival: Arrival) -> Any:
                x, y = arrival.x.asnumpy(), arrival.in_float()
                if np.array_equal(usual.setdefault(arrival.call, x), x):
                    same.add(arrival.call)
                if disturbed(arrival.call):
                    noise = np.random.default_rng(0).normal(
                        0, 1 + y.abs().max().asscalar(), y.shape
                    )
                    return y + mx.nd.array(noise, y.context, y.dtype)
                return y

            complete(self.start(inputs), product)
            return same

        every = unmoved(lambda _: False)
        first = unmoved(lambda _: True) & every
        last = {call for call in every if unmoved(call.__eq__) >= every}
        return {call.site for call in first}, {call.site for call in last}


def _intercepted(
    net: gluon.Block, sites: Sequence[Site], product: Callable[[Call, Any, Any, Any], Any]
) -> dict[gluon.Block, gluon.Block]:
    """A twin for each block, with the same parameters, so that runs can't share any state."""
    blocks = blocks_in(net)
    kept: dict[int, Any] = {id(each): each for each in net.collect_params().values()}
    kept |= {id(getattr(block, "_cached_op", None)): None for block in blocks}
    twins = dict(zip(blocks, copy.deepcopy(blocks, kept)))

    def forward(site: Site, numbers: Any, _: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        operands = (None if each is None else each.as_nd_ndarray() for each in (x, weight, bias))
        y = _as_the_net_expects(product(Call(site, next(numbers)), *operands))
        activation = getattr(twins[site.block], "act", None)
        return y if activation is None else activation(y)

    for twin in twins.values():
        twin._active = False
    for site in sites:
        if isinstance(site, BlockSite) and not site.obstacle:
            twins[site.block].hybrid_forward = partial(forward, site, itertools.count())
    return twins


def _as_the_net_expects(array: Any) -> Any:
    return array.as_np_ndarray() if mx.is_np_array() else array
