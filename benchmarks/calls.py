"""The cost of a call, on 256 elements."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxops

import mxnet as mx

from python_op import through_numpy
from timing import Runner, Samples, race, repeating

SHAPE = (256,)
CHAIN = 50


def _chain(layer: Callable[[Any], Any]) -> Runner:
    graph = mx.sym.var("x")
    for _ in range(CHAIN):
        graph = layer(graph)
    executor = graph.bind(mx.cpu(), [mx.nd.ones(SHAPE)], grad_req="null")
    return repeating(lambda: executor.forward()[0].wait_to_read())


def measure() -> dict[str, dict[str, Samples]]:
    x = mx.nd.ones(SHAPE)
    nodes = race(
        {
            "mxops": _chain(mxops.clip),
            "MXNet": _chain(lambda x: x.clip(0, 1)),
            "Python op": _chain(through_numpy(None, SHAPE)),
        },
        rounds=21,
    )
    nodes = {name: [seconds / CHAIN for seconds in samples] for name, samples in nodes.items()}
    calls = {
        "mxops": repeating(lambda: mxops.clip(x, 0, 1).wait_to_read()),
        "MXNet": repeating(lambda: mx.nd.clip(x, 0, 1).wait_to_read()),
    }
    return {"node": nodes, "imperative": race(calls, rounds=21)}
