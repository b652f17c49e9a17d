"""Each step of quantize's method, on a small net that needs it, or against a plain reference."""

import json

import mxops
from mxops._calibration import covariance
from mxops._calibration.filters import WIDEST, Aim, fit_filters
from mxops._calibration.gains import Channels
from mxops._calibration.geometry import Geometry
from mxops._calibration.rounding import Rounder
from mxops.nn import quantize

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

from models import levels, sequence
from quantizing import Wired, decibels, normal, quietly, ready, steps_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type", "ignore:.*is ruined")
RANDOM = np.random.default_rng(0)


def correlated(count, width, seed=0):
    """A few strong directions, as in a trained net."""
    mixing = np.random.default_rng(9).normal(size=(width, width)) * 0.8 ** np.arange(width)[:, None]
    noise = np.random.default_rng(seed).normal(size=(2, count, width))
    return (noise[0] @ mixing + 0.1 * noise[1]).astype(np.float32)


def test_pixels_from_bytes_lose_nothing():
    x = mx.nd.array(np.random.default_rng(0).integers(16, 236, (64, 1, 8, 8)) / 255)
    net = ready(sequence(nn.Conv2D(4, 3)), x)
    copy = quietly(net, x, 32, 8)
    np.testing.assert_allclose(copy[0].input_quantizer(x).asnumpy(), x.asnumpy(), atol=1e-6)


@pytest.mark.parametrize(
    ("channels", "options", "is_kept"),
    [(1, {}, True), (3, {}, False), (1, {"skip": ()}, False), (1, {"bits": {"0": (8, 8)}}, False)],
)
def test_a_tiny_first_layer_keeps_an_input_that_is_on_no_levels(channels, options, is_kept):
    x = normal(16, channels, 8, 8)
    copy = quietly(ready(sequence(nn.Conv2D(1, 3), nn.Conv2D(4, 3)), x), x, **options)
    assert (copy[0].input_quantizer is None) == is_kept
    assert copy[0].weight_quantizer.bits == copy[1].input_quantizer.bits == 8


def tails(seed, sizes=1):
    values = np.random.default_rng(seed).exponential(size=(8, 16, 24, 24))
    return mx.nd.array(values * np.reshape(sizes, (-1, 1, 1)))


@pytest.mark.parametrize("bits", [4, 8])
def test_channels_of_opposite_signs_each_get_all_levels(bits):
    layer = ready(nn.Conv2D(16, 1), tails(0))
    alike, opposite = (
        decibels(quietly(layer, tails(0, signs), 32, bits, ())(other), layer(other))
        for signs in (1, [1, -1] * 8)
        for other in [tails(1, signs)]
    )
    assert opposite > alike - 2


def spans(seed, starts):
    values = np.random.default_rng(seed).random((8, 16, 24, 24))
    return mx.nd.array(values + np.reshape(starts, (-1, 1, 1)))


def test_each_channel_gets_levels_where_its_values_lie(held):
    """No one zero point suits these, on whichever side their signs are turned."""
    starts = [0, -0.5] * 8
    layer = held(ready(sequence(nn.Conv2D(16, 3, padding=1)), spans(0, 0)), spans(0, 0))
    copy, other = quietly(layer, spans(0, starts), 32, 4, ()), spans(1, starts)
    error = (copy(other) - layer(other)).asnumpy().std()
    (weight,) = (each.data().asnumpy() for each in layer.collect_params(".*weight").values())
    ideal = np.sqrt(np.square(weight).sum() / 16 / 12) / 15
    assert error < 1.25 * ideal  # With one zero point, half of the channels lose a bit: 1.6.


def test_steps_follow_the_ranges_as_far_as_the_weights_allow():
    """With weights that count most, that is the square root (arXiv 2211.10438)."""
    pixels = np.random.default_rng(0).exponential(size=(100_000, 16)) * ([1, 4] * 8)
    channels = Channels([pixels.astype(np.float32)], np.ones((1, 1, 1, 16), np.float32))
    for widths, ratio in ((16, 4), 4), ((2, 6), 2):
        gains, _ = channels._best_gains(*widths, own_zeros=False)
        assert gains[::2].mean() / gains[1::2].mean() == pytest.approx(ratio, rel=0.2)


