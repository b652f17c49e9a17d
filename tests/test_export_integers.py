"""Low-bit layers in ONNX: what is stored as integers, and what ONNX Runtime runs on them."""

import mxops
from mxops.export import to_onnx

import mxnet as mx
import numpy as np
import onnx
import onnxruntime
import pytest

from deployments import onnx_operators, run_onnx, session
from integer_nets import kernels
from random_graphs import random_parameters, unfused

S = mx.sym
SHAPE = (8, 8, 8, 8)
X = np.random.default_rng(2).normal(size=SHAPE).astype("float32")


def step(size, count=1):
    return S.full((count,), size) * S.arange(4, 4 + count) / (4 + count)


def learned(weight_bits, input_bits, signed=False):
    return (
        lambda w, count: mxops.fake_quantize(
            w, step(0.5 / 2**weight_bits, count), weight_bits, True, 0
        ),
        lambda x: mxops.fake_quantize(
            x if signed else S.relu(x), step(3.1 / 2**input_bits), input_bits, signed
        ),
    )


def dorefa(weight_bits, input_bits, per="tensor"):
    return (
        lambda w, _: mxops.quantize_weight(w, weight_bits, per),
        lambda x: mxops.quantize_activation(x, input_bits),
    )


def net(on_weights, on_inputs):
    x = S.var("data")
    for name in ("first", "second"):
        weight = on_weights(S.var(name, shape=(8, 8, 3, 3)), 8)
        x = S.Convolution(on_inputs(x), weight, kernel=(3, 3), pad=(1, 1), num_filter=8)
        x = S.BatchNorm(x, fix_gamma=False)
    pooled = S.Pooling(on_inputs(x), kernel=(2, 2), stride=(2, 2))
    return S.FullyConnected(
        pooled.flatten(), on_weights(S.var("last", shape=(5, 128)), 5), num_hidden=5
    )


def check_values(graph, params, path):
    """A sample in which a value flipped at a threshold is off by a little."""
    (wanted,), (found,) = unfused(graph, data=X, **params), run_onnx(path, data=X)
    errors = np.abs(found - wanted).max(axis=1) / np.abs(wanted).max()
    assert np.ptp(wanted, axis=0).min() > 0
    assert np.median(errors) < 2e-3
    assert errors.max() < 0.05


@pytest.mark.parametrize(
    ("quantizers", "products"),
    [
        pytest.param(learned(8, 8), 2, id="learned W8A8"),
        pytest.param(learned(4, 4), 1, id="learned W4A4"),
        pytest.param(learned(1, 3, signed=True), 1, id="learned W1A3 signed"),
        pytest.param(learned(8, 8, signed=True), 2, id="learned W8A8 signed"),
        pytest.param(dorefa(2, 2), 1, id="W2A2"),
        pytest.param(dorefa(1, 2, "filter"), 1, id="W1A2"),
        pytest.param(dorefa(8, 8), 0, id="weights beyond int8"),
        pytest.param(dorefa(4, 12), 0, id="12-bit inputs"),
        pytest.param((lambda w, _: mxops.sign(w), mxops.sign), 0, id="sign"),
    ],
)
def test_weights_are_bytes_and_batch_norm_is_folded(quantizers, products, tmp_path):
    """On integers, the dense layer takes one product, or one for each half of 8-bit weights."""
    graph, path = net(*quantizers), tmp_path / "model.onnx"
    params = random_parameters(graph, data=SHAPE)
    params.update((name, 4 * array) for name, array in params.items() if name.endswith("var"))
    to_onnx(graph, params, {"data": SHAPE}, path)
    check_values(graph, params, path)
    stored = map(onnx.numpy_helper.to_array, onnx.load(str(path)).graph.initializer)
    assert [array.itemsize for array in stored if array.size > 16] == [1, 1, 1]
    assert "BatchNormalization" not in onnx_operators(path)

    run = kernels(path)
    assert run["QLinearConv"] == (2 if products else 0)
    assert run["MatMulIntegerToFloat"] + run["MatMulInteger"] == products


