"""Exports that could be silently wrong, or lose something, are right or refused."""

import re

import mxops
from mxops import cli
from mxops.export import fold, to_builtin, to_onnx, to_packed

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from deployments import run_builtin, run_onnx
from models import sequence
from processes import run_code
from random_graphs import SHAPE, convolution, random_parameters, unfused

S = mx.sym
DATA = S.var("data")
SHAPES = {"data": SHAPE}
X = np.random.default_rng(1).normal(size=SHAPE).astype("float32")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mxops._verify.costs, "TIMING_SECONDS", 0)


def command(*flags, prefix="net", shape=SHAPE):
    return cli.main(["export", prefix, "--input", f"data:{shape}", *flags])


def low_bit():
    step = S.exp(S.var("log_step", shape=(1,)))
    weight = mxops.quantize_weight(S.var("weight", shape=(4, 4, 3, 3)), 8)
    layer = convolution(mxops.fake_quantize(DATA, step / 9, 4), weight=weight, name="layer")
    graph = mxops.quantize_activation(S.BatchNorm(layer, name="norm"), 4)
    return graph, random_parameters(graph, **SHAPES)


class Difference(gluon.HybridBlock):
    def hybrid_forward(self, F, left, right):
        return left - 2 * right


def as_symbol_block(names):
    inputs = list(map(S.var, names))
    return gluon.SymbolBlock(Difference()(*inputs), inputs)


@pytest.mark.parametrize(
    ("block", "names"),
    [
        (as_symbol_block(["left", "right"]), ["left", "right"]),
        (Difference(), ["left", "right"]),
        (Difference(), ["data0", "data1"]),
    ],
    ids=["SymbolBlock", "arguments", "Gluon's names"],
)
def test_inputs_are_matched_by_name(block, names):
    shapes, inputs = dict.fromkeys(names[::-1], SHAPE), dict(zip(names, (X, X**2)))
    to_onnx(block, block, shapes, "model.onnx")
    for found in (
        run_onnx("model.onnx", **inputs),
        run_builtin(to_builtin(block, shapes), **inputs),
    ):
        np.testing.assert_allclose(found[0], X - 2 * X**2, atol=1e-5)


def test_other_names_go_by_position_unless_one_is_misplaced():
    block = as_symbol_block(["left", "right"])
    (found,) = run_builtin(to_builtin(block, {"b": SHAPE, "a": SHAPE}), b=X, a=X**2)
    np.testing.assert_allclose(found, X - 2 * X**2, atol=1e-5)
    for names in (["right", "other"], ["left"]):
        with pytest.raises(ValueError, match="the block's inputs are left, right"):
            to_builtin(block, dict.fromkeys(names, SHAPE))


def test_a_users_operator_with_a_name_of_bmxnet_stays_theirs(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import mxops\n"
        "class Mine(mxops.extend.Operator, op_type='tanh'):\n"
        "    def formula(self, x):\n"
        "        return x * 3\n"
    )
    graph = S.Custom(S.Custom(DATA, op_type="tanh"), op_type="around")
    mxops.save((graph, {}), "net")
    code = """
        import warnings, mxops.cli, mxnet as mx
        warnings.simplefilter("ignore")
        flags = "--input data:1,2 --to builtin --out plain.json --import mine.py"
        assert mxops.cli.main(["export", "net", *flags.split()]) == 0
        import mxops.compat
        x = mx.nd.array([[1, 2]])
        for y in (mx.sym.load("plain.json").eval(data=x)[0], mxops.load("net")(x)):
            assert y.asnumpy().tolist() == [[3, 6]]
    """
    run_code(code, cwd=tmp_path, MXOPS_BACKEND="nd")


