"""mxops.nn.quantize."""

import re
import tracemalloc

from mxops.nn import LearnedQuantizer, QConv2D, QDense, quantize, summary

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from models import imported, levels, numpy_mode, operators, sequence
from quantizing import ready, steps_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type", "ignore:.*is ruined")
RANDOM = np.random.default_rng(0)
X = mx.nd.array(RANDOM.normal(size=(24, 3, 8, 8)))


def small():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(6, 3), nn.BatchNorm(), nn.Swish())
        net.add(nn.Conv2D(6, 3, groups=6, activation="relu"), nn.Dense(16, "tanh"), nn.Dense(3))
    return ready(net, X)


def widths_of(net):
    return {re.sub(r"_u?int(\d+).*", r"\1", name) for name in steps_of(net)}


def distance(found, wanted):
    return np.linalg.norm((found - wanted).asnumpy()) / np.linalg.norm(wanted.asnumpy())


def test_the_report_and_the_values(stored, capsys):
    net = small()
    copy = quantize(stored(net, X), X, 4, 5, skip=("first", "last"))
    steps, values, x = steps_of(copy), values_of(copy), net[:3](X)
    for layer in (net[3], net[4]):
        (name,) = (name for name in steps if name.startswith(f"{layer.name}_x_"))
        zero = 16 if name.endswith("_int5") else int(name.partition("z")[2] or 0)
        scaled = x.asnumpy() * values.get(f"{layer.name}_x_gain", 1)
        w = levels(values[layer.weight.name].T, steps[f"{layer.name}_w_int4"], -8, 7).T
        layer.weight.set_data(mx.nd.array(w))
        layer.bias.set_data(mx.nd.array(values[layer.bias.name]))
        x = layer(mx.nd.array(levels(scaled, steps[name], -zero, 31 - zero)))
    np.testing.assert_allclose(copy(X).asnumpy(), net[5](x).asnumpy(), atol=1e-5)

    printed = capsys.readouterr()
    assert "Fitting" in printed.err
    assert re.search(r"^net_dense0 +int4 +uint5 .*%$", printed.out, re.MULTILINE)
    assert "  net_conv0: the first layer\n  net_dense1: the last layer\n" in printed.out


def test_the_copy_trains_and_exports_and_the_net_stays(stored, tmp_path, capsys):
    net = stored(small(), X)
    net.hybridize()
    wanted, before, graph = net(X), values_of(net), operators(net)
    copy = quantize(net, X, 2, 2, ("first", "last"), verbose=False)
    assert capsys.readouterr() == ("", "")
    first = steps_of(copy)
    trainer = gluon.Trainer(copy.collect_params(), "adam", {"learning_rate": 0.01, "wd": 1e-4})
    errors, labels = [], X[:, :, 4, 4]
    for _ in range(40):
        with mx.autograd.record(train_mode=False):
            loss = (copy(X) - labels).square().sum()
        loss.backward()
        trainer.step(1)
        errors.append(loss.asscalar())
    assert errors[-1] < errors[0] / 4
    assert all((steps_of(copy)[name] != step).any() for name, step in first.items())

    again = imported(copy, tmp_path, X)
    np.testing.assert_array_equal(again(X).asnumpy(), copy(X).asnumpy())
    gains = sum(value.size for name, value in values_of(copy).items() if name.endswith("_gain"))
    for each in (copy, again):
        summary(each, X)
        # 54 and 1,536 weights take 14 and 384 bytes, and 289 other parameters 4 each.
        total = f"Total +{1879 + gains:,} .* {1554 + 4 * gains:,} "
        assert re.search(total, capsys.readouterr().out)
    np.testing.assert_equal(values_of(net), before)
    np.testing.assert_array_equal(net(X).asnumpy(), wanted.asnumpy())
    assert operators(net) == graph


def test_the_copy_exports_at_once(stored, tmp_path):
    net = stored(small(), X)
    net.hybridize()
    copy = quantize(net, X)
    copy.export(str(tmp_path / "copy"))
    assert len(mx.nd.load(str(tmp_path / "copy-0000.params"))) == len(copy.collect_params().keys())


def test_parameters_load_rightly_or_not_at_all(stored, tmp_path):
    net, path = stored(small(), X), str(tmp_path / "saved.params")
    saved = quantize(net, X, 4, 4)
    saved.save_parameters(path)
    other = quantize(net, X, 4, 4)
    other.initialize(mx.init.One(), force_reinit=True)
    other.load_parameters(path)
    np.testing.assert_array_equal(other(X).asnumpy(), saved(X).asnumpy())
    with pytest.raises(AssertionError, match=r"(log_step|gain)' is missing"):
        quantize(net, X, 8, 4).load_parameters(path)


