"""Whole graphs: random ones, any image size, labels, names, and what people pass."""

import os
import stat

import mxops
from mxops import cli
from mxops.export import fold, to_builtin, to_onnx

import mxnet as mx
import numpy as np
import onnx
import pytest
from mxnet.gluon import nn

from deployments import run_builtin, run_onnx
from models import sequence
from processes import run_code, succeed
from random_graphs import SHAPE, convolution, random_graph, random_parameters, unfused

S = mx.sym
DATA = S.var("data")
IMAGE_SIZE = {"data": (2, 3)}


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.onnx"


def normal(shape):
    return np.random.default_rng(1).normal(size=shape).astype("float32")


def assert_alike(found, wanted):
    assert [x.shape for x in found] == [x.shape for x in wanted]
    for one, other in zip(found, wanted):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


def check_both(graph, model, shapes, tried, dynamic_axes=None):
    """`run_builtin` binds as Module does."""
    params = random_parameters(graph, **shapes)
    plain = to_builtin(graph, shapes, dynamic_axes=dynamic_axes)
    assert (plain.list_inputs(), plain.list_outputs()) == (
        graph.list_inputs(),
        graph.list_outputs(),
    )
    to_onnx(graph, params, shapes, model, dynamic_axes=dynamic_axes)
    for other in tried:
        inputs = {name: normal(shape) for name, shape in other.items()}
        wanted = unfused(graph, **inputs, **params)
        assert_alike(run_builtin(plain, **inputs, **params), wanted)
        assert_alike(run_onnx(model, **inputs), wanted)


# In the last four, a bind fails on the stock graph itself.
@pytest.mark.parametrize("seed", [*range(20), 271, 312, 324, 397])
def test_random_graphs_at_another_size(seed, model):
    check_both(random_graph(seed), model, {"data": SHAPE}, [{"data": (1, 4, 5, 9)}], IMAGE_SIZE)


@pytest.mark.parametrize(
    "block",
    [
        mxops.nn.PixelShuffle(2),
        mxops.nn.PixelShuffle((2, 1), "DCR"),
        mxops.nn.PixelUnshuffle(2),
        mxops.nn.PixelUnshuffle(2, "DCR"),
        mxops.nn.SpaceToBatch(2, ((1, 1), (0, 2))),
        sequence(mxops.nn.SpaceToBatch(2), mxops.nn.BatchToSpace(2, ((1, 0), (0, 1)))),
        mxops.nn.Upsample(3),
        mxops.nn.ChannelMean(),
        mxops.nn.ChannelMean(broadcast=True),
        nn.HybridLambda(lambda F, x: mxops.amax(x, axis=(1, 2), broadcast=True)),
        nn.HybridLambda(lambda F, x: mxops.amax(x, axis=1) + mxops.norm(x, axis=1)),
        nn.HybridLambda(lambda F, x: mxops.norm(x, axis=(2, 3))),
        nn.HybridLambda(
            lambda F, x: mxops.cross(x.slice_axis(1, 0, 3), x.slice_axis(1, 1, 4), axis=1)
        ),
        nn.HybridLambda(lambda F, x: mxops.quantize_weight(mxops.round(mxops.sign(x) * x), 1)),
        nn.HybridLambda(lambda F, x: mxops.fake_quantize(x, F.ones(4) / 4, 3, True, axis=1)),
    ],
    ids=lambda block: block.name,
)
def test_our_operators_at_any_image_size(block, model):
    tried = [{"data": shape} for shape in ((1, 4, 2, 2), (3, 4, 10, 4))]
    check_both(block(DATA), model, {"data": (1, 4, 4, 6)}, tried, IMAGE_SIZE)


def test_one_free_axis_leaves_the_other_fixed(model):
    graph, shapes = mxops.pixel_unshuffle(DATA, 2), {"data": SHAPE}
    check_both(graph, model, shapes, [{"data": (1, 4, 6, 10)}], {"data": [-1]})
    with pytest.raises(mx.MXNetError, match="data_must_have_its_exported_shape"):
        to_builtin(graph, shapes, None, {"data": [3]}).infer_shape(data=(1, 4, 10, 6))


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        (IMAGE_SIZE, "cannot be free: .*scores"),
        ({"data": (4,)}, "dynamic axes of 'data' must be integers from -4 to 3"),
        ({"data": ("height",)}, "must be integers"),
        ({"image": (2,)}, "dynamic_axes names 'image', but the inputs are data"),
    ],
    ids=str,
)
def test_axes_that_cannot_be_free(axes, words, model):
    graph = S.FullyConnected(mxops.tanh(DATA), num_hidden=2, name="scores")
    with pytest.raises(ValueError, match=words):
        to_builtin(graph, {"data": SHAPE}, dynamic_axes=axes)
    with pytest.raises(ValueError, match=words):
        to_onnx(graph, random_parameters(graph, data=SHAPE), {"data": SHAPE}, model, None, axes)


