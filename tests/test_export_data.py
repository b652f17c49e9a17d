"""ONNX files of whole quantized nets, with and without data."""

import re

import mxops
from mxops import cli
from mxops._targets.onnx import builder
from mxops.export import to_onnx

import mxnet as mx
import numpy as np
import onnx
import pytest

import integer_nets as nets
from deployments import run_onnx
from integer_nets import DATA, OTHER, SHAPES, WIDTH, conv, decibels, kernels, predict, quantized
from random_graphs import SHAPE, UNARY, convolution, random_graph

S = mx.sym


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def exported(net, path, x=OTHER, **options):
    to_onnx(net, net, SHAPES, path, **options)
    return run_onnx(path, data=x)[0]


def largest_pairs(path):
    """For each integer layer that adds channels, the most that two weights add up to."""
    graph = onnx.load(str(path.with_suffix(".optimized"))).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    places = {"QLinearConv": 3, "QGemm": 3, "ConvInteger": 1, "MatMulInteger": 1}
    weights = (
        constants[node.input[places[node.op_type]]] for node in graph.node if node.op_type in places
    )
    return [
        2 * np.abs(w.astype(int)).max() for w in weights if w.dtype == "int8" and w.shape[1] > 1
    ]


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (nets.residual, {"QLinearConv": 6, "QLinearAdd": 2, "QGemm": 1, "QuantizeLinear": 1}),
        (nets.inverted, {"QLinearConv": 5, "QLinearAdd": 1, "QuantizeLinear": 1}),
        (nets.prelu, {"QLinearConv": 5, "QLinearLeakyRelu": 1, "PRelu": 0}),
        (nets.concatenated, {"QLinearConv": 7, "QLinearConcat": 3, "QuantizeLinear": 1}),
        (nets.enlarging, {"QLinearConv": 4, "ConvTranspose": 1, "QuantizeLinear": 2}),
        (nets.recursive, {"QLinearConv": 8, "QLinearAdd": 3, "QuantizeLinear": 1}),
    ],
)
def test_with_data_all_runs_on_integers(build, wanted, path, capsys):
    net = quantized(build)
    closeness = decibels(exported(net, path, DATA, data=DATA), predict(net, DATA))
    printed = re.search(r"Closeness to the model: (.*) dB, on \d+ samples", capsys.readouterr().out)
    assert closeness > 28
    assert float(printed[1]) == pytest.approx(closeness, abs=0.5)
    run = kernels(path)
    assert {op: run[op] for op in wanted} == wanted
    assert max(largest_pairs(path)) * 255 < 2**15


@pytest.mark.parametrize("build", nets.NETS)
def test_without_data_the_file_is_the_model(build, path):
    net = quantized(build)
    found, wanted = exported(net, path), predict(net)
    assert decibels(found, wanted) > 42
    assert kernels(path).keys() & {"QLinearConv", "ConvInteger"}
    assert max(largest_pairs(path), default=0) * 255 < 2**15


@pytest.mark.parametrize("build", [nets.residual, nets.inverted])
def test_with_data_a_narrower_model_keeps_its_levels(build, path):
    net = quantized(build, 4, 6)
    assert decibels(exported(net, path, data=DATA), predict(net)) > 22
    assert kernels(path)["Conv"] == 0


@pytest.mark.parametrize("data", [None, DATA], ids=["without data", "with data"])
def test_tied_weights_are_stored_once(data, path):
    exported(quantized(nets.recursive), path, data=data, verify=False)
    sizes = [len(each.raw_data) for each in onnx.load(str(path)).graph.initializer]
    assert [size for size in sizes if size > 500] == [9 * WIDTH**2] * 2


def test_a_ceiling_for_each_channel(path):
    """Gains after a ReLU6 give it that. The inputs are large, so that many values reach it."""
    step, gains = S.full((1,), 1 / 64), S.var("gains", shape=(1, WIDTH, 1, 1))
    weight = mxops.fake_quantize(S.var("weight", shape=(WIDTH, 3, 3, 3)), step / 4, 8, True)
    x = conv(mxops.fake_quantize(S.var("data"), step, 8, True), weight=weight, no_bias=True)
    graph = mxops.fake_quantize(S.broadcast_mul(x.clip(0, 1), gains), step * 0.77, 8)
    net = nets.block(graph, gains=np.linspace(0.5, 4, WIDTH).reshape(1, -1, 1, 1))
    found, wanted = exported(net, path), predict(net)
    assert np.mean(wanted == wanted.max(axis=(0, 2, 3), keepdims=True)) > 0.05
    assert np.mean(np.abs(found - wanted) > 1e-6) < 0.02
    assert kernels(path)["QLinearConv"] == 1


