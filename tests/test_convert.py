"""mxops.nn.convert and mxops.nn.summary."""

import json
import re
from collections import Counter

import mxops
from mxops.nn import QActivation, QConv2D, QDense, convert, summary

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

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


class Custom(nn.HybridBlock):
    def __init__(self):
        super().__init__(prefix="net_")
        with self.name_scope():
            self.stem = nn.Conv2D(4, 3, activation="relu")
            self.stages = [nn.Conv2D(4, 3, activation="relu"), nn.Conv2DTranspose(4, 2)]
            for stage in self.stages:
                self.register_child(stage)
            self.head = nn.HybridSequential(prefix="")
            self.head.add(nn.Dense(8, "tanh"), nn.Dense(3, "relu"))

    def hybrid_forward(self, F, x):
        x = self.stem(x)
        for stage in self.stages:
            x = stage(x)
        return self.head(F.relu(x))


@pytest.mark.parametrize(
    "name", ["resnet18_v1", "resnet18_v2", "mobilenet0.25", "mobilenetv2_0.25"]
)
def test_model_zoo(name, capsys):
    net = vision.get_model(name, classes=10)
    net.hybridize()
    before, scores = operators(net), started(net)(X).asnumpy()
    low_bit = convert(net, 2, 2)
    after = operators(low_bit)
    assert after["mxops_quantize_weight"] == before["Convolution"] + before["FullyConnected"] - 2
    assert after["mxops_quantize_activation"] == before["relu"] + before["clip"]
    assert after["relu"] == after["clip"] == 0
    assert [line.split(": ")[1] for line in capsys.readouterr().out.splitlines()[1:]] == [
        "the first layer",
        "the last layer",
    ]

    originals = net.collect_params()
    assert list(low_bit.collect_params()) == list(originals)
    for key, parameter in low_bit.collect_params().items():
        np.testing.assert_array_equal(parameter.data().asnumpy(), originals[key].data().asnumpy())
    trainer = mx.gluon.Trainer(low_bit.collect_params(), "sgd")
    with mx.autograd.record():
        loss = low_bit(X).square().sum()
    loss.backward()
    trainer.step(1)
    gradients = [p.grad().asnumpy() for p in low_bit.collect_params(".*weight").values()]
    assert all(np.isfinite(gradient).all() and gradient.any() for gradient in gradients)
    np.testing.assert_array_equal(net(X).asnumpy(), scores)
    assert operators(net) == before


def test_custom_blocks_and_the_report(capsys):
    low_bit = convert(started(Custom()), 2, 3, per="filter")
    assert type(low_bit.stem) is nn.Conv2D
    assert repr(low_bit.stem.act) == "QActivation(bits=3)"
    assert (type(low_bit.stages[0]), low_bit.stages[0].per) == (QConv2D, "filter")
    assert [type(layer) for layer in low_bit.head] == [QDense, nn.Dense]
    assert operators(low_bit)["mxops_quantize_activation"] == 3
    assert capsys.readouterr().out.splitlines() == [
        "Left in float:",
        "  net_conv0: the first layer",
        "  net_conv2: Conv2DTranspose has no low-bit counterpart",
        "  net_dense0_tanh: Activation(tanh) is not a ReLU",
        "  net_dense1: the last layer",
        "  net_dense1_relu: after the last layer",
    ]
    imperative = low_bit(X).asnumpy()
    low_bit.hybridize()
    np.testing.assert_allclose(low_bit(X).asnumpy(), imperative, atol=1e-6)


def test_skipping_by_name_and_by_path():
    net = started(Custom())
    low_bit = convert(net, 1, 1, skip=["net_conv1", "head"])
    assert [type(low_bit.stem), type(low_bit.stages[0])] == [QConv2D, nn.Conv2D]
    assert [type(layer) for layer in low_bit.head] == [nn.Dense, nn.Dense]
    with pytest.raises(ValueError, match=r"skip names no block of this net: 'conv9'.*net_conv0"):
        convert(net, 1, 1, skip="conv9")


