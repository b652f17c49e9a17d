"""On a GPU: each operator and a training step, as Custom nodes, inline, and from built-ins."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mxops
from mxops._graph import CUSTOM, VARIABLE, Graph, Node
from mxops._graph.shapes import infer
from mxops._runtime import backend
from mxops.ops.fake_quantize import FakeQuantizeProp
from mxops.testing._modes import as_block

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon.model_zoo import vision

import training
from chained import chained_levels, chained_step, chained_weight
from rows import SIX, Row
from timing import Runner, race, ratio, repeating
from topic import Case, Results, Table, duration, number

TITLE = "On a GPU"
PROCESSES: list[dict[str, str]] = [{}]

IMAGES = (64, 3, 224, 224)
STEPS = ("ResNet-18 step, DoReFa W2A2", "ResNet-18 step, learned W2A2")
CALIBRATION_IMAGES = 8
STATIC = {"static_alloc": True, "static_shape": True}
BITS = 2

ROWS = [*SIX, Row("quantize_activation", {"bits": BITS}), Row("quantize_weight", {"bits": BITS})]
# Not from peers.py: that needs PyTorch, whose CUDA libraries overwrite those that MXNet loads.
BY_HAND: dict[str, Callable[[Any], Any]] = {
    "tanh": mx.sym.tanh,
    "clip": lambda x: x.clip(0, 1),
    "round": mx.sym.contrib.round_ste,
    "amax": lambda x: x.max(keepdims=True).broadcast_like(x),
    "channel_mean": lambda x: x.mean((2, 3), keepdims=True).broadcast_like(x),
    "pixel_shuffle": lambda x: gluon.contrib.nn.PixelShuffle2D(2)(x),
    "quantize_activation": lambda x: chained_levels(x.clip(0, 1), BITS),
    "quantize_weight": lambda w: chained_weight(w, BITS),
}


def _both_ways(block: gluon.HybridBlock, inputs: list[Any]) -> Runner:
    block.hybridize(**STATIC)
    incoming = mx.nd.ones_like(block(*inputs))

    def passes() -> None:
        with mx.autograd.record():
            output = block(*inputs)
        output.backward(incoming)

    return repeating(passes, mx.nd.waitall)


def _operator(row: Row) -> Case:
    ours = functools.partial(getattr(mxops, row.operator), **row.params)
    inputs = [mx.nd.array(x) for x in row.inputs()]
    for x in inputs:
        x.attach_grad()
    blocks = {
        "Custom": as_block(ours),
        "inline": mxops.inline(as_block(ours), *inputs),
        "built-ins": as_block(BY_HAND[row.operator]),
    }
    return Case(row.label, race({name: _both_ways(b, inputs) for name, b in blocks.items()}, 11))


def _chained(net: gluon.HybridBlock) -> gluon.HybridBlock:
    """The same net, with built-ins chained by hand in each quantizer's place."""
    graph = Graph.of(net(mx.sym.var("data")))
    infer(graph, {"data": IMAGES})
    built: dict[Node, Any] = {}
    for node in graph:
        inputs = [built[value.producer] for value in node.inputs]
        if node.op == VARIABLE:
            built[node] = mx.sym.var(node.name, attr=dict(node.attributes))
        elif isinstance(quantizer := node.operator, FakeQuantizeProp):
            x, step = inputs
            rank = len(node.output.shape)
            shape = [-1 if axis == quantizer.axis else 1 for axis in range(rank)]
            built[node] = chained_step(x, step.reshape(shape), *quantizer.bounds)
        elif node.op == CUSTOM:
            built[node] = BY_HAND[node.label.removeprefix("mxops_")](*inputs)
        else:
            operator = getattr(mx.sym, node.op, None) or getattr(mx.sym._internal, node.op)
            built[node] = operator(*inputs, name=node.name, **node.attributes)
    return gluon.SymbolBlock(built[node], mx.sym.var("data"), net.collect_params())


def _steps() -> Iterator[Case]:
    random = np.random.default_rng(0)
    images = mx.nd.array(random.normal(size=IMAGES))
    labels = mx.nd.array(random.integers(1000, size=len(images)))
    plain = vision.resnet18_v1()
    plain.initialize(mx.init.Xavier())
    plain(images)
    low_bit_nets = (
        mxops.nn.convert(plain, BITS, BITS, verbose=False),
        mxops.nn.quantize(plain, images[:CALIBRATION_IMAGES], BITS, BITS, verbose=False),
    )
    for label, low_bit in zip(STEPS, low_bit_nets):
        nets = {
            "float32": plain,
            "Custom": low_bit,
            "inline": mxops.inline(low_bit, images),
            "built-ins": _chained(low_bit),
        }
        for net in nets.values():
            net.hybridize(**STATIC)
        steps = {name: training.stepping(net, images, labels) for name, net in nets.items()}
        yield Case(label, race(steps, 11))


def measure() -> Iterator[Case]:
    gpus = backend.usable_gpus()
    if not gpus:
        raise SystemExit("MXNet sees no GPU.")
    with gpus[0]:
        yield from map(_operator, ROWS)
        yield from _steps()


def table(results: Results) -> Table:
    contenders = ("Custom", "inline", "built-ins")
    rows = []
    for case, samples in results.items():
        rows.append([case, *(duration(samples[who]) for who in contenders)])
        if case in STEPS:
            ratios = (ratio(samples[who], samples["float32"]) for who in contenders)
            rows.append(["Times float32's step", *map(number, ratios)])
    note = f"Forward and backward. The steps are on {'x'.join(map(str, IMAGES))}."
    return Table(["", "`Custom` nodes", "`mxops.inline`", "Built-ins"], rows, note)
