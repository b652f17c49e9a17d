"""A 2-bit classifier of scikit-learn's digits, spelled out from ``mx.sym.Custom`` nodes.

``mxops.quantize_weight`` and ``mxops.quantize_activation`` do the same in one node each, and in
that form the trained net is packed, to run on integer kernels.
"""

from __future__ import annotations

import argparse
import os
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import mxops

import mxnet as mx
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

BATCH = 50
BITS = 2
STEPS = 2**BITS - 1


def op(name: str, x: mx.sym.Symbol, **parameters: Any) -> mx.sym.Symbol:
    return mx.sym.Custom(x, op_type=f"mxops_{name}", **parameters)


def two_bits(x: mx.sym.Symbol) -> mx.sym.Symbol:
    """Four levels from 0 to 1. The gradient passes straight through the rounding."""
    return op("round", x * STEPS, grad="ste") / STEPS


def two_bit_weight(w: mx.sym.Symbol) -> mx.sym.Symbol:
    squashed = op("tanh", w)
    top = mx.sym.stop_gradient(op("amax", squashed.abs(), broadcast=True))
    return 2 * two_bits(squashed / (2 * top) + 0.5) - 1


class Quantizers(NamedTuple):
    weight: Callable[[mx.sym.Symbol], mx.sym.Symbol]
    activation: Callable[[mx.sym.Symbol], mx.sym.Symbol]


FLOAT = Quantizers(lambda w: w, mx.sym.relu)
SPELLED_OUT = Quantizers(two_bit_weight, lambda x: two_bits(op("clip", x, a_min=0, a_max=1)))
IN_ONE_NODE = Quantizers(
    lambda w: mxops.quantize_weight(w, BITS), lambda x: mxops.quantize_activation(x, BITS)
)


def network(quantizers: Quantizers) -> mx.sym.Symbol:
    """As is usual, the first and the last layer keep their float weights."""
    x, channels = mx.sym.var("data"), 1
    for index, filters in enumerate((32, 64, 64)):
        weight = mx.sym.var(f"conv{index}_weight", shape=(filters, channels, 3, 3))
        if index > 0:
            weight = quantizers.weight(weight)
        x = mx.sym.Convolution(
            x, weight, no_bias=True, num_filter=filters, kernel=(3, 3), pad=(1, 1)
        )
        x = mx.sym.BatchNorm(x, fix_gamma=False, name=f"norm{index}")
        x = quantizers.activation(x)
        channels = filters
    x = mx.sym.FullyConnected(op("channel_mean", x), num_hidden=10, name="classes")
    return mx.sym.SoftmaxOutput(x, name="softmax")


def digits() -> list[Any]:
    """Images to train on, 450 others to test on, and the labels of each."""
    data = load_digits()
    images = data.images[:, None].astype(np.float32) / 16
    return list(train_test_split(images, data.target, random_state=0, stratify=data.target))


def train(quantizers: Quantizers, epochs: int) -> dict[str, Any]:
    """Returns the parameters."""
    train_x, _, train_y, _ = digits()
    mx.random.seed(0)
    np.random.seed(0)
    batches = mx.io.NDArrayIter(train_x, train_y, BATCH, shuffle=True, last_batch_handle="discard")

    model = mx.mod.Module(network(quantizers))
    model.bind(batches.provide_data, batches.provide_label)
    model.init_params(mx.init.Xavier())
    schedule = mx.lr_scheduler.CosineScheduler(epochs * (len(train_x) // BATCH), base_lr=1e-2)
    options = {"learning_rate": schedule.base_lr, "lr_scheduler": schedule}
    model.init_optimizer(optimizer="adam", optimizer_params=options)
    for _ in trange(epochs, desc="float32" if quantizers is FLOAT else "2-bit", unit="epoch"):
        batches.reset()
        for batch in batches:
            model.forward_backward(batch)
            model.update()
        mx.nd.waitall()
    weights, states = model.get_params()
    return {**weights, **states}


def evaluate(symbol: mx.sym.Symbol, params: dict[str, Any]) -> tuple[float, float]:
    """The accuracy in percent, and the seconds for a batch."""
    _, test_x, _, test_y = digits()
    batches = mx.io.NDArrayIter(test_x, test_y, BATCH)
    model = mx.mod.Module(symbol)
    model.bind(batches.provide_data, batches.provide_label, for_training=False)
    model.set_params(params, params, allow_extra=True)
    ((_, share),) = model.score(batches, "accuracy")
    batch = mx.io.DataBatch([mx.nd.array(test_x[:BATCH])])

    def predict() -> None:
        model.forward(batch, is_train=False)
        model.get_outputs()[0].wait_to_read()

    return 100 * float(share), float(np.median(timeit.repeat(predict, number=1, repeat=100)))


def main() -> None:
    os.environ["MXNET_SUBGRAPH_VERBOSE"] = "0"  # Or each bind for inference logs a line.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    full, low = train(FLOAT, epochs), train(SPELLED_OUT, epochs)
    shapes = {"data": digits()[1][:BATCH].shape}
    nets = {
        "float32": (network(FLOAT), full),
        "2-bit": (network(SPELLED_OUT), low),
        "2-bit, packed": mxops.export.to_packed(network(IN_ONE_NODE), low, shapes, verbose=False),
    }
    print(f"{'':13}  Test accuracy  Parameters  Time for {BATCH} digits")
    for name, (symbol, params) in nets.items():
        size = sum(array.asnumpy().nbytes for array in params.values())
        percent, seconds = evaluate(symbol, params)
        print(f"{name:13}  {percent:12.1f}%  {size / 1e3:7.1f} kB  {1e3 * seconds:15.2f} ms")


if __name__ == "__main__":
    main()
