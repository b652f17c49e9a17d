"""The cost of a call, on 256 elements."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import mxops

import mxnet as mx

from python_op import through_numpy
from timing import Runner, race, repeating
from topic import TWO_THREADS, Case, Results, Table, duration

TITLE = "The cost of a call"
PROCESSES = [TWO_THREADS]

SHAPE = (256,)
CHAIN = 50


def chain(layer: Callable[[Any], Any]) -> Runner:
    graph = mx.sym.var("x")
    for _ in range(CHAIN):
        graph = layer(graph)
    executor = graph.bind(mx.cpu(), [mx.nd.ones(SHAPE)], grad_req="null")
    return repeating(lambda: executor.forward()[0].wait_to_read())


def measure() -> Iterator[Case]:
    x = mx.nd.ones(SHAPE)
    nodes = race(
        {
            "mxops": chain(mxops.clip),
            "MXNet": chain(lambda x: x.clip(0, 1)),
            "Python op": chain(through_numpy(None, SHAPE)),
        },
        rounds=21,
    )
    nodes = {name: [seconds / CHAIN for seconds in samples] for name, samples in nodes.items()}
    yield Case("A node in a bound graph", nodes)
    calls = {
        "mxops": repeating(lambda: mxops.clip(x, 0, 1).wait_to_read()),
        "MXNet": repeating(lambda: mx.nd.clip(x, 0, 1).wait_to_read()),
    }
    yield Case("An imperative call", race(calls, rounds=21))


def table(results: Results) -> Table:
    contenders = ("mxops", "MXNet", "Python op")
    rows = [
        [case, *(duration(samples[who]) if who in samples else "" for who in contenders)]
        for case, samples in results.items()
    ]
    return Table(["", "`mxops.clip`", "MXNet's `clip`", "An empty Python `CustomOp`"], rows)
