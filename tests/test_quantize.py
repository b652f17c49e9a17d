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

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type")
RANDOM = np.random.default_rng(0)
X = mx.nd.array(RANDOM.normal(size=(6, 3, 8, 8)))


def ready(net, *inputs):
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net(*inputs)
    return net


def small():
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(6, 3), nn.BatchNorm(), nn.Swish())
        net.add(nn.Conv2D(6, 3, groups=6, activation="relu"), nn.Dense(16, "tanh"), nn.Dense(3))
    return ready(net, X)


@pytest.fixture(params=["blocks", "checkpoint"])
def stored(request, tmp_path):
    """Gives a net as it is, or as a SymbolBlock."""
    return lambda net, *x: net if request.param == "blocks" else imported(net, tmp_path, *x)


def steps_of(net):
    parameters = net.collect_params(".*log_step").items()
    return {name[:-9]: np.exp(parameter.data().asnumpy()) for name, parameter in parameters}


def values_of(net):
    return {name: parameter.data().asnumpy() for name, parameter in net.collect_params().items()}


def distance(found, wanted):
    return np.linalg.norm((found - wanted).asnumpy()) / np.linalg.norm(wanted.asnumpy())


SAMPLES = {
    "normal": RANDOM.normal(size=20000),
    "rectified": RANDOM.normal(size=20000).clip(0) * 1e4,
    "heavy tails": RANDOM.standard_t(2, size=20000) * 1e-6,
    "negative": -RANDOM.random(20000),
    "pixels": RANDOM.integers(256, size=20000) / 255,
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("bits", [1, 2, 4, 8, 16])
def test_steps_have_the_least_squared_error(name, bits):
    values = SAMPLES[name]
    layer = nn.Dense(2, in_units=2000)
    layer.initialize()
    weights = values[:4000].reshape(2, -1) * [[1], [100]]
    layer.weight.set_data(mx.nd.array(weights))
    # In this order, each batch goes beyond the range of those before.
    batches = np.split(values[np.argsort(np.abs(values))].reshape(10, -1), 5)
    copy = quantize(layer, batches, bits, bits, skip=(), verbose=False)
    assert copy.input_quantizer.signed == (values.min() < 0)

    def error(x, step, signed):
        low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)
        nearest = np.where(x < 0, -step, step) if high == 0 else levels(x, step, low, high)
        return np.mean((nearest - x) ** 2)

    fits = [(values, copy.input_quantizer.step[0], copy.input_quantizer.signed)]
    fits += [(row, step, True) for row, step in zip(weights, copy.weight_quantizer.step)]
    for x, step, signed in fits:
        others = np.abs(x).max() / 2**bits * np.geomspace(1e-3, 4, 200)
        assert error(x, step, signed) <= 1.05 * min(error(x, each, signed) for each in others)


@pytest.mark.parametrize("is_dense", [True, False])
def test_a_tie_goes_to_the_better_output(is_dense, stored):
    # With few weights to a filter, one lucky step would stand out, and none would tie with it.
    layer = nn.Dense(64) if is_dense else nn.Conv1D(64, 9, groups=2)
    random = np.random.default_rng(0)
    noise, means = (mx.nd.array(random.normal(size=size)) for size in ((20, 256, 9), (1, 256, 1)))
    x = noise + 10 * means
    net = stored(ready(layer, x), x)
    informed, blind = (quantize(net, data, 8, 32, skip=()) for data in (x, noise))
    assert distance(informed(x), net(x)) < 0.8 * distance(blind(x), net(x))


def test_channels_last():
    """MXNet runs this layout on a GPU only."""
    (site,) = find_sites(nn.Conv2D(2, 1, layout="NHWC", in_channels=3))
    x = X.asnumpy()
    found = site.by_channel(x.transpose(0, 2, 3, 1), is_input=True)
    np.testing.assert_array_equal(found, x.reshape(6, 3, 64))


