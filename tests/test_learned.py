"""mxops.nn.LearnedQuantizer, alone and in the low-bit layers."""

from mxops.nn import LearnedQuantizer, QConv2D, QDense, Sign, convert

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from models import levels, numpy_mode, operators, sequence

VALUES = np.random.default_rng(0).normal(size=(8, 3, 6, 6)).astype(np.float32)


def learned(bits):
    return {
        "weight_quantizer": LearnedQuantizer(bits, signed=True, axis=0),
        "input_quantizer": LearnedQuantizer(bits, signed=True),
    }


@pytest.mark.parametrize("in_channels", [0, 3])
@pytest.mark.parametrize("mode", ["imperative", "hybridized", "static", "numpy"])
def test_a_layer_like_its_namesake_on_quantized_values(in_channels, mode):
    with numpy_mode(mode == "numpy"):
        array = (mx.np if mode == "numpy" else mx.nd).array
        layer = QConv2D(4, 3, in_channels=in_channels, use_bias=False, **learned(3))
        net = sequence(layer)
        net.initialize(mx.init.Normal(0.01))
        net.hybridize(mode != "imperative", static_alloc=mode == "static")
        with mx.autograd.record():
            found = net(array(VALUES))
        found.backward()
    weight = layer.weight.data().asnumpy()
    steps = 2 * np.abs(weight).mean(axis=(1, 2, 3), keepdims=True) / np.sqrt(3)
    np.testing.assert_allclose(layer.weight_quantizer.step, steps.ravel(), rtol=1e-5)
    x, w = levels(VALUES, layer.input_quantizer.step, -4, 3), levels(weight, steps, -4, 3)
    wanted = mx.nd.Convolution(*map(mx.nd.array, (x, w)), kernel=(3, 3), num_filter=4, no_bias=True)
    np.testing.assert_allclose(found.asnumpy(), wanted.asnumpy(), atol=1e-6)
    assert all(p.grad().asnumpy().all() for p in net.collect_params(".*log_step").values())


def test_a_step_per_channel_finds_its_shape():
    quantizer = LearnedQuantizer(4, axis=1)
    quantizer.initialize()
    quantizer(mx.nd.array(VALUES))
    assert quantizer.step.shape == (3,)
    quantizer.set_step([1, 0.5, 0.25])
    wanted = levels(VALUES, np.reshape([1, 0.5, 0.25], (3, 1, 1)), 0, 15)
    np.testing.assert_allclose(quantizer(mx.nd.array(VALUES)).asnumpy(), wanted, rtol=1e-6)
    with pytest.raises(ValueError, match="must be positive and finite"):
        quantizer.set_step([1, 0, 1])


@pytest.mark.parametrize("bits", [1, 2, 8, 16])
@pytest.mark.parametrize("scale", [1e-3, 30])
@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.5), ("adam", 0.03)])
def test_a_step_trains_alike_at_any_width_and_scale(bits, scale, optimizer, rate):
    x = mx.nd.array(np.abs(VALUES) * scale)
    quantizer = LearnedQuantizer(bits)
    quantizer.initialize()
    quantizer.hybridize()
    high = 2**bits - 1
    quantizer.set_step(0.4 * scale / high)
    options = {"learning_rate": rate, "wd": 0.1}
    trainer = mx.gluon.Trainer(quantizer.collect_params(), optimizer, options)
    for _ in range(150):
        with mx.autograd.record():
            loss = ((quantizer(x) - x) / scale).square().mean()
        loss.backward()
        trainer.step(1)
    steps = np.linspace(0.4, 4, 100) * scale / high
    errors = [np.mean((levels(x.asnumpy(), s, 0, high) - x.asnumpy()) ** 2) for s in steps]
    assert loss.asscalar() < min(errors) / scale**2 * 1.2 + 0.01 < errors[0] / scale**2 / 2


def test_a_net_learns_from_nothing():
    mx.random.seed(0)
    x = mx.nd.random.normal(shape=(200, 8))
    labels = x[:, :4].argmax(axis=1)
    net = sequence(QDense(32, "relu", **learned(4)), QDense(4, **learned(4)))
    net.initialize(mx.init.Xavier())
    net.hybridize()
    options = {"learning_rate": 0.1, "momentum": 0.9, "wd": 1e-3}
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd", options)
    for _ in range(100):
        with mx.autograd.record():
            loss = mx.gluon.loss.SoftmaxCELoss()(net(x), labels)
        loss.backward()
        trainer.step(200)
    assert (net(x).argmax(axis=1) == labels).mean() > 0.95


def test_any_block_is_a_quantizer():
    layer = QDense(
        2, use_bias=False, weight_quantizer=Sign(), input_quantizer=nn.HybridLambda("rint")
    )
    layer.initialize()
    found = layer(mx.nd.array(VALUES)).asnumpy()
    wanted = np.rint(VALUES).reshape(8, -1) @ np.sign(layer.weight.data().asnumpy()).T
    np.testing.assert_array_equal(found, wanted)


def test_the_graph_is_lean():
    assert operators(QDense(2, in_units=3, use_bias=False, **learned(4))) == {
        "null": 4,
        "exp": 2,
        "mxops_fake_quantize": 2,
        "FullyConnected": 1,
    }
    assert operators(QDense(2, weight_bits=32)) == {"null": 3, "FullyConnected": 1}


def test_a_copy_starts_from_its_own_weights():
    copy = convert(QDense(2, in_units=3, dtype="float64", **learned(2)), 2, 32, (), verbose=False)
    copy.initialize(mx.init.Constant(5))
    np.testing.assert_allclose(copy.weight_quantizer.step, [10, 10])
    assert copy(mx.nd.ones((1, 3), dtype="float64")).dtype == np.float64


def test_a_float16_step_never_reaches_zero():
    quantizer = LearnedQuantizer(16)
    quantizer.cast("float16")
    quantizer.initialize()
    quantizer.set_step(1e-12)
    assert quantizer(mx.nd.zeros(1, dtype="float16")).asscalar() == 0


def test_quantizers_can_share_a_step():
    first = LearnedQuantizer(4)
    assert LearnedQuantizer(4, params=first.params).log_step is first.log_step


def test_printing():
    assert repr(
        QDense(3, in_units=4, weight_quantizer=Sign(), input_quantizer=LearnedQuantizer(2))
    ) == (
        "QDense(4 -> 3, linear, weight_quantizer=Sign(), "
        "input_quantizer=LearnedQuantizer(bits=2, signed=False, axis=None))"
    )


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: LearnedQuantizer(17), ValueError, "bits must be"),
        (lambda: QDense(3, weight_bits=2, weight_quantizer=Sign()), ValueError, "takes the place"),
        (lambda: QDense(3, input_quantizer=Sign), TypeError, "input_quantizer must be a Hybrid"),
        (lambda: QDense(3, weight_quantizer=LearnedQuantizer(2, axis=2)), ValueError, "axis 2"),
    ],
)
def test_bad_settings_are_refused_at_once(build, error, words):
    with pytest.raises(error, match=words):
        build()
