"""A quantized net that Gluon imports again trains as the original does."""

import mxops

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from models import sequence
from quantizing import normal, quietly, ready, values_of

X = normal(32, 4, 5, 5) * mx.nd.array([1, 1, 1, 100]).reshape(1, 4, 1, 1)


def imported(net, folder):
    mxops.save(net, folder / "net")
    files = (str(folder / name) for name in ("net-symbol.json", "net-0000.params"))
    return gluon.SymbolBlock.imports(next(files), "data", next(files))


def trained(net):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-6, "wd": 1e4})
    with mx.autograd.record():
        loss = net(X).mean()
    loss.backward()
    trainer.step(1)
    return values_of(net)


@pytest.mark.parametrize("from_a_checkpoint", [False, True])
def test_steps_do_not_decay_and_gains_stay(from_a_checkpoint, tmp_path):
    net = ready(sequence(nn.Conv2D(4, 3, groups=4), nn.Activation("relu"), nn.Dense(3)), X)
    low_bit = quietly(imported(net, tmp_path) if from_a_checkpoint else net, X, skip=())
    found, wanted = trained(imported(low_bit, tmp_path)), trained(low_bit)
    assert any(name.endswith("x_gain") for name in wanted)
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-6, err_msg=name)


def test_zero_points_stay(tmp_path):
    x = mx.nd.array(np.random.default_rng(0).random((64, 2, 8, 8)) - [[[0]], [[1]]])
    copy = imported(quietly(ready(sequence(nn.Conv2D(4, 3)), x), x, 8, 4, ()), tmp_path)
    (lows,) = copy.collect_params(".*lows").values()
    assert lows.lr_mult == lows.wd_mult == 0


def test_other_parameters_and_shared_ones_are_left_alone():
    quantizer, x = mxops.nn.LearnedQuantizer(4), mx.sym.var("x", dtype="float32")
    graph = quantizer(x) * mx.sym.var("theirs", wd_mult=0.5)
    quantizer.log_step.lr_mult = 3
    block = gluon.SymbolBlock(graph, x, quantizer.params)
    assert (block.params["theirs"].wd_mult, quantizer.log_step.lr_mult) == (1, 3)