def test_the_report_and_the_values(stored, capsys):
    net = small()
    copy = quantize(stored(net, X), X, 4, 3)
    steps = steps_of(copy)
    assert set(steps) == {
        f"net_{n}" for n in ("conv1_w_int4", "conv1_x_int3", "dense0_w_int4", "dense0_x_uint3")
    }

    x, errors = net[:3](X), []
    for layer, kind, bounds in ((net[3], "int3", (-4, 3)), (net[4], "uint3", (0, 7))):
        inputs, weight = x.asnumpy(), layer.weight.data().asnumpy()
        w = levels(weight.T, steps[f"{layer.name}_w_int4"], -8, 7).T
        q = levels(inputs, steps[f"{layer.name}_x_{kind}"], *bounds)
        errors.append(
            [100 * np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in ((w, weight), (q, inputs))]
        )
        layer.weight.set_data(mx.nd.array(w))
        x = layer(mx.nd.array(q))
    np.testing.assert_allclose(copy(X).asnumpy(), net[5](x).asnumpy(), atol=1e-5)

    printed = capsys.readouterr()
    assert "Calibrating" in printed.err
    lines = printed.out.splitlines()
    cells = re.fullmatch(r"net_conv1 +int4 +(.*)% +int3 +(.*)%", lines[1]).groups()
    assert list(map(float, cells)) == pytest.approx(errors[0], abs=0.05)
    assert lines[-2:] == ["  net_conv0: the first layer", "  net_dense1: the last layer"]


def test_the_copy_trains_and_exports_and_the_net_stays(stored, tmp_path, capsys):
    net = stored(small(), X)
    net.hybridize()
    wanted, before, graph = net(X), values_of(net), operators(net)
    copy = quantize(net, X, 2, 2, verbose=False)
    assert capsys.readouterr() == ("", "")
    first = steps_of(copy)
    trainer = gluon.Trainer(copy.collect_params(), "adam", {"learning_rate": 0.01, "wd": 1e-4})
    errors = []
    for _ in range(40):
        with mx.autograd.record(train_mode=False):
            loss = (copy(X) - wanted).square().sum()
        loss.backward()
        trainer.step(1)
        errors.append(loss.asscalar())
    assert errors[-1] < errors[0] / 4
    assert all((steps_of(copy)[name] != step).any() for name, step in first.items())

    again = imported(copy, tmp_path, X)
    np.testing.assert_array_equal(again(X).asnumpy(), copy(X).asnumpy())
    for each in (copy, again):
        summary(each, X)
        # 54 and 1,536 weights take 14 and 384 bytes, and 289 other parameters 4 each.
        assert re.search(r"Total +1,879 .* 1,554 ", capsys.readouterr().out)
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
    net = stored(
        ready(sequence(nn.Dense(8, "relu", prefix="n_a_"), nn.Dense(3, prefix="n_b_")), X), X
    )
    path = str(tmp_path / "saved.params")
    saved = quantize(net, X, 4, 4, skip=())
    saved.save_parameters(path)
    other = quantize(net, X * 5, 4, 4, skip=())
    assert distance(other(X), saved(X)) > 0.01
    other.load_parameters(path)
    np.testing.assert_array_equal(other(X).asnumpy(), saved(X).asnumpy())
    for unlike in (quantize(net, X.abs(), 4, 4, skip=()), quantize(net, X, 8, 4, skip=())):
        with pytest.raises(AssertionError, match=r"int\d_log_step' is missing"):
            unlike.load_parameters(path)


class Towers(nn.HybridBlock):
    """Registered against the order of use, with a shared layer and some that can't be quantized."""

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


def test_several_inputs_and_shared_layers(stored, capsys):
    net = stored(ready(Towers(), X, X), X, X)
    copy = quantize(net, [(X, 20 * X, "labels")])
    assert set(steps_of(copy)) == {"shared_w_int8", "shared_x_int8"}
    assert 0 < distance(copy(X, 20 * X), net(X, 20 * X)) < 0.02
    left = dict(re.findall(r"  (\w+): (.*)", capsys.readouterr().out))
    assert (left.pop("stem"), left.pop("head")) == ("the first layer", "the last layer")
    assert set(left) == {"up", "words"}
    assert all(reason.endswith("has no low-bit counterpart") for reason in left.values())
    np.testing.assert_equal(steps_of(quantize(net, (X, 20 * X))), steps_of(copy))
    with pytest.raises(ValueError, match="takes 2 inputs, but a batch of data has 1"):
        quantize(net, X)


def test_a_checkpoint_inside_a_net(tmp_path):
    net = sequence(imported(small(), tmp_path, X), nn.Dense(2, in_units=3, prefix="new_"))
    net[1].initialize()
    net.hybridize()
    copy = quantize(net, X)
    assert {name.split("_")[1] for name in steps_of(copy)} == {"conv1", "dense0", "dense1"}
    assert 0 < distance(copy(X), net(X)) < 0.03


