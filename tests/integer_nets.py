"""Small nets with the joints of real ones, quantized, for the tests of integers in ONNX."""

import functools
from collections import Counter

import mxops

import mxnet as mx
import numpy as np

from deployments import onnx_operators, session
from random_graphs import random_parameters

S = mx.sym
WIDTH = 16
SHAPES = {"data": (1, 3, 8, 8)}
DATA, OTHER = np.random.default_rng(0).normal(size=(2, 48, 3, 8, 8)).astype("float32")


def conv(x, kernel=3, filters=WIDTH, **options):
    window = {"kernel": (kernel, kernel), "pad": (kernel // 2, kernel // 2)}
    return S.Convolution(x, num_filter=filters, **window, **options)


def normalized(x, *sizes, **options):
    return S.BatchNorm(conv(x, *sizes, no_bias=True, **options), fix_gamma=False)


def residual(x):
    x = S.Pooling(S.relu(normalized(x)), kernel=(2, 2), stride=(2, 2))
    x = S.relu(x + normalized(S.relu(normalized(x))))
    x = S.relu(normalized(x, 1) + normalized(S.relu(normalized(x))))
    return S.FullyConnected(x, num_hidden=10)


def inverted(x):
    x = normalized(x)
    inner = normalized(normalized(x, 1).clip(0, 2), num_group=WIDTH).clip(0, 2)
    return conv(x + normalized(inner, 1), 1)


def prelu(x):
    for options in ({}, {"num_group": WIDTH}, {"kernel": 1}):
        x = S.LeakyReLU(conv(x, **options), act_type="prelu")
    return conv(S.LeakyReLU(conv(x)))


def concatenated(x):
    x = S.relu(conv(x))
    fire = S.concat(S.relu(normalized(x, 1)), S.relu(normalized(x)))
    x = S.relu(conv(S.Pooling(fire, kernel=(2, 2), stride=(2, 2)), 1))
    cascade = S.concat(x, S.relu(conv(x)))
    return conv(S.concat(cascade, S.relu(conv(cascade, 1))), 1)


def enlarging(x):
    x = mxops.pixel_shuffle(S.relu(conv(conv(x), num_group=2)), 2)
    x = S.Deconvolution(S.relu(conv(x)), kernel=(2, 2), stride=(2, 2), num_filter=WIDTH)
    return conv(S.relu(x), filters=3)


def recursive(x):
    start = x = S.relu(conv(x))
    first, second = (S.var(name, shape=(WIDTH, WIDTH, 3, 3)) for name in ("first", "second"))
    for _ in range(3):
        inner = S.relu(conv(x, weight=first, no_bias=True))
        x = S.relu(conv(inner, weight=second, no_bias=True) + start)
    return conv(x, filters=3)


NETS = [residual, inverted, prelu, concatenated, enlarging, recursive]


def block(graph, shapes=SHAPES, **changed):
    net = mx.gluon.SymbolBlock(graph, S.var("data", dtype="float32"))
    for name, array in (random_parameters(graph, **shapes) | changed).items():
        net.params[name].shape = array.shape
        net.params[name]._load_init(mx.nd.array(array), mx.cpu())
    return net


@functools.cache
def quantized(build, *bits):
    with mx.name.NameManager():
        return mxops.nn.quantize(block(build(S.var("data"))), DATA, *bits, verbose=False)


def predict(net, x=OTHER):
    return net(mx.nd.array(x)).asnumpy()


def decibels(found, wanted):
    return 10 * np.log10(np.square(wanted).sum() / max(np.square(found - wanted).sum(), 1e-30))


def kernels(path):
    """What ONNX Runtime runs, counted. The optimized model is left beside the file."""
    session(path, optimized=path.with_suffix(".optimized"))
    return Counter(onnx_operators(path.with_suffix(".optimized")))