def test_gains_are_not_taken_for_channels_that_only_share_a_larger_part():
    """Error feedback hides that part from the weights, and gains would make them uneven."""
    random = np.random.default_rng(0)
    shared = random.normal(size=(64, 1, 1, 1)) * np.reshape([0, 4] * 8, (-1, 1, 1))
    x = mx.nd.array(shared + random.normal(size=(64, 16, 8, 8)))
    assert not quietly(ready(nn.Conv2D(16, 3), x), x, 3, 8, ()).collect_params(".*gain").keys()


def test_a_channel_that_was_silent_keeps_room():
    x, other = tails(0, sizes=[1e-3] + [1, 4, 4] * 5), tails(1, sizes=[0.3] + [1, 4, 4] * 5)
    layer = ready(nn.Conv2D(16, 1), x)
    copy = quietly(layer, x, 32, 8, ())
    assert copy.input_gain is not None
    assert decibels(copy(other), layer(other)) > 35


def test_no_channel_has_levels_beyond_a_relu6(stored):
    x = tails(0, sizes=[4, 0.1] * 8)
    layer = nn.Conv2D(16, 3, groups=16)
    net = stored(ready(Wired(lambda F, n, x: n.layer(x.clip(0, 6)), layer=layer), x), x)
    copy = quietly(net, x, 8, 8, ())
    (gains,) = (each for name, each in values_of(copy).items() if name.endswith("gain"))
    (step,) = (each for name, each in steps_of(copy).items() if "_x_" in name)
    np.testing.assert_allclose(255 * step / gains.ravel()[::2], 6, rtol=1e-5)


def test_a_layer_makes_up_for_the_one_before(held):
    x, other = normal(400, 8), normal(100, 8, seed=1)
    net = held(ready(sequence(nn.Dense(64, prefix="a_"), nn.Dense(8, prefix="b_")), x), x)
    alone, refitted = (quietly(net, x, 8, 32, skip, bits={"a": (2, 32)}) for skip in ("b", ()))
    assert decibels(alone(other), net(other)) < 14
    assert decibels(refitted(other), net(other)) > 30


def test_a_layer_makes_up_for_the_other_term_of_its_sum(stored):
    x, other = normal(16, 8, 8, 8), normal(4, 8, 8, 8, seed=1)
    layers = {"body": nn.Conv2D(8, 3, padding=1), "norm": nn.BatchNorm()}
    layers["skip"] = nn.Conv2D(8, 1, prefix="skip_")
    net = ready(Wired(lambda F, n, x: n.norm(n.body(x)) + n.skip(x), **layers), x)
    net.norm.gamma.set_data(mx.nd.array([3, -2] * 4))
    net = stored(net, x)
    assert decibels(quietly(net, x, 8, 32, bits={"skip": (2, 32)})(other), net(other)) > 26


SAMPLES = {
    "normal": RANDOM.normal(size=200_000),
    "rectified": RANDOM.normal(size=20000).clip(0) * 1e4,
    "leaky": np.maximum(*RANDOM.laplace(size=20000) * [[1e-6], [1e-7]]),
    "negative": -RANDOM.random(20000),
}


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("bits", [1, 2, 3])
def test_input_levels_have_the_least_squared_error(name, bits):
    x = mx.nd.array(SAMPLES[name].reshape(1, -1, 1))
    quantizer = quietly(ready(nn.Dense(1, flatten=False), x), x, 32, bits, ()).input_quantizer
    values, top = x.asnumpy().ravel()[:5000], 2**bits - 1
    steps = np.abs(values).max() / top * np.geomspace(0.03, 1.5, 60)[:, None]
    others = [levels(values, steps, -zero, top - zero) for zero in range(top + 1)]
    others += [np.sign(values) * steps] * (bits == 1)
    least = np.square(np.array(others) - values).mean(axis=2).min()
    assert np.square(quantizer(mx.nd.array(values)).asnumpy() - values).mean() < 1.03 * least


@pytest.mark.parametrize(("bits", "least"), [(8, 38), (16, 80)])
def test_many_bits_leave_little_error(bits, least):
    x = normal(1, 4000, 16) + 1
    layer = ready(nn.Dense(16, flatten=False), x)
    assert decibels(quietly(layer, x, bits, bits)(x), layer(x)) > least


