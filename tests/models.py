"""What the tests of whole models share."""

import json
from collections import Counter
from contextlib import contextmanager

import mxnet as mx
import numpy as np
from mxnet.gluon import nn

X = mx.nd.array(np.random.default_rng(0).normal(size=(2, 3, 32, 32)))


def operators(net):
    x = mx.sym.var("x")
    graph = net(x.as_np_ndarray() if mx.is_np_array() else x)
    attributes = [
        (node["op"], node.get("attrs", {})) for node in json.loads(graph.tojson())["nodes"]
    ]
    return Counter(attrs.get("op_type") or attrs.get("act_type") or op for op, attrs in attributes)


def started(net):
    net.initialize(mx.init.Xavier())
    net(X)
    return net


def sequence(*blocks, kind=nn.HybridSequential):
    net = kind(prefix="")
    net.add(*blocks)
    return net


def imported(net, folder, *inputs):
    """The net as a SymbolBlock, by way of a checkpoint."""
    net.hybridize()
    net(*inputs)
    net.export(str(folder / "net"))
    names = [f"data{index}" for index in range(len(inputs))] if inputs[1:] else ["data"]
    files = str(folder / "net-symbol.json"), str(folder / "net-0000.params")
    return nn.SymbolBlock.imports(files[0], names, files[1])


@contextmanager
def numpy_mode(active=True):
    with mx.np_shape(active), mx.util.np_array(active):
        yield


def levels(x, step, low, high):
    return step * np.rint(np.clip(x / step, low, high))
