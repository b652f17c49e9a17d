"""Defines three operators, trains a digit classifier with them, and exports it."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import mxops
from mxops import extend
from mxops.extend import Tensor

import mxnet as mx
import numpy as np
import onnxruntime
from mxnet import gluon
from mxnet.gluon import nn
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

BATCH = 50


@extend.elementwise("example_mish")
def mish(x: Tensor) -> Tensor:
    """Misra, arXiv 1908.08681."""
    return x * x.softplus().tanh()


@extend.elementwise("example_swish")
def swish(x: Tensor, beta: Tensor) -> Tensor:
    """Ramachandran et al., arXiv 1710.05941."""
    return x * (beta * x).sigmoid()


@extend.elementwise("example_ternary")
def ternary(w: Tensor, *, threshold: float = 0.05) -> Tensor:
    """-1, 0 or 1. The gradient passes straight through."""
    return extend.straight_through((w > threshold) - (w < -threshold), w)


class Swish(gluon.HybridBlock):
    """With a learned slope per channel, which broadcasts over the batch and the image."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.beta = self.params.get("beta", shape=(channels, 1, 1), init="ones")

    def hybrid_forward(self, F: Any, x: Any, beta: Any) -> Any:
        return swish(x, beta)


def network() -> nn.HybridSequential:
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), Swish(16))
        net.add(mxops.nn.QConv2D(32, 3, use_bias=False, weight_quantizer=ternary.block()))
        net.add(nn.BatchNorm(), mish.block(), nn.Dense(10))
    return net


def train(net: gluon.Block, images: Any, labels: Any, epochs: int) -> None:
    criterion = gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 3e-3})
    data = gluon.data.ArrayDataset(images, labels)
    for _ in trange(epochs, unit="epoch"):
        for x, y in gluon.data.DataLoader(data, BATCH, shuffle=True, last_batch="discard"):
            with mx.autograd.record():
                loss = criterion(net(x), y)
            loss.backward()
            trainer.step(BATCH)
        mx.nd.waitall()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--out", type=Path, default=Path("out/own_operators"), metavar="DIR")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be at least 1")
    digits = load_digits()
    images = digits.images[:, None].astype(np.float32) / 16
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, random_state=0)

    mx.random.seed(0)
    np.random.seed(0)
    net = network()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    train(net, train_x, train_y, args.epochs)

    args.out.mkdir(parents=True, exist_ok=True)
    path = args.out / "digits.onnx"
    mxops.export.to_onnx(net, net.collect_params(), {"data": (1, 1, 8, 8)}, path, verbose=False)
    (exported,) = onnxruntime.InferenceSession(str(path)).run(None, {"data": test_x})
    for where, scores in (("mxops", net(mx.nd.array(test_x)).asnumpy()), (path, exported)):
        print(f"Test accuracy with {where}: {100 * np.mean(scores.argmax(1) == test_y):.1f}%")


if __name__ == "__main__":
    main()