def test_heavy_tails_are_clipped_less_than_least_squares_would():
    values = np.random.default_rng(0).laplace(size=20000)
    x = mx.nd.array(np.abs(values).reshape(1, -1, 1))
    step = quietly(ready(nn.Dense(1, flatten=False), x), x, 32, 4, ()).input_quantizer.step
    steps = np.linspace(0.2, 0.8, 100)[:, None]
    errors = np.square(levels(np.abs(values), steps, 0, 15) - np.abs(values)).mean(axis=1)
    assert 1.1 < step / steps[errors.argmin()] < 1.4


def test_few_samples_are_not_overfitted():
    x, other = normal(80, 64), normal(200, 64, seed=1)
    layer = ready(nn.Dense(32), x)
    assert decibels(quietly(layer, x, 4, 4, ())(other), layer(other)) > 14


def smooth(count, channels, seed):
    """Neighbouring pixels are alike, as in a trained net."""
    x = normal(count, channels, 10, 10, seed=seed)
    return mx.nd.Pooling(x, kernel=(5, 5), pool_type="avg")


def test_taps_make_up_for_each_other_though_patches_are_few(monkeypatch):
    x, other = smooth(8, 64, 0), smooth(32, 64, 1)
    layer = ready(nn.Conv2D(32, 3), x)
    found = decibels(quietly(layer, x, 4, 32, ())(other), layer(other))
    monkeypatch.setattr(covariance, "LEAST_INDEPENDENCE", 1)
    assert found > decibels(quietly(layer, x, 4, 32, ())(other), layer(other)) + 1.5


def test_channels_that_are_seldom_busy_get_no_gains_by_chance():
    x, other = ((normal(count, 128, 8, 8, seed=count) - 2.7).relu() for count in (32, 64))
    layer = ready(nn.Conv2D(32, 1), x)
    assert decibels(quietly(layer, x, 32, 6, ())(other), layer(other)) > 24


def test_an_image_is_left_at_its_least_error():
    x = normal(16, 4, 24, 24)
    net = ready(sequence(nn.Conv2D(8, 3), nn.Conv2D(4, 1), nn.Conv2D(2, 1)), x)
    found, wanted = (each(x).asnumpy().ravel() for each in (quietly(net, x, 2, 1), net))
    assert np.polyfit(found, wanted, 1)[0] == pytest.approx(1, abs=0.03)


def test_chance_differences_between_channels_get_no_gains():
    x, other = normal(8, 256), normal(200, 256, seed=1)
    layer = ready(nn.Dense(32), x)
    assert decibels(quietly(layer, x)(other), layer(other)) > 33


def test_a_step_serves_the_inputs_that_vary():
    weights = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    weights[:, :24] *= 3
    x = normal(4000, 256) * mx.nd.array([1e-3] * 24 + [1] * 232)
    layer = ready(nn.Dense(8), x)
    layer.weight.set_data(mx.nd.array(weights))
    assert decibels(quietly(layer, x, 3, 32, ())(x), layer(x)) > 12.5


@pytest.mark.parametrize("only", covariance.WIDENINGS)
def test_each_filter_gets_the_best_of_several_steps(only, monkeypatch):
    x = mx.nd.array(correlated(2000, 48))
    layer = ready(nn.Dense(128), x)
    layer.weight.set_data(normal(128, 48, seed=1))
    best = decibels(quietly(layer, x, 4, 32, ())(x), layer(x))
    monkeypatch.setattr(covariance, "WIDENINGS", [only])
    assert best > decibels(quietly(layer, x, 4, 32, ())(x), layer(x)) + 0.3


def gptq(values, covariance, low, high):
    """As in the paper, one input at a time from the first, with the inverse."""
    values, inverse = values.astype(float), np.linalg.inv(covariance.astype(float))
    for i in range(values.shape[1]):
        error = values[:, i] - levels(values[:, i], 1, low, high)
        values -= np.outer(error, inverse[i] / inverse[i, i])
        inverse -= np.outer(inverse[:, i], inverse[i]) / inverse[i, i]
    return np.rint(values)


def test_error_feedback_is_gptq():
    x, values = correlated(500, 100), RANDOM.normal(0, 3, (6, 100)).astype(np.float32)
    covariance = x.T @ x + 20 * np.eye(100, dtype=np.float32)
    found = Rounder(4).with_feedback(values[None], np.linalg.cholesky(covariance)[None])[0]
    wanted = gptq(values[:, ::-1], covariance[::-1, ::-1], -8, 7)[:, ::-1]
    np.testing.assert_array_equal(found, wanted)


