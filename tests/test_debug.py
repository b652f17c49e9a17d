"""What the debug probe prints."""

import mxops

import mxnet as mx
import numpy as np


def test_reports_both_ways_inside_a_hybridized_net(capsys, path):
    net = mx.gluon.nn.HybridSequential()
    net.add(mxops.nn.Debug("probe"), mx.gluon.nn.HybridLambda(lambda F, x: 3 * x))
    net.hybridize(static_alloc=True)
    x = mx.nd.array([[1, -2, np.nan], [7, np.inf, -np.inf]])
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
    y.backward()
    mx.nd.waitall()
    assert capsys.readouterr().out.splitlines() == [
        "[probe] forward: shape=(2, 3) dtype=float32 min=-2.0 max=7.0 mean=2 nan=1 inf=2",
        "[probe] backward: shape=(2, 3) dtype=float32 min=3.0 max=3.0 mean=3 nan=0 inf=0",
    ]


def test_values_on_request(capsys):
    mxops.debug(np.array([[1, 2], [3, 5]], "int8"), values=True)
    assert capsys.readouterr().out == (
        "[debug] forward: shape=(2, 2) dtype=int8 min=1 max=5 mean=2.75 nan=0 inf=0\n"
        "[[1 2]\n [3 5]]\n"
    )


def test_nothing_finite(capsys):
    mxops.debug([np.nan])
    assert capsys.readouterr().out == "[debug] forward: shape=(1,) dtype=float64 nan=1 inf=0\n"