def test_a_module_checkpoint_and_its_iterator():
    data, labels = mx.sym.var("data"), mx.sym.var("softmax_label")
    y = mx.sym.FullyConnected(data, num_hidden=4, name="fc")
    net = nn.SymbolBlock(mx.sym.SoftmaxOutput(y, labels), [data, labels])
    net.params.load_dict({"fc_weight": X[:4].flatten() / 10, "fc_bias": mx.nd.ones(4)})
    copy = quantize(net, mx.io.NDArrayIter(X, mx.nd.ones(6), 3), skip=())
    assert 0 < distance(copy(X, mx.nd.ones(6)), net(X, mx.nd.ones(6))) < 0.02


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
    assert len(steps_of(copy)) == 4
    assert 0 < distance(copy(X), net(X)) < 0.02
    assert capsys.readouterr().out.splitlines()[-2:] == [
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
    reasons = sorted(line.split(": ")[1] for line in capsys.readouterr().out.splitlines()[1:])
    assert re.fullmatch(
        "(Net|dot) has no low-bit counterpart,its input is sparse", ",".join(reasons)
    )


def test_a_model_zoo_net_in_numpy_mode():
    with numpy_mode():
        x = X.as_np_ndarray()
        net = ready(vision.ResNetV1(vision.BasicBlockV1, [1, 1], [4, 4, 8], 3, thumbnail=True), x)
        copy = quantize(net, X.asnumpy())
        copy.hybridize()
        assert operators(copy)["mxops_fake_quantize"] == 10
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


def test_the_forms_of_data():
    net, labels = small(), np.arange(6)
    wanted = steps_of(quantize(net, X))
    loader = gluon.data.DataLoader(gluon.data.ArrayDataset(X.asnumpy().astype(float), labels), 4)
    for data in (X.asnumpy(), [X[:1], X[1:]], (X, labels), loader, (x[None] for x in X.asnumpy())):
        for name, step in steps_of(quantize(net, data)).items():
            np.testing.assert_allclose(step, wanted[name], rtol=0.02)


def test_a_target_in_the_form_of_its_input_is_no_batch():
    net = small()
    np.testing.assert_equal(steps_of(quantize(net, (X, 100 * X))), steps_of(quantize(net, X)))


def test_a_net_on_two_devices():
    devices = [mx.cpu(1), mx.cpu(2)]
    net = small()
    net.collect_params().reset_ctx(devices)
    copy = quantize(net, X)
    first, second = (copy(X.as_in_context(device)).asnumpy() for device in devices)
    np.testing.assert_array_equal(first, second)


def test_memory_does_not_grow_with_the_data():
    net = ready(nn.Dense(1, flatten=False), X)

    def peak(count):
        batches = (RANDOM.normal(size=(8000, 8)) for _ in range(count))
        tracemalloc.start()
        quantize(net, batches, skip=(), verbose=False)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(100) < 1.5 * peak(5)


def test_bits_by_name_and_path(capsys):
    net = sequence(small(), nn.Dense(2, in_units=3, prefix="out_"))
    net[1].initialize()
    bits = {"0.3": (2, 32), "net": (4, 5), "net_dense0": (32, 32), "last": (7, 6)}
    assert set(steps_of(quantize(net, X, bits=bits))) == {
        *("net_conv0_w_int4", "net_conv0_x_int5", "net_conv1_w_int2"),
        *("net_dense1_w_int4", "net_dense1_x_int5", "out_w_int7", "out_x_int6"),
    }
    assert capsys.readouterr().out.endswith("float:\n  net_dense0: 32 bits were asked for\n")
    assert set(steps_of(quantize(net, X, skip="0"))) == {"out_w_int8", "out_x_int8"}


def test_quantizing_again(capsys):
    net = sequence(
        QConv2D(4, 3, weight_bits=2, prefix="dorefa_"), QDense(3, weight_bits=32, prefix="d_")
    )
    twice = quantize(quantize(ready(net, X), X, skip=()), X, 4, 4, skip=())
    assert set(steps_of(twice)) == {"d_w_int4", "d_x_int4"}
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
        ({"data": [{"data": X}]}, TypeError, "must be an array or a tuple of them, got dict"),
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
