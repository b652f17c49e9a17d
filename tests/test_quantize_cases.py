"""Models and data on which a plain choice of steps goes wrong without a word."""

import re

import mxops
from mxops.nn import convert, quantize

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from models import imported, sequence
from quantizing import Eager, Wired, decibels, normal, quietly, ready, scale, steps_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type", "error:.*is ruined")
X, OTHER = normal(100, 4, 16, 16), normal(8, 4, 16, 16, seed=1)


def plain():
    return ready(sequence(nn.Conv2D(8, 3, activation="relu"), nn.Conv2D(8, 3), nn.Conv2D(4, 1)), X)


@pytest.mark.parametrize("kind", ["value", "picture"])
def test_a_rare_outlier_sets_no_step(kind, held, capsys):
    x, net = X.copy(), held(plain(), X)
    if kind == "value":
        x[37, 1, 5, 5] = 500
    else:
        x[37] = x[37] * 60 + 120
    assert decibels(quantize(net, x)(OTHER), net(OTHER)) > 30
    assert "beyond all others: sample 37\n" in capsys.readouterr().out


def test_the_peaks_of_a_heat_map_are_kept():
    maps = normal(40, 1, 128, 128).abs() / 100
    for index in range(0, 40, 2):
        maps[index, 0, index + 9, 2 * index + 9] = 5
    layer = ready(nn.Conv2D(2, 1), maps)
    found, wanted = (net(maps[::2]).abs().max(axis=(2, 3)) for net in (quietly(layer, maps), layer))
    assert decibels(found, wanted) > 30


def test_branches_of_unlike_range(held):
    layers = {"a": nn.Conv2D(8, 3), "b": nn.Conv2D(8, 3), "mix": nn.Conv2D(8, 3)}
    net = ready(Wired(lambda F, n, x: n.mix(F.concat(n.a(x), 200 * n.b(x)).relu()), **layers), X)
    scale(net.mix.weight, np.s_[:, 8:], 1 / 200)
    net = held(net, X)
    assert decibels(quietly(net, X[:32])(OTHER), net(OTHER)) > 30


def test_one_large_channel_before_a_depthwise_layer(stored):
    layers = nn.Conv2D(8, 3), nn.Conv2D(8, 3, groups=8), nn.BatchNorm(), nn.Conv2D(4, 1)
    net = ready(sequence(*layers), X)
    scale(net[0].weight, 0, 100)
    net[2].running_var.data()[0] = 100**2
    net = stored(net, X)
    assert decibels(quietly(net, X[:32])(OTHER), net(OTHER)) > 30


def two_calls():
    return ready(Wired(lambda F, n, x: [n.head(x), n.head(x / 30)], head=nn.Conv2D(8, 3)), X)


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_each_call_has_its_step(held, is_hybridized):
    net = held(two_calls(), X)
    copy = quietly(net, X[:32])
    copy.hybridize(is_hybridized)
    for _ in range(2):
        assert all(decibels(*pair) > 33 for pair in zip(copy(OTHER), net(OTHER)))
    assert sum("_x" not in name for name in steps_of(copy)) == 1


def test_a_shared_layer_by_itself_takes_its_widest_step():
    net = two_calls()
    copy = quietly(net, X[:32])
    assert all(decibels(copy.head(OTHER), net.head(OTHER)) > 33 for _ in range(3))


def test_a_compiled_part_that_is_called_twice(tmp_path):
    class Twice(nn.Block):
        def __init__(self, part):
            super().__init__()
            self.part = part

        def forward(self, x):
            return self.part(x / 30), self.part(x)

    part = plain()
    for net, least in ((Twice(part), 30), (Twice(imported(part, tmp_path, X)), 5)):
        copy = quietly(net, X[:32])
        copy.hybridize()
        small, large = map(decibels, copy(OTHER), net(OTHER))
        assert small > least
        assert large > 30


