"""Max pooling's gradient outside training mode, as when BatchNorm is frozen."""

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

HYBRIDIZATIONS = [
    {"active": False},
    {"inline_limit": 0},
    {"static_alloc": True},
    {"static_alloc": True, "static_shape": True},
]
X = np.random.default_rng(0).permutation(2 * 16 * 4 * 4).reshape(2, 16, 4, 4).astype("float32")


def is_largest(window):
    tiles = X.reshape(2, 16, 4 // window, window, 4 // window, window)
    return (tiles == tiles.max((3, 5), keepdims=True)).reshape(X.shape)


@pytest.mark.parametrize("flags", HYBRIDIZATIONS, ids=str)
@pytest.mark.parametrize(("layer", "window"), [(nn.MaxPool2D, 2), (nn.GlobalMaxPool2D, 4)])
def test_it_goes_to_the_maxima(layer, window, flags):
    net, x = layer(), mx.nd.array(X)
    net.hybridize(**flags)
    x.attach_grad()
    net(x)
    with mx.autograd.record(train_mode=False):
        y = net(x)
    y.backward(train_mode=False)
    np.testing.assert_array_equal(x.grad.asnumpy(), is_largest(window))


def test_in_an_executor():
    graph = nn.MaxPool2D()(mx.sym.var("x"))
    executor = graph.simple_bind(mx.cpu(), x=X.shape)
    (y,) = executor.forward(is_train=False, x=X)
    executor.backward(mx.nd.ones_like(y), is_train=False)
    np.testing.assert_array_equal(executor.grad_dict["x"].asnumpy(), is_largest(2))
