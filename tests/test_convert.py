"""mxops.nn.convert."""

import re
import warnings
from concurrent.futures import ThreadPoolExecutor

from mxops.nn import QConv2D, QDense, convert

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision
from mxnet.symbol import Symbol

from models import X, operators, sequence, started

pytestmark = pytest.mark.filterwarnings("ignore:no BatchNorm follows")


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
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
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


class Around(nn.HybridBlock):
    def __init__(self, *blocks):
        super().__init__(prefix="around_")
        self.body = sequence(*blocks)


def test_calls_from_several_threads_decide_alike():
    net = started(vision.ResNetV1(vision.BasicBlockV1, [2, 2], [4, 4, 8], 3, thumbnail=True))
    low_bit = convert(net, 2, 2)
    wanted = low_bit(X).asnumpy()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: low_bit(X).asnumpy(), range(40)):
            np.testing.assert_array_equal(found, wanted)


def test_a_relu_after_a_hybridized_last_layer():
    class Net(Around):
        def hybrid_forward(self, F, x):
            return F.relu(self.body(F.relu(x)))

    net = started(Net(nn.Dense(50)))
    wanted = net(mx.nd.round(X.clip(0, 1) * 3) / 3).asnumpy()
    low_bit = convert(net, 2, 2)
    low_bit.body.hybridize()
    for _ in range(3):
        np.testing.assert_allclose(low_bit(X).asnumpy(), wanted, atol=1e-5)


def test_the_arguments_of_an_inline_relu():
    class Net(Around):
        def hybrid_forward(self, F, x):
            if isinstance(x, Symbol):
                return F.relu(x, "named", {"__mood__": "calm"})
            y, z = x + 0, x * 0
            F.relu(y, out=y)
            assert F.Activation(x, "relu", z) is z
            return y, z

    low_bit = convert(Net(), 2, 2)
    for found in low_bit(X):
        np.testing.assert_allclose(found.asnumpy(), np.rint(X.asnumpy().clip(0, 1) * 3) / 3)
    symbol = low_bit(mx.sym.var("x"))
    assert (symbol.name, symbol.attr("__mood__")) == ("around_named", "calm")


class Backwards(nn.HybridBlock):
    def __init__(self):
        super().__init__(prefix="")
        self.last, self.middle, self.first = (nn.Dense(4, prefix=f"{n}_") for n in "cba")
        self.relu = nn.Activation("relu", prefix="relu_")

    def hybrid_forward(self, F, x):
        return self.last(self.relu(self.middle(self.relu(self.first(x)))))


def test_first_and_last_follow_the_order_of_use(capsys):
    assert operators(convert(Backwards(), 2, 2))["mxops_quantize_activation"] == 2
    assert capsys.readouterr().out.splitlines()[1:] == [
        "  c: the last layer",
        "  a: the first layer",
    ]


def test_the_report_says_when_the_order_kept_a_relu_in_float(capsys):
    class Again(Backwards):
        def hybrid_forward(self, F, x):
            return self.relu(super().hybrid_forward(F, x))

    class OnArrays(Backwards):
        def hybrid_forward(self, F, x):
            return super().hybrid_forward(F, x) / x.shape[0]

    convert(Again(), 2, 2)
    assert "relu: also after the last layer\n" in capsys.readouterr().out
    convert(OnArrays(), 2, 2)
    assert "relu: after the last layer in the order of registration" in capsys.readouterr().out


@pytest.mark.parametrize("has_graph", [True, False])
def test_home_made_activations_are_reported(has_graph, capsys):
    class Relu6(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            return F.clip(x, 0, 6)

    class HardSwish(nn.HybridBlock):
        def hybrid_forward(self, F, x):
            return x * F.hard_sigmoid(x)

    end = nn.Lambda(lambda x: x if has_graph else x.asnumpy())
    blocks = nn.Dense(3), Relu6(prefix="six_"), HardSwish(prefix="swish_"), nn.Dense(3), end
    convert(sequence(*blocks, kind=nn.Sequential), 2, 2)
    report = capsys.readouterr().out
    assert re.search(r"six\w*: clip in a block's own code", report)
    assert re.search(r"swish\w*: hard_sigmoid in a block's own code", report)


@pytest.mark.parametrize("has_graph", [True, False])
def test_a_layer_without_batch_norm_gets_a_warning(has_graph):
    normalized = nn.Conv2D(4, 3, prefix="a_"), nn.MaxPool2D(), nn.BatchNorm(), nn.Activation("relu")
    bare = nn.Conv2D(4, 3, activation="relu", prefix="b_"), nn.Dense(3, prefix="c_")
    end = nn.Lambda(lambda x: x if has_graph else x.asnumpy())
    net = sequence(*normalized, *bare, end, kind=nn.Sequential)
    with pytest.warns(UserWarning, match=r"no BatchNorm follows b, c\. .*mxops\.nn\.quantize"):
        convert(net, 2, 2, skip=(), verbose=False)