class Towers(nn.HybridBlock):
    """Registered against the order of use, with a shared layer."""

    def __init__(self):
        super().__init__(prefix="")
        self.head = nn.Dense(3, prefix="head_")
        self.up = nn.Conv2DTranspose(2, 2, prefix="up_")
        self.shared = nn.Conv2D(4, 3, prefix="shared_")
        self.words = nn.Embedding(5, 3, prefix="words_")
        self.stem = nn.Conv2D(3, 1, prefix="stem_")

    def hybrid_forward(self, F, a, b):
        y = self.shared(F.relu(self.stem(a))) + self.shared(b)
        return self.head(self.up(y)) + self.words(F.max(a, axis=(1, 2, 3)))


def test_several_inputs_and_shared_layers(stored):
    net = stored(ready(Towers(), X, X), X, X)
    copy = quantize(net, [(X, 20 * X, "labels")])
    assert {name.rpartition("_")[0] for name in steps_of(copy)} == {
        *(f"{layer}_{side}" for layer in ("head", "up") for side in "wx"),
        "stem_w",  # It is tiny, and so keeps its input in float.
        *("shared_w", "shared_x0", "shared_x1", "words_w"),
    }
    assert 0 < distance(copy(X, 20 * X), net(X, 20 * X)) < 0.03
    np.testing.assert_equal(steps_of(quantize(net, (X, 20 * X))), steps_of(copy))
    with pytest.raises(ValueError, match="takes 2 inputs, but a batch of data has 1"):
        quantize(net, X)


def test_a_checkpoint_inside_a_net(tmp_path):
    net = sequence(imported(small(), tmp_path, X), nn.Dense(2, in_units=3, prefix="new_"))
    net[1].initialize()
    net.hybridize()
    copy = quantize(net, X, skip=("first", "last"))
    assert {name.split("_")[1] for name in steps_of(copy)} == {"conv1", "dense0", "dense1"}
    assert 0 < distance(copy(X), net(X)) < 0.03


def test_a_module_checkpoint_and_its_iterator():
    data, labels = mx.sym.var("data"), mx.sym.var("softmax_label")
    y = mx.sym.FullyConnected(data, num_hidden=4, name="fc")
    net = nn.SymbolBlock(mx.sym.SoftmaxOutput(y, labels), [data, labels])
    net.params.load_dict({"fc_weight": X[:4].flatten() / 10, "fc_bias": mx.nd.ones(4)})
    copy = quantize(net, mx.io.NDArrayIter(X, mx.nd.ones(24), 3), skip=())
    assert 0 < distance(copy(X, mx.nd.ones(24)), net(X, mx.nd.ones(24))) < 0.02


def test_a_plain_block_with_subclasses_and_a_layer_that_never_runs(capsys):
    class Pointwise(nn.Conv2D):
        def __init__(self, **options):
            super().__init__(3, 1, **options)

    class Doubled(Pointwise):
        def hybrid_forward(self, F, x, weight, bias):
            return super().hybrid_forward(F, x, 2 * weight, bias)

    class Net(nn.Block):
        def __init__(self):
            super().__init__()
            self.a, self.b = Pointwise(prefix="a_"), Doubled(prefix="b_")
            self.tied = Pointwise(prefix="a_", params=self.a.params)
            self.idle = nn.Dense(1, prefix="idle_")

        def forward(self, x):
            return self.tied(self.b(self.a(x).clip(0, 6))) / x.shape[0]

    net = ready(Net(), X)
    copy = quantize(net, X, skip=())
    assert isinstance(copy.a, Pointwise)
    assert len(steps_of(copy)) == 3
    assert 0 < distance(copy(X), net(X)) < 0.02
    assert capsys.readouterr().out.splitlines()[-3:-1] == [
        "  b: Doubled has no low-bit counterpart",
        "  idle: it never ran on this data",
    ]


def test_other_weights_and_sparse_inputs_are_reported(stored, capsys):
    class Net(nn.HybridBlock):
        def __init__(self):
            super().__init__(prefix="net_")
            self.dense = nn.Dense(4, prefix="dense_")
            self.mixer = self.params.get("mixer", shape=(4, 4))

        def hybrid_forward(self, F, x, mixer):
            return F.dot(self.dense(x), F.transpose(mixer))

    x = mx.nd.eye(4)
    copy = quantize(stored(ready(Net(), x), x), x.tostype("csr"), skip=())
    assert not steps_of(copy)
    reasons = sorted(line.split(": ")[1] for line in capsys.readouterr().out.splitlines()[1:-1])
    assert re.fullmatch(
        "(Net|dot) has no low-bit counterpart,its input is sparse", ",".join(reasons)
    )


def test_a_model_zoo_net_in_numpy_mode():
    with numpy_mode():
        x = X.as_np_ndarray()
        net = ready(vision.ResNetV1(vision.BasicBlockV1, [1, 1], [4, 4, 8], 3, thumbnail=True), x)
        copy = quantize(net, X.asnumpy())
        copy.hybridize()
        assert operators(copy)["mxops_fake_quantize"] == 14
        assert 0 < distance(copy(x), net(x)) < 0.03