def test_a_reshape_that_fixes_the_size(model):
    graph = S.reshape(mxops.tanh(DATA), (2, 144), name="rows")
    check_both(graph, model, {"data": SHAPE}, [{"data": SHAPE}])
    with pytest.raises(ValueError, match="cannot be free: node 'rows' cannot reshape"):
        to_onnx(graph, {}, {"data": SHAPE}, model, dynamic_axes=IMAGE_SIZE)
    with pytest.raises(ValueError, match="don't fit the graph: node 'rows' cannot reshape"):
        to_onnx(graph, {}, {"data": (4, 4, 6, 6)}, model)


def test_a_reshape_that_would_take_a_larger_image_for_more_images():
    graph = S.FullyConnected(S.reshape(DATA, (-1, 144), name="rows"), num_hidden=2)
    with pytest.raises(ValueError, match="cannot be free: node 'rows'"):
        to_builtin(graph, {"data": SHAPE}, dynamic_axes=IMAGE_SIZE)


@pytest.mark.parametrize(
    "graph",
    [
        S.LeakyReLU(DATA, act_type="prelu"),
        S.mean(DATA, axis=0, exclude=True),
        S.Deconvolution(DATA, kernel=(2, 2), num_filter=3),
        S.sum(DATA, axis=1, keepdims="true"),
        S.reverse(mxops.tanh(DATA), axis=1),
    ],
    ids=lambda graph: graph.name,
)
def test_what_mx_onnx_converts_wrongly(graph, model):
    check_both(graph, model, {"data": (2, 4, 4, 4)}, [{"data": (2, 4, 4, 4)}])


