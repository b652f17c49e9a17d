"""A 2-bit classifier of scikit-learn's digits, spelled out from ``mx.sym.Custom`` nodes.

``mxops.quantize_weight`` and ``mxops.quantize_activation`` do the same in one node each.
"""

from __future__ import annotations

import argparse
from typing import Any

import mxops  # noqa: F401 (importing it registers the operators)

import mxnet as mx
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

BATCH = 50
STEPS = 2**2 - 1


def op(name: str, x: mx.sym.Symbol, **parameters: Any) -> mx.sym.Symbol:
    return mx.sym.Custom(x, op_type=f"mxops_{name}", **parameters)


def two_bits(x: mx.sym.Symbol) -> mx.sym.Symbol:
    """Four levels from 0 to 1. The gradient passes straight through the rounding."""
    return op("round", x * STEPS, grad="ste") / STEPS


def two_bit_weight(w: mx.sym.Symbol) -> mx.sym.Symbol:
    squashed = op("tanh", w)
    top = mx.sym.stop_gradient(op("amax", squashed.abs(), broadcast=True))
    return 2 * two_bits(squashed / (2 * top) + 0.5) - 1


def network(low_bit: bool) -> mx.sym.Symbol:
    """As is usual, the first and the last layer keep their float weights."""
    x, channels = mx.sym.var("data"), 1
    for index, filters in enumerate((32, 64, 64)):
        weight = mx.sym.var(f"conv{index}_weight", shape=(filters, channels, 3, 3))
        if low_bit and index > 0:
            weight = two_bit_weight(weight)
        x = mx.sym.Convolution(
            x, weight, no_bias=True, num_filter=filters, kernel=(3, 3), pad=(1, 1)
        )
        x = mx.sym.BatchNorm(x, fix_gamma=False, name=f"norm{index}")
        x = two_bits(op("clip", x, a_min=0, a_max=1)) if low_bit else mx.sym.relu(x)
        channels = filters
    x = mx.sym.FullyConnected(op("channel_mean", x), num_hidden=10, name="classes")
    return mx.sym.SoftmaxOutput(x, name="softmax")


def train(low_bit: bool, epochs: int) -> float:
    """Returns the accuracy on 450 digits that it did not train on, in percent."""
    digits = load_digits()
    train_x, test_x, train_y, test_y = train_test_split(
        digits.images[:, None] / 16, digits.target, random_state=0, stratify=digits.target
    )
    mx.random.seed(0)
    np.random.seed(0)
    batches = mx.io.NDArrayIter(train_x, train_y, BATCH, shuffle=True, last_batch_handle="discard")

    model = mx.mod.Module(network(low_bit))
    model.bind(batches.provide_data, batches.provide_label)
    model.init_params(mx.init.Xavier())
    schedule = mx.lr_scheduler.CosineScheduler(epochs * (len(train_x) // BATCH), base_lr=1e-2)
    options = {"learning_rate": schedule.base_lr, "lr_scheduler": schedule}
    model.init_optimizer(optimizer="adam", optimizer_params=options)
    for _ in trange(epochs, desc="2-bit" if low_bit else "float32", unit="epoch"):
        batches.reset()
        for batch in batches:
            model.forward_backward(batch)
            model.update()
        mx.nd.waitall()
    ((_, accuracy),) = model.score(mx.io.NDArrayIter(test_x, test_y, BATCH), "accuracy")
    return 100 * float(accuracy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    epochs = parser.parse_args().epochs
    if epochs < 1:
        parser.error("--epochs must be at least 1")
    full, low = train(False, epochs), train(True, epochs)
    print(f"Test accuracy: float32 {full:.1f}%, 2-bit {low:.1f}%")


if __name__ == "__main__":
    main()