def test_a_dense_layer_is_exact_without_vnni(tmp_path):
    on_weights, on_inputs = learned(8, 8)
    weight = on_weights(S.var("weight", shape=(5, 64)), 5)
    graph = S.FullyConnected(on_inputs(S.var("data")), weight, num_hidden=5, no_bias=True)
    x, params = np.full((2, 64), 9, "float32"), {"weight": np.ones((5, 64), "float32")}
    path = tmp_path / "model.onnx"
    to_onnx(graph, params, {"data": x.shape}, path)
    found = onnxruntime.InferenceSession(str(path)).run(None, {"data": x})
    np.testing.assert_allclose(found, unfused(graph, data=x, **params), rtol=1e-6)
    # Where this processor has VNNI, only the weights that it multiplies by show it.
    assert kernels(path)["MatMulInteger"] == 2
    run = onnx.load(str(path.with_suffix(".optimized"))).graph.initializer
    halves = (array for array in map(onnx.numpy_helper.to_array, run) if array.size >= 5 * 64)
    assert sorted(half.max() for half in halves) == [63, 64]


def test_weights_with_a_zero_point(tmp_path):
    on_inputs = learned(4, 4)[1]
    graph = net(lambda w, _: mxops.fake_quantize(w, step(0.04), 4, zero_point=5), on_inputs)
    params, path = random_parameters(graph, data=SHAPE), tmp_path / "model.onnx"
    to_onnx(graph, params, {"data": SHAPE}, path)
    check_values(graph, params, path)
    assert kernels(path)["QLinearConv"] == 2


def with_own_zeros(x):
    lows = S.var("lows", shape=(1, 8, 1, 1))
    levels = mxops.fake_quantize_channels(x, step(0.2), lows, 4)
    weights = learned(4, 4)[0](S.var("weight", shape=(8, 8, 3, 3)), 8)
    return S.Convolution(levels, weights, kernel=(3, 3), pad=(1, 1), num_filter=8)


def test_a_zero_point_for_each_channel(tmp_path):
    graph, path = with_own_zeros(with_own_zeros(S.var("data"))), tmp_path / "model.onnx"
    graph = mxops.fake_quantize(graph, step(0.05), 8, signed=True)
    params = random_parameters(graph, data=SHAPE)
    params["lows"] = -mx.nd.array([0, 15, 3, 8, 1, 14, 7, 7]).reshape((1, 8, 1, 1))
    to_onnx(graph, params, {"data": SHAPE}, path)
    check_values(graph, params, path)
    assert kernels(path)["QLinearConv"] == 1


@pytest.mark.parametrize("zero", [-1, 0.5, 16])
def test_a_zero_point_that_is_no_code(zero, tmp_path):
    graph = with_own_zeros(S.var("data"))
    params = random_parameters(graph, data=SHAPE) | {"lows": mx.nd.full((1, 8, 1, 1), -zero)}
    with pytest.raises(ValueError, match="whole numbers from -15 to 0"):
        to_onnx(graph, params, {"data": SHAPE}, tmp_path / "model.onnx")


def test_filters_that_training_switched_off(tmp_path):
    graph, path = net(*learned(8, 8)), tmp_path / "model.onnx"
    params = random_parameters(graph, data=SHAPE)
    for name in params:
        if name.endswith("gamma"):
            params[name][:3] = mx.nd.array([0, 1e-12, -1e-7])
    params["first"][4] = 0
    to_onnx(graph, params, {"data": SHAPE}, path)
    check_values(graph, params, path)


def test_onnx_runtime_does_not_round_the_weights_of_a_float_layer(tmp_path):
    on_weights, on_inputs = learned(4, 8)
    options = {"kernel": (1, 1), "num_filter": 8}
    levels = on_inputs(S.var("data"))
    low_bit = S.Convolution(levels, on_weights(S.var("a", shape=(8, 8, 1, 1)), 8), **options)
    pooled = S.Pooling(levels, kernel=(3, 3), pad=(1, 1))
    in_float = on_inputs(S.Convolution(pooled, **options))
    graph = low_bit + S.Convolution(
        in_float, on_weights(S.var("b", shape=(8, 8, 1, 1)), 8), **options
    )
    to_onnx(graph, random_parameters(graph, data=SHAPE), {"data": SHAPE}, tmp_path / "model.onnx")
    session(tmp_path / "model.onnx", optimized=tmp_path / "optimized.onnx")
    assert "QLinearConv" not in onnx_operators(tmp_path / "optimized.onnx")