def test_rounding_beats_gptq_alone_which_beats_the_nearest_levels():
    x = correlated(4000, 48) * np.geomspace(3, 0.3, 48, dtype=np.float32)
    weights = np.random.default_rng(1).normal(size=(256, 48)).astype(np.float32)
    aim = Aim((x @ weights.T)[None], np.ones(len(x), np.float32))
    fitted = fit_filters(weights[None, :, None], x[None].copy(), aim, 3, False, False)
    steps, order, covariance = fitted.steps[:, None], np.argsort(-x.var(axis=0)), x.T @ x
    damped = covariance + 0.005 * np.diag(covariance.diagonal())
    alone = gptq((weights / steps)[:, order], damped[order][:, order], -4, 3)[:, order.argsort()]
    rounded = fitted.rounded.weights[0], alone * steps, levels(weights, steps, -4, 3)
    ours, theirs, nearest = (np.square(x @ (each - weights).T).mean() for each in rounded)
    assert ours < 0.8 * theirs < 0.25 * nearest


@pytest.mark.parametrize("use_bias", [True, False])
def test_each_filter_keeps_its_mean_and_spread(use_bias, stored):
    x = normal(1, 16, 40, 40).relu()
    layer = stored(ready(nn.Conv2D(8, 1, use_bias=use_bias), x), x)
    found, wanted = (
        net(x).asnumpy()[0].reshape(8, -1) for net in (quietly(layer, x, 2, 2, ()), layer)
    )
    np.testing.assert_allclose(found.mean(axis=1), wanted.mean(axis=1), atol=1e-4)
    np.testing.assert_allclose(found.std(axis=1), wanted.std(axis=1), rtol=1e-3)


def test_a_layer_that_is_too_wide_says_so(capsys):
    x = normal(20, WIDEST + 1)
    layer = ready(nn.Dense(2), x)
    assert decibels(quantize(layer, x)(x), layer(x)) > 30
    assert "too wide: nearest levels" in capsys.readouterr().out


WINDOWS = {"kernel": (3, 2), "stride": (2, 3), "dilate": (2, 1), "pad": (1, 2)}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("transposed", [False, True])
def test_patches_times_filters_are_the_layer(transposed, groups, channels_last):
    """MXNet has channels last only on a GPU, so that layout is made here."""
    shape = (4, 6 // groups, 3, 2) if transposed else (6, 4 // groups, 3, 2)
    x, weight = (normal(*each) for each in ((2, 4, 7, 6), shape))
    layer = mx.nd.Deconvolution if transposed else mx.nd.Convolution
    y = layer(x, weight, num_filter=6, num_group=groups, no_bias=True, **WINDOWS)
    x, weight, y = (np.moveaxis(a.asnumpy(), 1, -1 if channels_last else 1) for a in (x, weight, y))
    windows = WINDOWS["stride"], WINDOWS["dilate"], WINDOWS["pad"]
    geometry = Geometry(weight.shape, 4, *windows, groups, transposed, channels_last, rank=4)
    places, by_filter = np.arange(y.size // 6), geometry.filters(weight)
    matrices = by_filter.reshape(groups, 6 // groups, -1).swapaxes(1, 2)
    products = geometry.patches(x, y.shape, places) @ matrices
    np.testing.assert_allclose(products, geometry.outputs(y, places), atol=1e-5)
    np.testing.assert_array_equal(geometry.weight(by_filter), weight)


@pytest.mark.parametrize("bits", [4, 8])
def test_padding_passes_zero_points_and_negative_gains(bits):
    signs = [1, -1] * 8
    first = nn.Conv2D(16, 1, use_bias=False)

    def wiring(F, n, x):
        return n.second(F.pad(F.LeakyReLU(n.first(x)), "constant", (0, 0, 0, 0, 1, 1, 1, 1)))

    net = ready(Wired(wiring, first=first, second=nn.Conv2D(16, 3)), x := tails(0, signs))
    first.weight.set_data(mx.nd.eye(16).reshape((16, 16, 1, 1)))
    copy = quietly(net, x, 8, bits, "first")
    if bits == 8:
        assert (np.sign(copy.second.input_gain.data().asnumpy()).ravel() == signs).all()
    else:
        assert copy.second.input_quantizer.levels == "uint4zc"
    symbol, _ = mxops.export.to_packed(copy, copy, {"data": x.shape}, verbose=False)
    assert "Pad" not in {node["op"].title() for node in json.loads(symbol.tojson())["nodes"]}
