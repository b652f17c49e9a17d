"""What the tests of quantize and restore share."""

import mxops

import mxnet as mx
import numpy as np
from mxnet.gluon import nn


def normal(*shape, seed=0):
    return mx.nd.array(np.random.default_rng(seed).normal(size=shape))


def ready(net, *inputs):
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net(*inputs)
    return net


def scale(parameter, part, factor):
    """In NumPy: MXNet can crash when it slices weights that oneDNN has laid out."""
    values = parameter.data().asnumpy()
    values[part] *= factor
    parameter.set_data(mx.nd.array(values))


def quietly(*arguments, **options):
    return mxops.nn.quantize(*arguments, verbose=False, **options)


def decibels(found, wanted):
    found, wanted = found.asnumpy(), wanted.asnumpy()
    return 20 * np.log10(np.linalg.norm(wanted) / np.linalg.norm(found - wanted))


def steps_of(net):
    parameters = net.collect_params(".*log_step").items()
    return {name[:-9]: np.exp(parameter.data().asnumpy()) for name, parameter in parameters}


def values_of(net):
    return {name: parameter.data().asnumpy() for name, parameter in net.collect_params().items()}


class Wired(nn.HybridBlock):
    """Named layers, and a function of F, the block and the input that connects them."""

    def __init__(self, wiring, **layers):
        super().__init__(prefix="")
        self.wiring = wiring
        for name, layer in layers.items():
            setattr(self, name, layer)

    def hybrid_forward(self, F, x):
        return self.wiring(F, self, x)


class Eager(nn.Block):
    """Looks at its input's shape, so it has no graph."""

    def __init__(self, inner):
        super().__init__(prefix="")
        self.inner = inner

    def forward(self, x, *others):
        return self.inner(x.reshape(x.shape), *others)