@pytest.mark.parametrize("use_bias", [False, True])
@pytest.mark.parametrize("between", [nn.HybridLambda("identity"), nn.Flatten()], ids=["", "flat"])
def test_sums_that_are_exactly_at_a_threshold(use_bias, between):
    layer = mxops.nn.QConv2D(32, 3, use_bias=use_bias, bias_initializer="normal")
    net = sequence(mxops.nn.Sign(), layer, between, mxops.nn.Sign(), mxops.nn.QDense(10))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    x = mx.nd.random.normal(shape=(16, 32, 8, 8))
    wanted, arguments = net(x).asnumpy(), (net, net, {"data": x.shape})

    def packed():
        graph, params = to_packed(*arguments)
        return unfused(graph, data=x, **params)

    def in_onnx():
        to_onnx(*arguments, "model.onnx")
        return run_onnx("model.onnx", data=x.asnumpy())

    for export in (packed, in_onnx):
        try:
            np.testing.assert_allclose(export()[0], wanted, atol=1e-4)
        except ValueError as error:
            is_named = re.search(r"node 'sign\d+_fwd' .* exactly on a threshold", str(error))
            if use_bias or not is_named:
                raise


@pytest.mark.parametrize("has_fixed_batch", [False, True])
def test_such_sums_are_found_in_a_small_layer_too(has_fixed_batch):
    start = nn.HybridLambda(lambda F, x: x.reshape((1 if has_fixed_batch else 0, 8, 4, 4)))
    layer = mxops.nn.QConv2D(4, 3, use_bias=False)
    net = sequence(start, mxops.nn.Sign(), layer, mxops.nn.Sign(), nn.Dense(10))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    net(mx.nd.zeros((1, 8, 4, 4)))
    with pytest.raises(ValueError, match="exactly on a threshold"):
        to_packed(net, net, {"data": (1, 8, 4, 4)})


def test_nothing_to_pack_is_an_error():
    x, net = mx.nd.array(X), sequence(nn.Conv2D(16, 3), mxops.nn.QDense(4))
    net.initialize()
    net(x)
    for block in (net[0], mxops.inline(net, x)):
        with pytest.raises(ValueError, match=r"nothing to pack.*mxops\.nn\.quantize"):
            to_packed(block, block, SHAPES)


@pytest.mark.parametrize(
    ("name", "number"),
    [
        *((name, np.nan) for name in ("weight", "log_step", "norm_moving_var", "layer_bias")),
        ("weight", np.inf),
        ("log_step", -200),
        ("log_step", 200),
        ("norm_moving_var", -1),
    ],
)
def test_a_diverged_model_is_refused_by_the_parameters_name(name, number, capsys, tmp_path):
    graph, params = low_bit()
    params[name].reshape(-1)[0] = number
    mxops.save((graph, params), "net")
    for target in ("builtin", "onnx", "packed"):
        assert command("--to", target, "--out", "out", "--no-verify") == 1
        assert f"parameter {name!r}" in capsys.readouterr().err
    with pytest.raises(ValueError, match=name):
        fold(graph, params)
    assert not list(tmp_path.glob("out*"))


def test_a_mask_may_be_infinite():
    mask = S.var("mask", shape=(6,))
    scores = S.FullyConnected(DATA, S.ones((6, 6)), mask, num_hidden=6, flatten=False)
    graph = S.softmax(S.broadcast_add(scores, mask))
    params = {"mask": np.float32([0, 0, -np.inf, 0, 0, 0])}
    to_onnx(graph, params, SHAPES, "model.onnx")
    assert not run_onnx("model.onnx", data=X)[0][..., 2].any()


@pytest.mark.parametrize(
    ("flags", "victim"),
    [
        ("--to packed --out best", "best-symbol.json"),
        ("--to builtin --fold --out best", "best-symbol.json"),
        ("--to builtin --out best-symbol.json", "best-symbol.json"),
        ("--to onnx --out net-0005.params", "net-0005.params"),
        ("--to packed --out tuned", "tuned-0000.params"),
    ],
)
def test_only_what_an_export_wrote_is_replaced(flags, victim, tmp_path, capsys):
    model = low_bit()
    for prefix, epoch in (("net", 0), ("net", 5), ("best", 0)):
        mxops.save(model, prefix, epoch)
    assert command("--to=builtin", "--fold", "--out=tuned") == 0
    mx.nd.save("tuned-0000.params", model[1])
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert command(*flags.split()) == 1
    assert re.search(f"{victim} exists, and no export wrote it.*--force", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert command(*flags.split(), "--force") == 0
    assert (tmp_path / victim).read_bytes() != before[tmp_path / victim]
    assert command(*flags.split()) == 0


def test_force_does_not_replace_the_input(capsys):
    mxops.save(low_bit(), "net")
    assert command("--to=packed", "--out=net", "--force") == 1
    assert "would overwrite the input" in capsys.readouterr().err


def test_to_onnx_keeps_a_users_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="force=True"):
        to_onnx(-DATA, {}, SHAPES, "notes")
    assert (tmp_path / "notes").read_text() == "mine"