def test_a_checkpoint_in_numpy_mode(tmp_path):
    with numpy_mode():
        x = X.as_np_ndarray()
        net = imported(ready(sequence(nn.Conv2D(2, 3), nn.Dense(3)), x), tmp_path, x)
        assert 0 < distance(quantize(net, x, skip=())(x), net(x)) < 0.03


def test_float64():
    net = ready(sequence(nn.Dense(8, "relu"), nn.Dense(3)), X)
    net.cast("float64")
    copy, x = quantize(net, X.asnumpy(), skip=()), X.astype("float64")
    assert 0 < distance(copy(x), net(x)) < 0.03


def test_a_net_on_two_devices():
    devices = [mx.cpu(1), mx.cpu(2)]
    net = small()
    net.collect_params().reset_ctx(devices)
    copy = quantize(net, X)
    first, second = (copy(X.as_in_context(device)).asnumpy() for device in devices)
    np.testing.assert_array_equal(first, second)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_data():
    net = ready(nn.Dense(1), mx.nd.ones((1, 64)))

    def peak(count):
        batches = (RANDOM.normal(size=(2100, 64)) for _ in range(count))
        tracemalloc.start()
        quantize(net, batches, skip=(), verbose=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(20) < 1.5 * peak(2)


def test_bits_by_name_and_path(capsys):
    net = sequence(small(), nn.Dense(2, in_units=3, prefix="out_"))
    net[1].initialize()
    bits = {"0.3": (2, 32), "net": (4, 5), "net_dense0": (32, 32), "last": (7, 6)}
    assert widths_of(quantize(net, X, bits=bits)) == {
        *("net_conv0_w4", "net_conv0_x5", "net_conv1_w2"),
        *("net_dense1_w4", "net_dense1_x5", "out_w7", "out_x6"),
    }
    assert "float:\n  net_dense0: 32 bits were asked for\nClose" in capsys.readouterr().out
    assert widths_of(quantize(net, X, skip="0")) == {"out_w8", "out_x8"}


def test_quantizing_again(capsys):
    net = sequence(
        QConv2D(4, 3, weight_bits=2, prefix="dorefa_"), QDense(3, weight_bits=32, prefix="d_")
    )
    twice = quantize(quantize(ready(net, X), X, skip=()), X, 4, 4, skip=())
    assert widths_of(twice) == {"d_w4", "d_x4"}
    assert "dorefa: no change, as it has quantizers" in capsys.readouterr().out


@pytest.mark.parametrize("bits", [1, 8])
@pytest.mark.parametrize("zero_filters", [1, 4])
def test_zeros(bits, zero_filters, capsys):
    layer = ready(nn.Dense(4, use_bias=False), X)
    layer.weight.data()[:zero_filters] = 0
    copy = quantize(layer, X * 0, bits, bits, skip=())
    assert "only zeros seen" in capsys.readouterr().out
    y = copy(X).asnumpy()
    np.testing.assert_allclose(y[:, :zero_filters], 0, atol=1e-4)
    assert np.isfinite(y).all()
    assert copy.input_quantizer is None


def test_frozen_layers_stay_frozen():
    net = small()
    net[3].weight.grad_req = "null"
    copy = quantize(net, X)
    assert isinstance(copy[3].input_quantizer, LearnedQuantizer)
    assert [copy[i].input_quantizer.log_step.grad_req for i in (3, 4)] == ["null", "write"]


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"data": []}, ValueError, "data is empty"),
        ({"data": np.zeros((0, 3, 8, 8))}, ValueError, "data is empty"),
        ({"data": None}, TypeError, "data must be an array or an iterable of batches, got None"),
        ({"data": ["photo.png"]}, TypeError, "must be an array or a tuple of them, got str"),
        ({"data": X[:, :2]}, ValueError, r"does not run on data of \(24, 2, 8, 8\): .*[Ss]hape"),
        ({"data": gluon.data.SimpleDataset(X)}, TypeError, "wrap it in a DataLoader"),
        ({"data": [X, X * np.nan]}, ValueError, "NaN or infinity reached net_conv0 in batch 2"),
        ({"bits": {"conv9": (4, 4)}}, ValueError, "bits names no block .* 'conv9'.* net_conv0"),
        ({"bits": {"1": (4, 4)}}, ValueError, "'1', which holds no dense or convolution layer"),
        ({"bits": {"0": 4}}, ValueError, r"bits\['0'\] must be two integers"),
        ({"bits": 4}, TypeError, "bits must map names"),
        ({"skip": ["conv9"]}, ValueError, "skip names no block"),
        ({"act_bits": 17}, ValueError, r"from 1 to 16, or 32 for float, got \(8, 17\)"),
        ({"net": mx.sym.var("x")}, TypeError, "takes a Gluon Block, got Symbol"),
    ],
)
def test_bad_calls(arguments, error, words):
    with pytest.raises(error, match=words):
        quantize(**{"net": small(), "data": X, **arguments})


def test_nan_in_the_weights():
    net = small()
    net[5].weight.data()[0, 0] = np.nan
    with pytest.raises(ValueError, match="the weights of net_dense1 hold NaN"):
        quantize(net, X, skip=())
