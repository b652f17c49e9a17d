"""What the two paths promise beyond their values."""

import mxops
from mxops._runtime import frontend

import mxnet as mx
import pytest

import modes
from samples import Sample, each, each_table

QUESTIONS = ("describe", "infer", "check_storage", "plan", "observe")


def forbid(monkeypatch, owner, names):
    def refuse(*_, **__):
        raise AssertionError(f"one of {names} was called")

    for name in names:
        monkeypatch.setattr(owner, name, refuse)


@each(lambda table: [] if table.name == "debug" else table.cases[:1])
def test_a_warm_call_asks_python_nothing(table, case, path, monkeypatch):
    sample = Sample.of(table, case)
    sample.check(modes.function)
    forbid(monkeypatch, frontend, QUESTIONS)
    for _ in range(3):
        sample.check(modes.function)


@each_table
def test_partly_known_shapes(table):
    sample = Sample.of(table, table.cases[0])
    graph = modes.symbol(sample)
    unknown_batch = {"a": (0, *sample.case.shape[1:])}
    assert graph.infer_shape_partial(**unknown_batch)[1] == [(0, *sample.gradient.shape[1:])]
    with mx.np_shape():
        assert graph.infer_shape_partial()[1] == [None]


def test_a_weights_shape_is_inferred_through_a_quantizer():
    weight = mxops.quantize_weight(mxops.tanh(mx.sym.var("w")), 2)
    graph = mx.sym.FullyConnected(mx.sym.var("x"), weight, no_bias=True, num_hidden=3)
    assert graph.infer_shape(x=(2, 5))[0] == [(2, 5), (3, 5)]


@pytest.mark.parametrize("static", [False, True])
def test_a_hybridized_block_takes_another_size(static, path):
    net = mx.gluon.nn.HybridSequential()
    net.add(mxops.nn.Upsample(2), mxops.nn.Tanh(), mxops.nn.ChannelMean(broadcast=True))
    net.hybridize(static_alloc=static, static_shape=static)
    for size in (3, 8, 2):
        x = mx.nd.zeros((2, 1, size, 5))
        x.attach_grad()
        with mx.autograd.record():
            y = net(x)
        y.backward()
        assert y.shape == (2, 1, 2 * size, 10)
        assert (x.grad.asnumpy() == 4).all()


def test_second_order_gradients_raise():
    x = mx.nd.ones(2)
    x.attach_grad()
    with mx.autograd.record():
        (slope,) = mx.autograd.grad(mxops.tanh(x), [x], create_graph=True)
    with pytest.raises(mx.MXNetError, match="non-differentiable"):
        slope.backward()