@pytest.mark.parametrize("activation", [nn.Swish, lambda: nn.PReLU(mx.init.Constant(0.05))])
def test_a_lopsided_input_loses_no_bit(activation):
    x = normal(1, 8000, 1) * 3
    net = ready(sequence(activation(), nn.Dense(1, flatten=False)), x)
    values = net[0](x)
    step = (values.max() - values.min()) / 63
    across_the_range = (values / step).round() * step
    assert (
        decibels(quietly(net, x, 32, 6, ())(x), net(x)) > decibels(across_the_range, values) - 0.5
    )


def test_a_speck_below_zero_costs_nothing():
    x = normal(1, 8000, 1).relu()
    speck = x.copy()
    speck[0, 0, 0] = -1e-7
    copy = quietly(ready(nn.Dense(1, flatten=False, prefix="d_"), x), speck, 32, 2, ())
    assert copy.input_quantizer.levels == "uint2"
    assert decibels(copy.input_quantizer(x), x) > 11


class Fusion(nn.HybridBlock):
    def __init__(self):
        super().__init__(prefix="")
        self.a, self.b = nn.Conv2D(4, 3, prefix="a_"), nn.Conv2D(4, 3, prefix="b_")

    def hybrid_forward(self, F, rgb, depth=None):
        return self.a(rgb) if depth is None else self.a(rgb) + self.b(depth / 50)


def test_inputs_are_matched_by_name():
    named = {"rgb": X[:32], "depth": X[32:64] * 50}
    net = ready(Fusion(), *named.values())
    variables = list(map(mx.sym.var, named))
    for each in (net, nn.SymbolBlock(net(*variables), variables, net.collect_params())):
        for data in (mx.io.NDArrayIter(named, batch_size=8), dict(sorted(named.items()))):
            assert decibels(quietly(each, data)(OTHER, OTHER * 50), net(OTHER, OTHER * 50)) > 33
    with pytest.raises(ValueError, match="no array for the input 'rgb'; its names are a, b"):
        quietly(net, {"a": X, "b": X})


def test_an_iterators_labels_are_no_input():
    net = ready(Fusion(), X, X)
    copy = quietly(net, mx.io.NDArrayIter(X[:32], X[:32] * 5000, batch_size=8))
    assert {name[0] for name in steps_of(copy)} == {"a"}
    assert decibels(copy(OTHER), net(OTHER)) > 35


def test_the_forms_of_data_give_one_model():
    net, x, labels = plain(), X[:12], np.arange(12)
    wanted = values_of(quietly(net, x))
    junk = mx.nd.concat(x[8:], x[:4] * 1000, dim=0)
    spent = mx.io.NDArrayIter(x, labels, batch_size=5)
    list(spent)
    for data in (
        x,
        x.asnumpy().astype(float),
        [x[:1], x[1:]],
        (x[:4], x[4:8], x[8:]),
        (x[:5], x[5:]),
        (x, labels),
        (x, x[:, :, ::2]),
        gluon.data.DataLoader(gluon.data.ArrayDataset(x.asnumpy(), labels), 5),
        (each[None] for each in x.asnumpy()),
        [mx.io.DataBatch([x[:8]]), mx.io.DataBatch([junk], pad=4)],
        spent,
    ):
        np.testing.assert_equal(values_of(quietly(net, data)), wanted)


def test_two_arrays_that_may_be_samples_and_targets_are_refused():
    with pytest.raises(ValueError, match="may be two batches, or samples and their targets"):
        quietly(plain(), (X, 100 * X))


def test_lengths_stay_integers_and_pixels_do_not():
    class Attention(nn.HybridBlock):
        def __init__(self):
            super().__init__()
            self.scores = nn.Dense(6)

        def hybrid_forward(self, F, x, lengths):
            return F.softmax(self.scores(x / 255), lengths, use_length=True)

    random = np.random.default_rng(0)
    x, lengths = random.integers(256, size=(40, 9), dtype="uint8"), np.int32([3, 6] * 20)
    inputs = mx.nd.array(x), mx.nd.array(lengths, dtype="int32")
    net = ready(Attention(), *inputs)
    assert decibels(quietly(net, (x, lengths))(*inputs), net(*inputs)) > 35