def test_32_bits_change_nothing():
    net = started(Custom())
    np.testing.assert_array_equal(convert(net, 32, 32)(X).asnumpy(), net(X).asnumpy())


def test_a_converted_net_can_be_narrowed_again():
    x = mx.sym.var("x")
    twice, once = convert(convert(Custom(), 8, 8), 2, 2), convert(Custom(), 2, 2)
    assert twice(x).attr_dict() == once(x).attr_dict()


def test_before_initialisation_and_in_numpy_mode():
    with mx.np_shape(), mx.util.np_array():
        net = convert(vision.resnet18_v1(classes=3), 2, 2)
        net.initialize()
        net.hybridize()
        assert net(X.as_np_ndarray()).shape == (2, 3)
        assert operators(net)["relu"] == 0


def test_a_relu_that_cannot_be_reached_is_reported(capsys):
    class Plain(nn.Block):
        def forward(self, x):
            return mx.nd.relu(x)

    convert(Plain(prefix="plain_"), 2, 2)
    assert "plain: its own code calls a ReLU" in capsys.readouterr().out


class Regressor(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.relu, self.kind = nn.Activation("relu"), "relu"
        self.first, self.last = nn.Dense(8), nn.Dense(50)

    def hybrid_forward(self, F, x):
        x = self.first(x)
        x = self.relu(x) + F.relu(x) + F.Activation(x, act_type=self.kind) + x.relu(name="fluent")
        return F.relu(self.last(x), name="output")


@pytest.mark.parametrize("hybridized", [False, True])
def test_inline_relus_before_and_after_the_last_layer(hybridized, capsys):
    low_bit = convert(started(Regressor()), 2, 2, skip="last")
    low_bit.hybridize(hybridized)
    assert (operators(low_bit)["mxops_quantize_activation"], operators(low_bit)["relu"]) == (3, 2)
    assert all(np.unique(low_bit(X).asnumpy()).size > 4 for _ in range(2))
    report = capsys.readouterr().out
    assert "fluent: a ReLU" in report
    assert "output: a ReLU" in report


def test_lambdas():
    net = nn.HybridSequential()
    net.add(
        nn.HybridLambda("relu"), nn.HybridLambda(lambda F, x: F.relu(x)), nn.HybridLambda("abs")
    )
    assert operators(convert(net, 2, 2)) == {"null": 1, "mxops_quantize_activation": 2, "abs": 1}


def test_summary_of_an_imported_net_with_two_inputs(capsys):
    a, b = mx.sym.var("a"), mx.sym.var("b")
    net = nn.SymbolBlock(mx.sym.FullyConnected(a + b, num_hidden=2), [a, b])
    net.initialize()
    summary(net, mx.nd.ones((1, 3)), mx.nd.ones((1, 3)))
    assert re.search(r"Total +8 ", capsys.readouterr().out)


@pytest.mark.parametrize("hybridized", [False, True])
def test_summary(hybridized, capsys):
    net = nn.HybridSequential(prefix="")
    net.add(
        QConv2D(6, 3, groups=3, weight_bits=1, use_bias=False, prefix="conv_"),
        QActivation(2, prefix="act_"),
        mxops.nn.ChannelMean(prefix="mean_"),
        QDense(50, weight_bits=2, prefix="hidden_"),
        nn.Dense(2, prefix="out_"),
    )
    mx.random.seed(0)
    net.initialize()
    net.hybridize(hybridized)
    summary(net, X)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:7] == [
        "Layer Output Parameters Bits Values MACs Bytes* float32 bytes",
        "conv (QConv2D) (2, 6, 30, 30) 54 1 2 48,600 7 216",
        "act (QActivation) (2, 6, 30, 30) 2",
        "mean (ChannelMean) (2, 6)",
        "hidden (QDense) (2, 50) 350 2 4 300 275 1,400",
        "out (Dense) (2, 2) 102 32 100 100 408 408",
        "Total 506 49,000 690 2,024",
    ]
    assert "estimate" in lines[-1]
    assert net._active == hybridized
    assert not net[0]._forward_hooks