def test_gains_pass_a_relu6_also_to_a_quantizer_that_clips(path):
    def layer(x, name, channels):
        step = S.full((1,), 1 / 64)
        weight = S.var(name, shape=(WIDTH, channels, 3, 3))
        return conv(x, weight=mxops.fake_quantize(weight, step, 7, True), no_bias=True)

    x = layer(mxops.fake_quantize(S.var("data"), S.full((1,), 1 / 32), 8, True), "first", 3)
    x = S.broadcast_mul(x.clip(0, 6), S.var("gains", shape=(1, WIDTH, 1, 1)))
    graph = layer(mxops.fake_quantize(x, S.full((1,), 1 / 128), 8), "second", WIDTH)
    net = nets.block(graph, gains=np.linspace(0.5, 4, WIDTH).reshape(1, -1, 1, 1))
    assert decibels(exported(net, path, data=DATA), predict(net)) > 33
    assert (kernels(path)["QLinearConv"], kernels(path)["Mul"]) == (2, 0)


def test_a_quantizer_that_clips_is_kept(path):
    def layer(x, name):
        weight = mxops.quantize_weight(S.var(name, shape=(3, 3, 3, 3)), 4)
        return conv(mxops.quantize_activation(x, 8), filters=3, weight=weight)

    x = layer(S.var("data"), "first")
    net = nets.block(x + layer(x, "second"))
    assert decibels(exported(net, path, data=DATA), predict(net)) > 28
    assert kernels(path)["QLinearConv"] == 2


def test_channels_of_unlike_range_are_not_rounded_together(path):
    scales = np.where(np.arange(WIDTH) < 4, 300, 1).reshape(-1, 1, 1, 1)
    x = conv(S.var("data"), name="a")
    graph = S.Group([conv(x + conv(S.var("data"), name="b"), name="c"), conv(x * 1, name="d")[0]])
    params = {k: v.data().asnumpy() for k, v in nets.block(graph).collect_params().items()}
    changed = {f"{name}_weight": params[f"{name}_weight"] * scales for name in "ab"}
    changed |= {f"{n}_weight": params[f"{n}_weight"] / scales.swapaxes(0, 1) for n in "cd"}
    changed["d_weight"] *= scales
    changed["d_bias"] = params["d_bias"] * 0
    net = mxops.nn.quantize(nets.block(graph, **changed), DATA, verbose=False)
    to_onnx(net, net, SHAPES, path, data=DATA)
    for found, wanted in zip(run_onnx(path, data=OTHER), net(mx.nd.array(OTHER))):
        assert decibels(found[:, 4:], wanted.asnumpy()[:, 4:]) > 25


def test_data_as_quantize_takes_it(path):
    """Here an iterator with labels, of another image size, and with one unnormalised picture."""
    net, data = quantized(nets.inverted), np.tile(DATA, 2)
    data[7] *= 255
    batches = mx.io.NDArrayIter(data, np.zeros(len(data)), batch_size=10)
    assert decibels(exported(net, path, data=batches), predict(net)) > 28


def test_several_inputs_take_the_blocks_order(path):
    graph = conv(S.relu(conv(S.var("left")) + conv(S.var("right"))))
    net = mx.gluon.SymbolBlock(graph, [S.var("left"), S.var("right")])
    net.initialize(mx.init.Normal(0.2))
    left, right = mx.nd.array(DATA), mx.nd.array(OTHER / 50)
    net(left, right)
    net = mxops.nn.quantize(net, (left, right), verbose=False)
    to_onnx(net, net, dict.fromkeys(("right", "left"), SHAPES["data"]), path, data=(left, right))
    (found,) = run_onnx(path, left=DATA, right=OTHER / 50)
    assert decibels(found, net(left, right).asnumpy()) > 28


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (np.where(np.arange(48).reshape(-1, 1, 1, 1) == 5, np.nan, DATA), "sample 5 .* NaN"),
        (DATA[:, :2], "does not run on data"),
        ([], "data is empty"),
    ],
)
def test_bad_data(data, words, path):
    with pytest.raises(ValueError, match=words):
        exported(quantized(nets.inverted), path, data=data)
    assert not path.exists()


def test_data_for_a_float_model(path):
    with pytest.raises(ValueError, match=r"pass the net from mxops\.nn\.quantize"):
        exported(nets.block(conv(S.var("data"))), path, data=DATA)


