"""The low-bit layers, against their Gluon namesakes with weights quantized in NumPy."""

import contextlib

from mxops.nn import QActivation, QConv1D, QConv2D, QConv3D, QDense

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from cases.quantize import weight_backward, weight_forward

LAYERS = {
    "dense": (QDense, nn.Dense, (5,), {"activation": "tanh"}, (3, 2, 4)),
    "unflattened": (QDense, nn.Dense, (5,), {"flatten": False, "use_bias": False}, (3, 2, 4)),
    "sized": (QDense, nn.Dense, (5,), {"in_units": 4}, (3, 4)),
    "conv1d": (QConv1D, nn.Conv1D, (4, 3), {"dilation": 2}, (2, 3, 9)),
    "conv2d": (QConv2D, nn.Conv2D, (16, 3, 2, 1), {"activation": "relu"}, (2, 16, 7, 7)),
    "grouped": (QConv2D, nn.Conv2D, (6, 3), {"groups": 2, "use_bias": False}, (2, 4, 5, 5)),
    "conv3d": (QConv3D, nn.Conv3D, (2, 2), {"in_channels": 3}, (1, 3, 3, 4, 5)),
}


def nested(layer):
    inner, outer = nn.HybridSequential(), nn.HybridSequential()
    inner.add(layer)
    outer.add(inner)
    return outer


def run(net, layer, x):
    x.attach_grad()
    with mx.autograd.record():
        y = net(x)
    y.backward()
    return [array.asnumpy() for array in (y, x.grad, layer.weight.grad(), net(x), net(x))]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("quantizer", [{"bits": 1}, {"bits": 2, "per": "filter"}], ids=str)
@pytest.mark.parametrize("mode", ["imperative", "hybridized", "static", "numpy"])
def test_like_the_namesake(name, quantizer, mode, path):
    low_bit, namesake, args, options, shape = LAYERS[name]
    values = np.random.default_rng(0).normal(size=shape)
    mx.random.seed(0)
    with contextlib.ExitStack() as scopes:
        if mode == "numpy":
            scopes.enter_context(mx.np_shape())
            scopes.enter_context(mx.util.np_array())
        array = (mx.np if mode == "numpy" else mx.nd).array
        per = quantizer.get("per", "tensor")
        layer = low_bit(*args, **options, weight_bits=quantizer["bits"], per=per)
        net = nested(layer)
        net.initialize(mx.init.Normal(1))
        net.hybridize(
            mode != "imperative", static_alloc=mode == "static", static_shape=mode == "static"
        )
        found = run(net, layer, array(values, dtype="float32"))

        weight = layer.weight.data().asnumpy().astype(float)
        reference = namesake(*args, **options)
        reference.initialize()
        reference(array(values, dtype="float32"))
        reference.weight.set_data(array(weight_forward(weight, **quantizer), dtype="float32"))
        wanted = run(reference, reference, array(values, dtype="float32"))
    wanted[2] = weight_backward(wanted[2], weight, **quantizer)
    for a, b in zip(found, wanted):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max())


def test_a_float_checkpoint_loads(tmp_path):
    def model(conv, dense):
        net = nn.HybridSequential(prefix="net_")
        with net.name_scope():
            net.add(conv(4, 3), dense(2))
        return net

    trained, low_bit = model(nn.Conv2D, nn.Dense), model(QConv2D, QDense)
    trained.initialize()
    trained(mx.nd.ones((1, 1, 4, 4)))
    trained.save_parameters(str(tmp_path / "float.params"))
    low_bit.load_parameters(str(tmp_path / "float.params"))
    assert list(low_bit.collect_params()) == list(trained.collect_params())
    for name, parameter in low_bit.collect_params().items():
        assert (parameter.data() == trained.collect_params()[name].data()).asnumpy().all()


def test_grad_bits_quantizes_the_gradient_of_the_output():
    layer = QDense(50, weight_bits=32, grad_bits=1, use_bias=False, in_units=50)
    layer.initialize()
    layer.weight.set_data(mx.nd.eye(50))
    x = mx.nd.ones((1, 50))
    x.attach_grad()
    with mx.autograd.record():
        y = layer(x)
    y.backward(mx.nd.linspace(-2, 2, 50).reshape((1, 50)))
    assert np.unique(x.grad.asnumpy()).tolist() == [-2, 2]


def test_printing():
    assert repr(QActivation(2)) == "QActivation(bits=2)"
    assert repr(QDense(3, in_units=4, weight_bits=2)) == "QDense(4 -> 3, linear, weight_bits=2)"
    assert repr(QConv2D(8, 3, per="filter", grad_bits=6)) == (
        "QConv2D(None -> 8, kernel_size=(3, 3), stride=(1, 1), weight_bits=1, per='filter', "
        "grad_bits=6)"
    )


@pytest.mark.parametrize(
    "options", [{"weight_bits": 0}, {"grad_bits": 20}, {"per": "row"}], ids=str
)
def test_bad_settings_are_refused_at_once(options):
    with pytest.raises(ValueError, match="must be"):
        QDense(3, **options)