def test_a_float16_checkpoint(tmp_path):
    data = mx.sym.var("data")
    y = mx.sym.FullyConnected(data.astype("float16"), num_hidden=4, no_bias=True, name="fc")
    weight = normal(4, 16).astype("float16")
    mx.model.save_checkpoint(str(tmp_path / "m"), 0, y.astype("float32"), {"fc_weight": weight}, {})
    files = str(tmp_path / "m-symbol.json"), str(tmp_path / "m-0000.params")
    x = normal(60, 16)
    for net in (nn.SymbolBlock.imports(files[0], "data", files[1]), mxops.load(tmp_path / "m")):
        assert 35 < decibels(quietly(net, x)(x), mx.nd.dot(x, weight.astype("float32").T)) < 60


@pytest.mark.parametrize("size", [1, 3])
def test_a_fixed_batch(size, stored):
    layers = {"conv": nn.Conv2D(2, 3), "dense": nn.Dense(16)}
    net = Wired(lambda F, n, x: n.dense(n.conv(x).reshape((size, -1))), **layers)
    net = stored(ready(net, X[:size]), X[:size])
    assert decibels(quietly(net, X[:62])(OTHER[:size]), net(OTHER[:size])) > 30


def test_time_on_axis_0_is_not_taken_for_samples():
    layers = {"dense": nn.Dense(8, flatten=False)}
    net = ready(Wired(lambda F, n, x: n.dense(F.cumsum(x, axis=0)), **layers), normal(30, 4, 8))
    x = normal(30, 4, 8).abs()
    assert decibels(quietly(net, [x, x * 0.9])(x), net(x)) > 35


def upscaler():
    """Two layers read the input, and two give the output."""
    layers = {
        "coarse": nn.Conv2DTranspose(4, 4, 2, 1, prefix="coarse_"),
        "stem": nn.Conv2D(8, 3, padding=1, activation="relu", prefix="stem_"),
        "body": nn.Conv2D(8, 3, padding=1, prefix="body_"),
        "up": nn.Conv2DTranspose(8, 4, 2, 1, use_bias=False, prefix="up_"),
        "detail": nn.Conv2D(4, 3, padding=1, prefix="detail_"),
    }
    return ready(
        Wired(lambda F, n, x: n.coarse(x) + n.detail(n.up(n.body(n.stem(x)))), **layers), X
    )


def test_first_and_last_are_all_layers_at_the_ends(held):
    net = held(upscaler(), X)

    def weights(**options):
        copy = quietly(net, X[:8], 4, 6, **options)
        assert decibels(copy(OTHER), net(OTHER)) > 18
        return {name.replace("_w_int", "") for name in steps_of(copy) if "_w_" in name}

    assert weights() == {"coarse8", "stem8", "body4", "up4", "detail8"}
    assert weights(skip="first") == {"body4", "up4", "detail4"}
    assert weights(skip=["last"]) == {"stem4", "body4", "up4"}


def test_skip_connections_make_no_inner_layer_an_end(stored):
    def residual(F, net, x):
        for layer in (net.a, net.b, net.c):
            x = x + layer(x)
        return x

    net = ready(Wired(residual, **{k: nn.Conv2D(4, 1, prefix=f"{k}_") for k in "abc"}), X)
    names = steps_of(quietly(stored(net, X), X[:8], 4, 32))
    assert set(names) == {"a_w_int8", "b_w_int4", "c_w_int8"}


@pytest.mark.parametrize(("filters", "groups"), [(6, 1), (6, 2), (4, 4)])
def test_transposed_convolutions(filters, groups, stored):
    layer = stored(ready(nn.Conv2DTranspose(filters, 3, 2, groups=groups, in_channels=4), X), X)
    assert 33 < decibels(quietly(layer, X[:16])(OTHER), layer(OTHER)) < 60


def test_weights_that_onednn_has_laid_out_are_replaced():
    x = normal(30, 8, 20)
    net = ready(sequence(nn.Conv1D(8, 3), nn.Conv1DTranspose(4, 2, 2)), x)
    assert decibels(quietly(net, x)(x), net(x)) > 33


def language_model():
    words = nn.Embedding(50, 16, prefix="words_")
    scores = nn.Dense(50, flatten=False, use_bias=False, prefix="scores_", params=words.params)
    return ready(sequence(words, nn.Dense(16, "tanh", flatten=False), scores), mx.nd.ones((1, 2)))