def test_softmax_output_is_over_all_axes_but_the_first(model):
    to_onnx(S.SoftmaxOutput(DATA), {}, {"data": SHAPE}, model)
    powers = np.exp(normal(SHAPE))
    wanted = powers / powers.sum(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(run_onnx(model, data=normal(SHAPE))[0], wanted, rtol=1e-5)


def test_the_work_grows_linearly_with_the_graph(model, monkeypatch):
    def nodes_loaded(depth):
        graph = DATA
        for layer in range(depth):
            weight = mxops.quantize_weight(S.var(f"w{layer}", shape=(4, 4, 3, 3)), 1 + layer % 2)
            graph = mxops.quantize_activation(S.BatchNorm(convolution(graph, weight=weight)), 2)
        loaded.clear()
        to_onnx(graph, random_parameters(graph, data=SHAPE), {"data": SHAPE}, model)
        return sum(text.count('"op"') for text in loaded)

    loaded, load = [], S.load_json
    monkeypatch.setattr(S, "load_json", lambda text: loaded.append(text) or load(text))
    assert 0 < nodes_loaded(32) < 5 * nodes_loaded(8)


@pytest.mark.parametrize("batches", [(3, 2), (2, 2)])
def test_one_tower_on_inputs_of_different_batch_sizes(batches, model):
    tower = nn.Dense(3, "tanh")
    a, b = tower(S.var("a")), tower(S.var("b"))
    shapes = {name: (batch, 8) for name, batch in zip("ab", batches)}
    graph = S.Group([a, b, S.concat(a, b, dim=0)])
    check_both(graph, model, shapes, [shapes, {"a": (1, 8), "b": (5, 8)}])


def test_outputs_that_are_inputs_constants_or_repeated(model):
    squashed, levels = mxops.tanh(DATA), mxops.quantize_weight(S.var("w", shape=(3, 2)), 2)
    graph = S.Group([squashed, DATA, squashed, levels])
    check_both(graph, model, {"data": SHAPE}, [{"data": SHAPE}])


def test_a_recurrent_net_whose_first_state_has_no_batch_size(model):
    steps = mx.gluon.rnn.LSTM(3, layout="NTC", input_size=5)(mxops.tanh(DATA))
    cell = mx.gluon.rnn.GRUCell(2, input_size=3)
    graph, _ = cell.unroll(4, steps, merge_outputs=True)
    check_both(graph, model, {"data": (2, 4, 5)}, [{"data": (3, 4, 5)}])


def test_a_scalar_in_numpy_mode(model):
    with mx.np_shape():
        to_onnx(mxops.amax(DATA.as_np_ndarray()), {}, {"data": SHAPE}, model)
    (found,) = run_onnx(model, data=normal(SHAPE))
    assert (found.shape, found) == ((), normal(SHAPE).max())


def test_a_net_in_float16_which_mxnet_cannot_run_on_a_cpu(model):
    net = sequence(nn.Conv2D(3, 3), nn.BatchNorm(), mxops.nn.Tanh(), nn.Dense(2))
    net.initialize(mx.init.Xavier())
    wanted = net(mx.nd.array(normal(SHAPE))).asnumpy()
    net.cast("float16")
    to_onnx(net, net, {"data": SHAPE}, model, {"data": "float16"})
    (found,) = run_onnx(model, data=normal(SHAPE).astype("float16"))
    np.testing.assert_allclose(found, wanted, atol=0.01)


def test_a_graph_built_after_amp_init(tmp_path):
    code = """
import mxops, mxnet as mx, numpy as np, onnxruntime
from mxnet.contrib import amp
amp.init()
data, x = mx.sym.var("data"), np.float32([[-1, 0.25, 2]])
clipped = mxops.clip(data)
(found,) = mxops.export.to_builtin(clipped, {"data": x.shape}).eval(data=mx.nd.array(x))
assert found.asnumpy().tolist() == [[0, 0.25, 1]]
dense = mx.sym.FullyConnected(data, mx.sym.var("w"), num_hidden=3, no_bias=True)
graph = mxops.clip(mx.sym.broadcast_add(dense, data))
mxops.export.to_onnx(graph, {"w": np.eye(3, dtype="float32")}, {"data": x.shape}, "m.onnx")
assert onnxruntime.InferenceSession("m.onnx").run(None, {"data": x})[0].tolist() == [[0, 0.5, 1]]
"""
    run_code(code, cwd=tmp_path)


def test_a_block_and_its_parameters_as_people_have_them(model):
    net = sequence(mxops.nn.QConv2D(4, 1, weight_bits=3), nn.BatchNorm(), nn.PReLU(in_channels=4))
    net.initialize()
    wanted = [net(mx.nd.array(normal(SHAPE))).asnumpy()]
    for sym, params in ((net(DATA), net.collect_params()), (net(DATA), net), (net, net)):
        to_onnx(sym, params, {"data": SHAPE}, model)
        assert_alike(run_onnx(model, data=normal(SHAPE)), wanted)
    plain, params = fold(to_builtin(net, {"data": SHAPE}), net)
    assert_alike(run_builtin(plain, data=normal(SHAPE), **params), wanted)
    with pytest.raises(TypeError, match="params must be a block or a dict"):
        to_onnx(net, [], {"data": SHAPE}, model)


def test_fold_computes_what_depends_on_parameters_alone():
    step = S.exp(S.var("log_step", shape=(1,)))
    weight = mxops.fake_quantize(S.var("weight", shape=(4, 4, 3, 3)) * 4, step, 2, True, name="q")
    layer = convolution(mxops.fake_quantize(DATA, step, 4), weight=weight, name="layer")
    graph = S.broadcast_add(layer, S.var("shift", shape=(1, 6)).tile((6, 1)))
    params = random_parameters(graph, data=SHAPE)
    folded, arrays = fold(graph, {f"arg:{name}": array for name, array in params.items()})
    assert set(arrays) == {"q_folded", f"{step.name}_folded", "layer_bias", "shift"}
    assert set(folded.list_inputs()) == {"data", *arrays}
    assert folded.list_outputs() == graph.list_outputs()
    x = normal(SHAPE)
    np.testing.assert_array_equal(
        unfused(folded, data=x, **arrays), unfused(graph, data=x, **params)
    )


def test_fold_leaves_what_is_random():
    weight = S.var("w", shape=(100,))
    folded, arrays = fold(weight + S.random.normal(shape=(100,)), {"w": np.zeros(100, "float32")})
    assert not np.array_equal(unfused(folded, **arrays), unfused(folded, **arrays))


def command(folder, graph, *flags, given="data:2,4,6,6", params=None):
    params = params or random_parameters(graph, data=SHAPE)
    states = {name: params.pop(name) for name in graph.list_auxiliary_states()}
    mx.model.save_checkpoint(str(folder / "net"), 0, graph, params, states)
    return ["export", str(folder / "net"), "--input", given, "--out", str(folder / "out"), *flags]


SCORES = S.FullyConnected(mxops.tanh(DATA), num_hidden=3)
TRUTH = S.var("truth")


@pytest.mark.parametrize("target", ["builtin", "onnx"])
@pytest.mark.parametrize(
    "graph",
    [
        S.SoftmaxOutput(SCORES, TRUTH),
        S.LinearRegressionOutput(SCORES, TRUTH.reshape((-1, 3)) / 255),
        S.Group([S.BlockGrad(SCORES), S.MakeLoss(S.square(SCORES - TRUTH))]),
    ],
    ids=["direct", "reshaped", "own loss"],
)
def test_a_variable_that_only_a_loss_reads_is_a_label(graph, target, tmp_path):
    params = random_parameters(SCORES, data=SHAPE)
    assert cli.main(command(tmp_path, graph, "--to", target, params=params)) == 0
    if target == "onnx":
        assert [each.name for each in onnx.load(str(tmp_path / "out")).graph.input] == ["data"]
    else:
        assert S.load(str(tmp_path / "out")).list_arguments() == graph.list_arguments()


def test_a_graph_whose_only_output_is_a_loss(tmp_path, capsys):
    graph, params = S.MakeLoss(S.square(SCORES - TRUTH)), random_parameters(SCORES, data=SHAPE)
    argv = command(tmp_path, graph, params=params)
    assert cli.main([*argv, "--to", "builtin"]) == 0
    assert cli.main([*argv, "--to", "onnx"]) == 1
    assert "'truth': an output needs it" in capsys.readouterr().err
    assert cli.main([*argv, "--to", "onnx", "--input", "truth:2,3"]) == 0


def test_the_command_folds_into_a_checkpoint_and_logs_nothing(tmp_path):
    weight = mxops.quantize_weight(S.var("weight", shape=(4, 4, 3, 3)), 2)
    graph = mxops.pixel_shuffle(S.BatchNorm(convolution(DATA, weight=weight)), 2)
    argv = command(tmp_path, graph, "--to", "builtin", "--fold", "--dynamic-axes", "data:2,3")
    saved = tmp_path / "net-symbol.json"
    saved.write_text(saved.read_text().replace("10901", "10500"))
    assert succeed("-m", "mxops", *argv).stderr == ""

    folded, arguments, states = mx.model.load_checkpoint(str(tmp_path / "out"), 0)
    assert "weight" not in arguments
    assert list(states) == graph.list_auxiliary_states()
    x = normal((1, 4, 3, 5))
    wanted = unfused(graph, data=x, **random_parameters(graph, data=SHAPE))
    assert_alike(run_builtin(folded, data=x, **arguments, **states), wanted)
    assert cli.main([*argv, "--out", str(tmp_path / "net")]) == 1


def test_a_link_is_written_through_and_a_mode_is_kept(tmp_path):
    real, link = tmp_path / "real", tmp_path / "out"
    real.touch(0o600)
    link.symlink_to("real")
    assert cli.main(command(tmp_path, convolution(DATA), "--to", "onnx")) == 0
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o600
    assert onnx.load(str(real)).graph.node


def test_a_failed_write_leaves_both_earlier_files(tmp_path, monkeypatch):
    argv = command(tmp_path, convolution(DATA), "--to", "builtin", "--fold", "--force")
    for name in ("out-symbol.json", "out-0000.params"):
        (tmp_path / name).write_text("earlier")
    before, calls = {path: path.read_bytes() for path in tmp_path.iterdir()}, []

    def fill_up(descriptor):
        calls.append(descriptor)
        if len(calls) == 2:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up)
    assert cli.main(argv) == 1
    assert len(calls) == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "graph",
    [
        S.broadcast_mul(convolution(DATA).mean(axis=(0, 2, 3)), S.var("gain", shape=(4,))),
        mxops.quantize_weight(DATA, 2) + mxops.quantize_weight(DATA, 2, per="filter"),
        S.Convolution(
            mxops.quantize_activation(
                S.var("w", shape=(1, 4, 6, 6)).pad("constant", (0,) * 4 + (1,) * 4), 2
            ),
            DATA,
            kernel=(6, 6),
            num_filter=2,
            no_bias=True,
        ),
    ],
    ids=["a gain on axis 0", "unlike quantizers on one grid", "a padded constant"],
)
def test_what_only_looks_like_a_pattern(graph, tmp_path):
    params = random_parameters(graph, data=SHAPE) or {"unused": mx.nd.ones(1)}
    assert cli.main(command(tmp_path, graph, "--to=builtin", "--fold", params=params)) == 0


def test_a_product_with_a_reciprocal_loads(model):
    class Swish(mxops.extend.Operator, op_type="exported_swish"):
        def formula(self, x):
            return 1.0 * x * x.sigmoid()

    x, inner = normal(SHAPE), mx.sym.negative(DATA)
    for swish in (Swish.apply(inner), (inner * 1) * (1 / (mx.sym.exp(-inner) + 1))):
        to_onnx(swish + 2, {}, {"data": SHAPE}, model)
        assert_alike(run_onnx(model, data=x), [2 - x / (1 + np.exp(x))])


def test_a_block_with_nested_outputs(model):
    net, x = nn.HybridLambda(lambda F, x: (-x, [x * 2, x + 1])), normal(SHAPE)
    to_onnx(net, net, {"data": SHAPE}, model)
    assert_alike(run_onnx(model, data=x), [-x, x * 2, x + 1])


@pytest.mark.parametrize("shapes", [SHAPE, [SHAPE]])
def test_shapes_without_names_are_refused(shapes, model):
    for sym in (nn.Flatten(), -DATA):
        with pytest.raises(TypeError, match="input_shapes must be like"):
            to_onnx(sym, {}, shapes, model)