def test_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mxops.save(quantized(nets.inverted), "net")
    np.save("samples", DATA)

    def command(flags):
        return cli.main(f"export net --input data:1,3,8,8 --out model.onnx {flags}".split())

    assert command("--to packed --data samples.npy") == command("--to onnx --std 1") == 1
    assert re.search(
        "--data is for --to onnx.*\n.*--data, which is missing", capsys.readouterr().err
    )
    assert command("--to onnx --data samples.npy") == 0
    assert "Closeness to the model" in capsys.readouterr().out
    assert kernels(tmp_path / "model.onnx")["QLinearConv"] == 5


def test_a_model_that_no_file_can_hold(path, monkeypatch):
    monkeypatch.setattr(builder, "MOST_BYTES", 1000)
    with pytest.raises(ValueError, match=r"at most 2 GB.* 1,792 bytes.* 'big_weight' has 1,728"):
        exported(nets.block(conv(S.var("data"), name="big")), path)
    assert not path.exists()


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_random_graphs_pass_the_verifier(seed, path):
    graph = random_graph(seed, size=12, unary=[*UNARY, *[convolution] * 6])
    shapes, data = {"data": SHAPE}, np.random.default_rng(seed).normal(size=(32, *SHAPE[1:]))
    net = mxops.nn.quantize(nets.block(graph, shapes), data, verbose=False)
    x, wanted = data.astype("float32"), net(mx.nd.array(data))
    for given, least in ((None, 38), (data, 25)):
        to_onnx(net, net, shapes, path, data=given)
        for found, exact in zip(run_onnx(path, data=x), wanted):
            assert decibels(found, exact.asnumpy()) > least


@pytest.mark.parametrize("activation", ["prelu", "leaky"])
def test_gains_of_both_signs(activation, path):
    def layer(x, name, shape, step):
        weight = mxops.fake_quantize(S.var(name, shape=shape), S.full((1,), 1 / 256), 8, True)
        return conv(mxops.fake_quantize(x, S.full((1,), step), 8, True), weight=weight)

    x = S.LeakyReLU(layer(S.var("data"), "first", (WIDTH, 3, 3, 3), 0.03), act_type=activation)
    x = S.broadcast_mul(x, S.var("gains", shape=(1, WIDTH, 1, 1)))
    gains = np.linspace(-1.5, 1.5, WIDTH).reshape(1, -1, 1, 1)
    net = nets.block(layer(x, "second", (WIDTH, WIDTH, 3, 3), 0.09), gains=gains)
    assert decibels(exported(net, path), predict(net)) > 50
    assert decibels(exported(net, path, data=DATA), predict(net)) > 28
    assert kernels(path)["QLinearConv"] == 2


def spelled_shuffle(x):
    tiles = x.reshape((0, -4, -1, 6, 0, 0)).reshape((0, 0, -4, 2, 3, 0, 0))
    return tiles.transpose((0, 1, 4, 2, 5, 3)).reshape((0, 0, -3, -3))


@pytest.mark.parametrize(
    "shuffle",
    [
        lambda x: mxops.pixel_shuffle(x, (2, 3)),
        lambda x: mxops.pixel_shuffle(x, (3, 2), order="DCR"),
        spelled_shuffle,
    ],
    ids=["CRD", "DCR", "spelled out"],
)
def test_gains_and_codes_pass_a_pixel_shuffle(shuffle, path):
    def encoded(x):
        return mxops.fake_quantize(x, S.full((1,), 0.03), 8, True)

    def layer(x, name, shape):
        weight = mxops.fake_quantize(S.var(name, shape=shape), S.full((1,), 1 / 256), 8, True)
        return S.Convolution(encoded(x), weight, kernel=(3, 3), num_filter=shape[0], no_bias=True)

    x = shuffle(S.relu(layer(S.var("data"), "first", (24, 3, 3, 3))))
    x = layer(S.broadcast_mul(x, S.var("gains", shape=(1, 4, 1, 1))), "second", (5, 4, 3, 3))
    net = nets.block(encoded(x), gains=np.linspace(0.5, 2, 4).reshape(1, -1, 1, 1))
    to_onnx(net, net, {"data": DATA[:1].shape}, path, dynamic_axes={"data": (2, 3)})
    other = np.ascontiguousarray(DATA[:2, :, 1:, 3:])
    assert decibels(run_onnx(path, data=other)[0], net(mx.nd.array(other)).asnumpy()) > 45
    assert kernels(path)["QLinearConv"] == 2