def test_an_embedding_stays_tied_to_the_last_layer(held):
    tokens = np.random.default_rng(0).integers(50, size=(40, 6))
    x = mx.nd.array(tokens)
    net = held(language_model(), x)
    copy = quietly(net, tokens)
    assert 30 < decibels(copy(x), net(x)) < 60
    assert [name for name in values_of(copy) if "words" in name or "scores_w" in name] == [
        "words_weight",
        "words_weight_int8_log_step",
    ]


def test_weights_that_a_float_layer_shares_stay_as_they_are(stored):
    a = nn.Conv2D(4, 1, prefix="a_")
    net = ready(sequence(a, nn.Conv2D(4, 1, prefix="b_", params=a.params)), X)
    copy = quietly(stored(net, X), X[:8], 6, 6, skip="first")
    np.testing.assert_array_equal(values_of(copy)["a_weight"], a.weight.data().asnumpy())
    assert decibels(copy(OTHER), net(OTHER)) > 22


def test_an_unrolled_lstm_with_its_own_first_state():
    data, cell = mx.sym.var("data"), mx.rnn.LSTMCell(8)
    net = nn.SymbolBlock(cell.unroll(3, data, merge_outputs=True)[0], data)
    x = normal(60, 3, 5)
    mx.random.seed(0)
    net.initialize(mx.init.Normal(0.3))
    net(x)
    assert 28 < decibels(quietly(net, x)(x), net(x)) < 60


@pytest.mark.parametrize(
    "change", [lambda net: convert(net, 32, 2), lambda net: quietly(net, X[:4])]
)
@pytest.mark.parametrize("wrap", [lambda net: net, Eager])
def test_hooks_see_only_the_users_calls(change, wrap):
    net, seen = plain(), []
    net[1].register_forward_hook(lambda block, inputs, output: seen.append(type(output)))
    net.register_forward_pre_hook(lambda block, inputs: seen.append(type(inputs[0])))
    copy = change(wrap(net))
    assert not seen
    copy(OTHER)
    assert seen == [mx.nd.NDArray] * 2


def test_the_table_ranks_by_the_damage_at_the_output(held, capsys):
    """The second layer has the least error of its own, and by far the largest say."""
    layers = {name: nn.Conv2D(4, 3, prefix=f"{name}_") for name in "abc"}
    net = held(
        ready(Wired(lambda F, n, x: F.concat(n.a(x), 30 * n.b(x), 3 * n.c(x)), **layers), X), X
    )
    widths = {"a": (4, 4), "b": (6, 6), "c": (4, 4)}
    copy = quantize(net, X[:64], bits=widths)
    rows = re.findall(r"^([abc]) .* ([\d.]+)%$", capsys.readouterr().out, re.MULTILINE)
    errors = (copy(OTHER) - net(OTHER)).square().sum(axis=(0, 2, 3)).asnumpy().reshape(3, 4).sum(1)
    assert [name for name, _ in rows] == ["b", "c", "a"]
    shares = [float(share) for _, share in sorted(rows)]
    np.testing.assert_allclose(shares, 100 * errors / errors.sum(), atol=3)


def test_closeness_is_measured_on_other_samples(capsys):
    """With more inputs than samples, the fit is far better on those that it has seen."""
    x, other = normal(48, 256), normal(200, 256, seed=1)
    layer = ready(nn.Dense(64), x)
    copy = quantize(layer, x, 4, 32, ())
    assert copy.closeness == pytest.approx(decibels(copy(other), layer(other)), abs=1)
    line = f"Closeness to float: {copy.closeness:.1f} dB, on 6 samples that it was not fitted to\n"
    assert capsys.readouterr().out.endswith(line)


def test_a_ruined_model_warns_though_a_constant_hides_it():
    net = plain()
    net[2].bias.set_data(mx.nd.full(4, 100))
    with pytest.warns(UserWarning, match=r"ruined: its error is \d+% of what varies"):
        assert quietly(net, X[:16], 1, 1, ()).closeness > 30
