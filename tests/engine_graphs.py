"""Seeded graphs of all that the engine runs.

Their numbers have few binary digits, so that float32 holds the simulated model's values exactly.
A packed model must then agree with it also at thresholds, where many of those values lie.
"""

import math
from typing import Any, NamedTuple

import mxops

import mxnet as mx
import numpy as np
from mxnet import sym as S  # noqa: N812

WIDTHS = [(1, 1), (1, 1), (2, 2), (4, 4), (4, 6), (5, 3), (8, 8)]
CHANNELS = [1, 3, 8, 20, 32, 64, 64, 96]


class Value(NamedTuple):
    symbol: Any
    shape: tuple


class Stack:
    """Two convolutions of unsigned inputs, for sizes that random graphs seldom have."""

    def __init__(self, shape, bits, filters, **first):
        random, step = np.random.default_rng(0), S.var("step", shape=(1,))
        self.shape, self.params = shape, {"step": mx.nd.array([0.25])}
        x, channels, same = S.var("data"), shape[1], {"kernel": (3, 3), "pad": (1, 1)}
        for name, window in {"first": same | first, "second": same}.items():
            size = (filters, channels // window.get("num_group", 1), *window["kernel"])
            self.params[name] = mx.nd.array(random.uniform(-1, 1, size) * 2 ** (bits[0] - 3))
            weight = mxops.fake_quantize(S.var(name, shape=size), step, bits[0], True)
            data = mxops.fake_quantize(x, step, bits[1], False)
            x = S.Convolution(data, weight, num_filter=filters, no_bias=True, **window) / 4
            channels = filters
        self.symbol = x

    def packed(self):
        shapes = {"data": self.shape}
        return mxops.export.to_packed(self.symbol, self.params, shapes, verify=False, verbose=False)

    def inputs(self, batch):
        return np.float32(np.random.default_rng(1).integers(-8, 24, (batch, *self.shape[1:])) / 16)


STACKS = {
    "7x7": Stack((1, 32, 7, 7), (4, 6), 80),
    "7x9, of odd channels": Stack((1, 35, 7, 9), (8, 4), 37),
    "strided to 8x7": Stack((1, 32, 15, 14), (4, 4), 16, stride=(2, 2)),
    "dilated, in groups": Stack((1, 64, 8, 8), (4, 4), 32, pad=(2, 2), dilate=(2, 2), num_group=2),
    "all in the border": Stack((1, 256, 5, 5), (2, 2), 32, kernel=(1, 1)),
    "long rows of bits": Stack((1, 32, 2, 71), (1, 1), 32),
    "many bands of bits": Stack((1, 128, 45, 27), (1, 1), 96, stride=(2, 1)),
    "groups of three words": Stack((1, 192, 6, 7), (1, 1), 64, dilate=(1, 2), num_group=2),
    "pixels of bits beyond a vector": Stack((1, 1152, 3, 4), (1, 1), 64, num_group=2),
    "one pixel of bits": Stack((1, 544, 1, 1), (1, 1), 32, kernel=(1, 1), pad=(0, 0)),
}


class RandomNet:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.params = {}
        self.weight_bits, self.bits = self.pick(WIDTHS)
        self.shape = (2, self.pick(CHANNELS), *map(int, self.random.integers(5, 20, 2)))
        self.values = [Value(S.var("data"), self.shape)]
        steps = [*[self.convolution] * 4, self.depthwise, self.transposed, self.activation]
        steps += [self.activation, self.residual, self.residual, self.gate, self.concatenation]
        steps += [self.cut, self.padding, self.pooling, self.pooling, self.enlarging]
        for step in (
            *(self.pick(steps) for _ in range(9)),
            self.pick([self.convolution, self.head]),
        ):
            symbol = step(self.values[-1])
            self.values.append(Value(symbol, symbol.infer_shape(data=self.shape)[1][0]))
        self.symbol = self.values[-1].symbol
        self.params = {
            name: self.params[name] for name in self.symbol.list_inputs() if name != "data"
        }

    def packed(self, verify=False):
        shapes = {"data": self.shape}
        return mxops.export.to_packed(
            self.symbol, self.params, shapes, verify=verify, verbose=False
        )

    def inputs(self, batch):
        return np.float32(self.random.integers(-32, 33, (batch, *self.shape[1:])) / 16)

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def parameter(self, array):
        name = f"parameter{len(self.params)}"
        self.params[name] = mx.nd.array(array)
        return S.var(name, shape=np.shape(array))

    def per_channel(self, x, choices):
        return self.parameter(self.random.choice(choices, (1, x.shape[1], 1, 1)))

    def quantized(self, x, axis=None):
        symbol = x.symbol
        if self.random.random() < 0.3:
            symbol = S.broadcast_mul(symbol, self.per_channel(x, [0.5, 1, 2]))
        steps = 2.0 ** (2 - self.bits) * self.random.choice(
            [0.5, 1], 1 if axis is None else x.shape[1]
        )
        zero = {"zero_point": int(self.random.integers(2**self.bits))}
        kind = self.pick([{}, {"signed": True}, zero, None])
        if kind is None and axis is None and self.bits < 8:
            lows = self.per_channel(x, -np.arange(2**self.bits))
            return mxops.fake_quantize_channels(symbol, self.parameter(steps), lows, self.bits)
        return mxops.fake_quantize(
            symbol, self.parameter(steps), self.bits, axis=axis, **kind or {}
        )

    def weights(self, shape, fan_in, axis=0):
        bits = self.weight_bits
        size = 2.0 ** (2 - bits - math.ceil(math.log2(fan_in) / 2))
        steps = self.parameter(size * self.random.choice([0.5, 1], shape[axis]))
        latent = self.random.uniform(-1, 1, shape) * size * 2 ** (bits - 1)
        return mxops.fake_quantize(self.parameter(latent), steps, bits, True, axis)

    def bias(self, filters):
        return self.parameter(self.random.integers(-8, 9, filters) / 16)

    def convolution(self, x, filters=None):
        channels, side = x.shape[1], min(x.shape[2:])
        window = {"kernel": self.pick([(3, 3), (3, 3), (1, 1)])}
        window["pad"] = tuple(k // 2 for k in window["kernel"])
        if filters is None and side > 4 and self.random.random() < 0.4:
            window = {
                "kernel": self.pick([(3, 3), (2, 3), (3, 1)]),
                "pad": self.pick([(0, 0), (2, 1)]),
            }
            window[self.pick(["stride", "dilate"])] = self.pick([(2, 2), (1, 2), (1, 1)])
        filters = filters or self.pick(CHANNELS)
        groups = self.pick([1, 1, 1, math.gcd(channels, filters, 2)])
        shape = (filters, channels // groups, *window["kernel"])
        weights = self.weights(shape, math.prod(shape[1:]))
        inputs = self.quantized(x), weights, self.bias(filters)
        return S.Convolution(*inputs, num_filter=filters, num_group=groups, **window)

    def depthwise(self, x):
        channels, side = x.shape[1], self.pick([3, 5])
        inputs = self.quantized(x, self.pick([None, 1])), self.weights((channels, 1, side, side), 9)
        window = {
            "kernel": (side, side),
            "pad": (side // 2,) * 2,
            "stride": self.pick([(1, 1), (2, 2)]),
        }
        return S.Convolution(
            *inputs, num_filter=channels, num_group=channels, no_bias=True, **window
        )

    def transposed(self, x):
        channels = x.shape[1]
        if max(x.shape[2:]) > 24:
            return self.pooling(x)
        filters, groups = self.pick([(self.pick(CHANNELS), 1), (channels, channels)])
        kernel, stride, pad, adj = self.pick(
            [(4, 2, 1, 0), (2, 2, 0, 0), (3, 2, 1, 1), (3, 2, 0, 0), (3, 1, 1, 0)]
        )
        weights = self.weights((channels, filters // groups, kernel, 3), 4 * channels // groups, 1)
        window = {"kernel": (kernel, 3), "stride": (stride, 2), "pad": (pad, 1), "adj": (adj, 0)}
        inputs = self.quantized(x), weights, self.bias(filters)
        return S.Deconvolution(
            *inputs, num_filter=filters, num_group=groups, no_bias=False, **window
        )

    def activation(self, x):
        slopes = self.parameter(self.random.choice([0.25, -0.5, 2], x.shape[1]))
        gain, y = self.per_channel(x, [-1, 0.5, 1]), x.symbol
        return self.pick(
            [
                lambda: S.relu(S.broadcast_mul(y, gain) + 0.25),
                lambda: y.clip(-0.5, 1.5),
                lambda: S.LeakyReLU(y, slope=0.25),
                lambda: S.LeakyReLU(y, slopes, act_type="prelu"),
                lambda: S.hard_sigmoid(self.quantized(x), 0.25) * self.quantized(x),
                lambda: S.square(self.quantized(x)),
            ]
        )()

    def earlier(self, x, channels):
        axis = 1 if channels else 2
        return self.pick([each for each in self.values if each.shape[axis:] == x.shape[axis:]])

    def residual(self, x):
        other = self.earlier(x, channels=True)
        skip = self.pick([other.symbol, self.quantized(other)])
        return self.pick([S.broadcast_add, S.broadcast_sub])(skip, self.convolution(x, x.shape[1]))

    def gate(self, x):
        pooled = S.Pooling(x.symbol, global_pool=True, pool_type="max", kernel=(1, 1))
        source, filters = self.pick([(Value(pooled, (*x.shape[:2], 1, 1)), x.shape[1]), (x, 1)])
        gate = self.quantized(Value(self.convolution(source, filters), (0, filters)))
        return S.broadcast_mul(gate, self.quantized(x))

    def concatenation(self, x):
        return S.concat(self.convolution(x, self.pick(CHANNELS)), self.earlier(x, False).symbol)

    def cut(self, x):
        if min(x.shape[1:]) < 4:
            return self.padding(x)
        # MXNet's `slice` cannot cut through oneDNN's blocks of channels.
        cropped = S.slice(x.symbol, (None, None, 1, None), (None, None, None, -2))
        return S.slice_axis(cropped, axis=1, begin=1, end=-1)

    def padding(self, x):
        mode = self.pick(["constant", "edge", "reflect" if min(x.shape[2:]) > 2 else "edge"])
        return S.pad(self.pick([x.symbol, self.quantized(x)]), mode, (0, 0, 0, 0, 1, 2, 0, 1), 0.5)

    def pooling(self, x):
        if min(x.shape[2:]) < 4:
            return self.padding(x)
        kind, kernel, stride, pad, convention = self.pick(
            [
                ("max", 2, 2, 0, "valid"),
                ("max", 3, 2, 1, "valid"),
                ("max", 3, 2, 0, "full"),
                ("max", 3, 1, 1, "valid"),
                ("avg", 2, 2, 1, "valid"),
            ]
        )
        window = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (pad,) * 2}
        counts = {"count_include_pad": self.pick([False, True]), "pooling_convention": convention}
        return S.Pooling(x.symbol, pool_type=kind, **window, **counts)

    def enlarging(self, x):
        if max(x.shape[2:]) > 24:
            return self.pooling(x)
        if self.random.random() < 0.3:
            return self.pick(
                [
                    mxops.upsample(x.symbol, (2, 3)),
                    S.UpSampling(x.symbol, scale=2, sample_type="nearest"),
                ]
            )
        wide = S.relu(self.convolution(x, self.pick([4, 12, 128])))
        return mxops.pixel_shuffle(wide, 2, self.pick(["CRD", "DCR"]))

    def head(self, x):
        if self.random.random() < 0.5:
            pooled = S.Pooling(x.symbol, global_pool=True, pool_type="max", kernel=(1, 1))
            x = Value(pooled, (*x.shape[:2], 1, 1))
        weights = self.weights((10, math.prod(x.shape[1:])), math.prod(x.shape[1:]))
        return S.FullyConnected(self.quantized(x), weights, self.bias(10), num_hidden=10)
