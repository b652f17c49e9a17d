"""A training step of a small W2A2 net: in float, with our quantizers, and with chained ones."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mxops

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

from chained import chained_levels, chained_weight
from timing import Runner, race, ratio, repeating
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, duration, number

TITLE = "A training step"
PROCESSES = [TWO_THREADS | WARM_HEAP]

KINDS = {"float32": "float32", "mxops": "W2A2 with mxops", "chained": "W2A2 with chained built-ins"}
LAYERS = ((32, 1), (32, 2), (64, 1), (64, 2))
"""Filters and stride. The first convolution and the classifier keep their float weights."""
INPUT = (32, 3, 32, 32)
BITS = 2


class ChainedConv(nn.Conv2D):
    def hybrid_forward(self, F: Any, x: Any, weight: Any) -> Any:
        return super().hybrid_forward(F, x, chained_weight(weight, BITS))


def _network(kind: str) -> nn.HybridSequential:
    net, channels = nn.HybridSequential(), INPUT[1]
    for index, (filters, stride) in enumerate(LAYERS):
        options: dict[str, Any] = {"padding": 1, "in_channels": channels, "use_bias": False}
        if index == 0 or kind == "float32":
            net.add(nn.Conv2D(filters, 3, stride, **options))
        elif kind == "mxops":
            net.add(mxops.nn.QConv2D(filters, 3, stride, weight_bits=BITS, **options))
        else:
            net.add(ChainedConv(filters, 3, stride, **options))
        activations = {
            "float32": nn.Activation("relu"),
            "mxops": mxops.nn.QActivation(BITS),
            "chained": nn.HybridLambda(lambda F, x: chained_levels(x.clip(0, 1), BITS)),
        }
        net.add(nn.BatchNorm(), activations[kind])
        channels = filters
    # Global pooling would put the float net's backward pass on oneDNN's slow reference code.
    net.add(nn.Flatten(), nn.Dense(10))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True, static_shape=True)
    return net


def stepping(net: gluon.Block, images: Any, labels: Any) -> Runner:
    criterion = gluon.loss.SoftmaxCrossEntropyLoss()
    criterion.hybridize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.01})

    def step() -> None:
        with mx.autograd.record():
            loss = criterion(net(images), labels)
        loss.backward()
        trainer.step(len(images))

    return repeating(step, mx.nd.waitall)


def measure() -> Iterator[Case]:
    random = np.random.default_rng(0)
    images = mx.nd.array(random.normal(size=INPUT))
    labels = mx.nd.array(random.integers(10, size=INPUT[0]))
    nets, scores = {}, {}
    for kind in KINDS:
        nets[kind] = _network(kind)
        with mx.autograd.train_mode():
            scores[kind] = nets[kind](images).asnumpy()
    np.testing.assert_allclose(scores["mxops"], scores["chained"], atol=0.02)
    steps = {kind: stepping(net, images, labels) for kind, net in nets.items()}
    yield Case("step", race(steps, rounds=41))


def table(results: Results) -> Table:
    step = results["step"]
    rows = [
        [label, duration(step[kind]), number(ratio(step[kind], step["float32"]))]
        for kind, label in KINDS.items()
    ]
    return Table(["", "Time", "Times float32's"], rows)
