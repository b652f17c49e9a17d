"""Convolution, Custom, convolution, against built-ins. Prints how many runs were wrong."""

import mxops

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

from user_operators import double

LAYERS = {
    "mxops": (mxops.tanh, lambda x: x.tanh()),
    "user": (double, lambda x: 2 * x),
    # With so many consumers, gradients are added to one that a convolution wrote.
    "shared": (mxops.clip, lambda x: x.clip(0, 1)),
}
MODES = (
    {"active": False},
    {},
    {"static_alloc": True},
    {"static_alloc": True, "static_shape": True},
)


class Sandwich(nn.HybridBlock):
    def __init__(self, layer, copies):
        super().__init__()
        self.layer, self.copies = layer, copies
        self.first, self.last = (nn.Conv2D(16, 3, padding=1, in_channels=16) for _ in range(2))
        mx.random.seed(0)
        self.initialize(mx.init.Xavier())

    def hybrid_forward(self, F, x):
        x = self.first(x)
        if self.copies == 1:
            return self.last(self.layer(x))
        return F.add_n(*((self.layer(x), self.last(x))[i % 2] for i in range(self.copies)))


def results(net, x):
    with mx.autograd.record():
        y = net(x)
    y.backward()
    return [array.asnumpy() for array in (y, x.grad, net.first.weight.grad(), net(x))]


def count_wrong_runs(name):
    x = mx.nd.array(np.random.default_rng(0).normal(size=(1, 16, 32, 32)))
    x.attach_grad()
    copies = 10 if name == "shared" else 1
    layer, builtin = LAYERS[name]
    # The built-in clip ignores `add`, so the reference keeps it apart from the shared tensor.
    wanted = results(Sandwich(lambda x: builtin(x * 1), copies), x)
    wrong = 0
    for mode in MODES:
        net = Sandwich(layer, copies)
        net.hybridize(**mode)
        for _ in range(5):
            pairs = zip(results(net, x), wanted)
            wrong += not all(np.abs(a - b).max() <= 1e-4 * np.abs(b).max() for a, b in pairs)
    return wrong


if __name__ == "__main__":
    for name in LAYERS:
        print(name, count_wrong_runs(name), flush=True)