def test_a_transposed_convolution_keeps_its_steps_on_axis_0(tmp_path):
    on_weights, on_inputs = learned(4, 4)
    weight = on_weights(S.var("weight", shape=(8, 3, 2, 2)), 8)
    layer = S.Deconvolution(on_inputs(S.var("data")), weight, kernel=(2, 2), num_filter=3)
    graph, path = S.BatchNorm(layer, fix_gamma=False).flatten(), tmp_path / "model.onnx"
    params = random_parameters(graph, data=SHAPE)
    to_onnx(graph, params, {"data": SHAPE}, path)
    (wanted,), (found,) = unfused(graph, data=X, **params), run_onnx(path, data=X)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_the_table_of_an_embedding(tmp_path):
    table = mxops.quantize_weight(S.var("table", shape=(9, 4)), 3, "filter")
    graph, path = S.Embedding(S.var("data"), table, 9, 4), tmp_path / "model.onnx"
    params = random_parameters(graph, data=SHAPE)
    to_onnx(graph, params, {"data": SHAPE}, path)
    stored = map(onnx.numpy_helper.to_array, onnx.load(str(path)).graph.initializer)
    assert [array.dtype for array in stored if array.size == 36] == ["int8"]
    np.testing.assert_allclose(run_onnx(path, data=X), unfused(graph, data=X, **params), atol=1e-6)


@pytest.mark.parametrize(
    ("bits", "stored", "run"),
    [
        (8, (3, 3, 3, 3), (16, 8, 3, 3)),
        (4, (21, 5, 3, 1), (24, 8, 3, 1)),
        (4, (5, 6, 3), (16, 8, 3)),
        (4, (3, 5, 1, 1), (3, 5, 1, 1)),
    ],
)
def test_a_window_runs_with_the_counts_that_the_quick_kernel_takes(bits, stored, run, tmp_path):
    (on_weights, on_inputs), (filters, channels, *kernel) = learned(bits, 8, signed=True), stored
    weight = on_weights(S.var("weight", shape=stored), filters)
    layer = S.Convolution(on_inputs(S.var("data")), weight, kernel=kernel, num_filter=filters)
    graph, path = on_inputs(layer), tmp_path / "model.onnx"
    x = np.resize(X, (2, channels, *[6] * len(kernel)))
    params = random_parameters(graph, data=x.shape)
    to_onnx(graph, params, {"data": x.shape}, path)
    (wanted,), (found,) = unfused(graph, data=x, **params), run_onnx(path, data=x)
    assert np.mean(np.abs(found - wanted) > 1e-6) < 0.03
    assert kernels(path)["QLinearConv"] == 1
    for file, shape in {path: stored, path.with_suffix(".optimized"): run}.items():
        assert shape in [tuple(each.dims) for each in onnx.load(str(file)).graph.initializer]


def gained_layer(x, name, channels, kernel=1):
    on_weights, on_inputs = learned(8, 8, signed=True)
    gains = S.var(f"{name}_gains", shape=(1, channels, 1, 1))
    weight = on_weights(S.var(name, shape=(8, channels, kernel, kernel)), 8)
    levels = on_inputs(S.broadcast_mul(x, gains))
    return S.Convolution(levels, weight, kernel=(kernel,) * 2, pad=(kernel // 2,) * 2, num_filter=8)


def export_with_gains(graph, path):
    params = random_parameters(graph, data=SHAPE)
    params.update((name, array.abs() + 0.5) for name, array in params.items() if "gains" in name)
    to_onnx(graph, params, {"data": SHAPE}, path)
    check_values(graph, params, path)


def test_a_gain_passes_a_dropout_into_the_layers_before_it(tmp_path):
    x, path = S.var("data"), tmp_path / "model.onnx"
    fire = S.concat(S.relu(gained_layer(x, "a", 8)), S.relu(gained_layer(x, "b", 8, 3)))
    export_with_gains(gained_layer(S.Dropout(fire), "c", 16).flatten(), path)
    assert kernels(path)["QLinearConv"] == 2


def test_branches_that_stay_floats_are_joined_as_bytes(tmp_path):
    x, path = S.var("data"), tmp_path / "model.onnx"
    first = S.concat(x, x + gained_layer(x, "a", 8, 3))
    second = S.concat(first, S.relu(x + gained_layer(first, "b", 16)))
    export_with_gains(gained_layer(second, "c", 24).flatten(), path)
    graph = onnx.shape_inference.infer_shapes(onnx.load(str(path))).graph
    types = {each.name: each.type.tensor_type.elem_type for each in graph.value_info}
    joined = [(len(n.input), types[n.output[0]]) for n in graph.node if n.op_type == "Concat"]
    assert joined == [(2, onnx.TensorProto.UINT8), (3, onnx.TensorProto.UINT8)]
