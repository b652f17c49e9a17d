"""Seeded random nets with branches and skips, and parameters under which every layer matters."""

from random import Random

import mxops

import mxnet as mx
import numpy as np

S = mx.sym
SHAPE = (2, 4, 6, 6)


def convolution(x, **options):
    return S.Convolution(x, kernel=(3, 3), pad=(1, 1), num_filter=4, **options)


UNARY = [
    convolution,
    convolution,
    lambda x: convolution(x, no_bias=True, num_group=2),
    lambda x: S.Deconvolution(x, kernel=(1, 1), num_filter=4),
    S.BatchNorm,
    lambda x: S.BatchNorm(x, fix_gamma=False),
    lambda x: S.Activation(x, act_type="relu"),
    lambda x: S.Activation(x, act_type="sigmoid"),
    lambda x: S.LeakyReLU(x, act_type="prelu"),
    S.LeakyReLU,
    S.Dropout,
    S.identity,
    lambda x: x.clip(0, 2),
    lambda x: S.Pooling(x, kernel=(3, 3), pad=(1, 1)),
    lambda x: S.Pooling(
        S.UpSampling(x, scale=2, sample_type="nearest"), kernel=(2, 2), stride=(2, 2)
    ),
    lambda x: S.Pooling(x.pad("edge", (0, 0, 0, 0, 1, 1, 1, 1)), kernel=(3, 3), pool_type="avg"),
    lambda x: x.flip(1),
    mxops.tanh,
    lambda x: mxops.clip(x, 0, 1),
    lambda x: mxops.pixel_unshuffle(mxops.pixel_shuffle(x, 2), 2, "DCR"),
    lambda x: S.broadcast_mul(x, mxops.channel_mean(x).reshape((0, 0, 1, 1))),
]
BINARY = [S.elemwise_add, S.elemwise_add, S.broadcast_sub, lambda a, b: convolution(S.concat(a, b))]


def random_graph(seed, size=9, unary=UNARY):
    chooser, values = Random(seed), [S.var("data")]
    for _ in range(size):
        if chooser.random() < 0.3:
            values.append(chooser.choice(BINARY)(values[-1], chooser.choice(values)))
        else:
            values.append(chooser.choice(unary)(chooser.choice(values[-2:])))
    return S.Group([values[-1], chooser.choice(values[1:-1])])


def random_parameters(graph, **input_shapes):
    random = np.random.default_rng(0)
    arguments, _, states = graph.infer_shape(**input_shapes)
    names = graph.list_arguments() + graph.list_auxiliary_states()
    params = {}
    for name, shape in zip(names, arguments + states):
        values = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        if name not in input_shapes:
            params[name] = mx.nd.array(np.abs(values) + 0.5 if name.endswith("var") else values)
    return params


def unfused(graph, **arrays):
    """As Gluon runs it."""
    inputs = [mx.nd.array(arrays[name]) for name in graph.list_inputs()]
    outputs = mx.nd.CachedOp(graph)(*inputs)
    return [each.asnumpy() for each in (outputs if isinstance(outputs, list) else [outputs])]
