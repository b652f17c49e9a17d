"""mxops.nn.summary."""

import re

import mxops
from mxops.nn import QActivation, QConv2D, QDense, Sign, summary

import mxnet as mx
import pytest
from mxnet.gluon import nn

from models import X, imported, sequence, started


def table(net, x, capsys):
    capsys.readouterr()
    summary(net, x)
    return [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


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
    lines = table(net, X, capsys)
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


def test_macs_are_per_sample_of_the_nets_own_batch(capsys):
    net = sequence(mxops.nn.SpaceToBatch(2), nn.Conv2D(4, 1), mxops.nn.BatchToSpace(2))
    net.initialize()
    for batch in (1, 3):
        assert table(net, mx.nd.ones((batch, 1, 8, 8)), capsys)[-3] == "Total 8 256 32 32"


def test_quantizers_as_blocks(capsys):
    quantizers = {"weight_quantizer": Sign(), "input_quantizer": QActivation(3, prefix="in_")}
    net = QDense(8, "relu", use_bias=False, prefix="dense_", **quantizers)
    net.initialize()
    assert table(net, mx.nd.ones((1, 5)), capsys)[1:4] == [
        "in (QActivation) (1, 5) 3",
        "dense (QDense) (1, 8) 40 1 2 40 5 160",
        "dense_relu (Activation) (1, 8)",
    ]


def test_an_imported_net_has_the_same_figures(tmp_path, capsys):
    shared = QConv2D(6, 3, weight_bits=2)
    net = sequence(QConv2D(6, 3, weight_bits=3), nn.BatchNorm(), QActivation(2), shared, shared)
    net.add(nn.Conv2DTranspose(2, 2, 2), QDense(3, weight_quantizer=Sign()))
    original = table(started(net), X, capsys)
    again = table(imported(net, tmp_path, X), X, capsys)
    assert [re.sub(r" \(\w+\)", "", line) for line in again] == [
        re.sub(r" \(\w+\)", "", line) for line in original
    ]