@pytest.mark.parametrize("out", ["models/", "models", "missing/", "."])
def test_a_folder_is_no_target(out, tmp_path, capsys):
    (tmp_path / "models").mkdir()
    mxops.save(low_bit(), "net")
    before = set(tmp_path.rglob("*"))
    for target in ("packed", "onnx"):
        assert command("--to", target, "--out", out) == 1
        assert "is a folder" in capsys.readouterr().err
    assert set(tmp_path.rglob("*")) == before


def test_the_functions_say_what_the_command_says(capsys):
    def printed():
        return re.sub(r"(?m)^(Wrote|Time:) .*\n|[\d.]+ ms", "", capsys.readouterr().out)

    mxops.save(model := low_bit(), "net")
    for target, function in {
        "packed": lambda **options: to_packed(*model, SHAPES, **options),
        "onnx": lambda **options: to_onnx(*model, SHAPES, "out", **options),
    }.items():
        assert command("--to", target, "--out", "out") == 0
        said = printed()
        assert "Verified" in said
        function()
        assert printed() == said
        function(verbose=False)
        assert not capsys.readouterr().out


def test_one_value_in_two_layouts():
    def weight(name, *shape):
        return mxops.quantize_weight(S.var(name, shape=shape), 2)

    def line(x, name):
        return S.Convolution(x, weight(name, 8, 8, 3), kernel=(3,), pad=(1,), num_filter=8)

    y = S.tanh(line(mxops.quantize_activation(DATA, 2), "a"))
    rows = S.FullyConnected(y, weight("c", 5, 8), num_hidden=5, flatten=False)
    graph = S.Group([line(y, "b"), rows])
    x, params = X.reshape(-1)[:128].reshape(2, 8, 8), random_parameters(graph, data=(2, 8, 8))
    packed, arrays = to_packed(graph, params, {"data": x.shape}, verify=False)
    for found, wanted in zip(unfused(packed, data=x, **arrays), unfused(graph, data=x, **params)):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_dense_layer_after_a_map_of_one_pixel_runs_again():
    layer = S.Convolution(DATA, kernel=(3, 3), num_filter=32, num_group=32, no_bias=True)
    graph, x = S.FullyConnected(S.BatchNorm(layer), num_hidden=8), np.resize(X, (2, 32, 3, 3))
    params = random_parameters(graph, data=x.shape)
    module = mx.mod.Module(to_builtin(graph, {"data": x.shape}), label_names=None)
    module.bind([("data", x.shape)], for_training=False)
    module.set_params(params, params, allow_extra=True)
    for each in (x, -x, x):
        (wanted,) = unfused(graph, data=each, **params)
        np.testing.assert_allclose(module.predict(mx.nd.array(each)).asnumpy(), wanted, atol=1e-5)


def test_a_fault_of_mxnet_is_not_blamed_on_the_export():
    window = {"kernel": (5, 5), "stride": (3, 1), "dilate": (2, 2), "pad": (4, 4)}
    graph = S.tanh(S.Convolution(DATA, num_filter=64, name="wide", **window))
    x = np.resize(X, (2, 1, 10, 7))
    params = random_parameters(graph, data=x.shape)
    wide = {name: array.astype("float64") for name, array in params.items()}
    (exact,) = graph.eval(data=mx.nd.array(x, dtype="float64"), **wide)
    if np.allclose(unfused(graph, data=x, **params)[0], exact.asnumpy(), atol=1e-4):
        pytest.skip("on this processor, oneDNN gets it right")
    with pytest.raises(ValueError, match="MXNet itself computes node 'wide'"):
        to_onnx(graph, params, {"data": x.shape}, "model.onnx")
