"""Export: every operator's cases both ways, and whole graphs."""

import json

import mxops
from mxops.export import to_builtin, to_onnx

import mxnet as mx
import numpy as np
import onnx
import pytest
from mxnet.gluon import nn

import modes
import user_operators  # noqa: F401
from cases.table import FLOATS, INF, NAN, Case
from deployments import onnx_operators, run_builtin, run_onnx
from samples import Sample, each

X = np.random.default_rng(0).normal(size=(3, 2, 6, 6)).astype("float32")


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model.onnx"


def exported(sample, model):
    """Two functions from inputs to the output."""
    graph = modes.symbol(sample)
    shapes = sample.shapes
    builtin = to_builtin(graph, shapes)
    assert builtin.list_arguments() == graph.list_arguments()
    assert builtin.list_outputs() == graph.list_outputs()
    to_onnx(graph, {}, shapes, model)
    return (
        lambda inputs: run_builtin(builtin, **dict(zip(shapes, inputs)))[0],
        lambda inputs: run_onnx(model, **dict(zip(shapes, inputs)))[0],
    )


@each(lambda table: table.cases)
def test_every_case_at_two_batch_sizes(table, case, model):
    is_vector_axis = table.name == "cross" and case.params.get("axis", -1) % len(case.shape) == 0
    larger = case if is_vector_axis else Case((3 * case.shape[0], *case.shape[1:]), **case.params)
    for dtype in table.dtypes:
        samples = [Sample.of(table, each_case, dtype) for each_case in (case, larger)]
        if dtype in FLOATS:
            for special in (NAN, -INF):
                samples.append(Sample.of(table, case, dtype))
                samples[-1].inputs[0].flat[-1] = special
        for run in exported(samples[0], model):
            for sample in samples:
                sample.check_output(run(sample.inputs))


@each(lambda table: [case for case in table.known if case.x.size < 100])
def test_known_values(table, case, model):
    sample = Sample(table, case, case.inputs, None)
    wanted = table.function(*case.inputs, **case.params)
    for run in exported(sample, model):
        found = run(case.inputs).reshape(wanted.shape)
        if table.ulps and case.x.dtype.kind == "f":
            np.testing.assert_allclose(found, wanted, table.ulps * np.finfo(wanted.dtype).eps)
        else:
            np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize(
    ("block", "operators"),
    [
        (mxops.nn.PixelShuffle(2), ["DepthToSpace"]),
        (mxops.nn.PixelShuffle(2, "DCR"), ["DepthToSpace"]),
        (mxops.nn.PixelUnshuffle(2, "DCR"), ["SpaceToDepth"]),
        (mxops.nn.Round(), ["Round"]),
        (mxops.nn.Tanh(), ["Tanh"]),
    ],
    ids=repr,
)
def test_onnx_own_operators(block, operators, model):
    to_onnx(block(mx.sym.var("x")), {}, {"x": (1, 8, 2, 2)}, model)
    assert onnx_operators(model) == operators


def test_probes_and_gradient_quantizers_vanish():
    graph = mxops.quantize_gradient(mxops.debug(mx.sym.var("x")), 2).exp()
    nodes = json.loads(to_builtin(graph, {"x": (1, 3)}).tojson())["nodes"]
    assert [node["op"] for node in nodes] == ["null", "exp"]


def gluon_model():
    shared = mxops.nn.QActivation(2)
    net = nn.HybridSequential()
    net.add(mxops.nn.QConv2D(8, 3, weight_bits=2, grad_bits=4), nn.BatchNorm(), shared)
    net.add(mxops.nn.PixelShuffle(2), nn.HybridLambda(lambda F, x: x.reshape((0, 0, -1))))
    net.add(mxops.nn.QConv1D(2, 3, per="filter"), mxops.nn.QDense(5), shared)
    mx.random.seed(0)
    net.initialize(mx.init.Xavier())
    wanted = net(mx.nd.array(X)).asnumpy()
    params = {name: p.data() for name, p in net.collect_params().items()}
    return net(mx.sym.var("data")), params, wanted


@pytest.mark.parametrize("prefixed", [False, True])
def test_a_whole_net_with_folded_weights(prefixed, model):
    graph, params, wanted = gluon_model()
    shapes = {"data": (1, *X.shape[1:])}
    builtin = to_builtin(graph, shapes)
    assert builtin.list_inputs() == graph.list_inputs()
    assert builtin.infer_shape(data=X.shape) == graph.infer_shape(data=X.shape)
    np.testing.assert_array_equal(run_builtin(builtin, data=X, **params)[0], wanted)

    if prefixed:
        params = {f"{'aux' if 'running' in k else 'arg'}:{k}": v for k, v in params.items()}
    to_onnx(graph, params, shapes, model)
    np.testing.assert_allclose(run_onnx(model, data=X)[0], wanted, atol=1e-6)
    saved = onnx.load(str(model)).graph
    assert [each.name for each in saved.input] == ["data"]
    assert not {"Tanh", "Abs"} & set(onnx_operators(model))
    weights = [onnx.numpy_helper.to_array(w) for w in saved.initializer if len(w.dims) == 4]
    assert [np.unique(w).size for w in weights] == [4]


def test_a_symbolic_classifier_with_labels_and_two_outputs(model):
    weight = mxops.quantize_weight(mx.sym.var("weight"), 2)
    features = mxops.channel_mean(mx.sym.BatchNorm(mx.sym.var("data"), name="norm"), name="mean")
    scores = mx.sym.FullyConnected(features, weight, no_bias=1, num_hidden=4)
    graph = mx.sym.Group([mx.sym.SoftmaxOutput(scores, name="softmax"), features])
    executor = graph.simple_bind(mx.cpu(), data=X.shape, grad_req="null")
    arrays = {**executor.arg_dict, **executor.aux_dict}
    for array in arrays.values():
        array[:] = np.random.default_rng(1).uniform(0.5, 2, array.shape)
    params = {k: v.copy() for k, v in arrays.items() if k not in ("data", "softmax_label")}
    wanted = [output.asnumpy() for output in executor.forward(data=X)]

    to_onnx(graph, params, {"data": X.shape}, model)
    builtin = to_builtin(graph, {"data": X.shape})
    assert builtin.infer_shape(data=(7, *X.shape[1:]))[1] == [(7, 4), (7, 2)]
    for outputs in (run_onnx(model, data=X), run_builtin(builtin, **arrays)):
        for found, one in zip(outputs, wanted):
            np.testing.assert_allclose(found, one, atol=1e-5)


def test_another_image_size_is_an_error_and_not_a_scramble():
    builtin = to_builtin(mxops.pixel_shuffle(mx.sym.var("x"), 2), {"x": (1, 4, 2, 6)})
    for shape in ((1, 4, 4, 6), (1, 4, 6, 2), (1, 4, 1, 6)):
        with pytest.raises(mx.MXNetError, match="x_must_have_its_exported_shape"):
            builtin.infer_shape(x=shape)


def test_dropout_scalars_and_an_input_without_a_batch_axis(model):
    x, gain = mx.sym.var("x"), mx.sym.var("gain")
    scaled = mx.sym.broadcast_mul(mx.sym.Dropout(x) / 4, gain)
    graph = 1 - mxops.pixel_unshuffle(scaled, 2) * 2
    shapes, inputs = {"x": (1, 2, 6, 6), "gain": (6,)}, {"x": X, "gain": X[0, 0, 0]}
    wanted = 1 - mxops.pixel_unshuffle(X / 4 * X[0, 0, 0], 2) * 2
    to_onnx(graph, {}, shapes, model)
    for (found,) in (run_onnx(model, **inputs), run_builtin(to_builtin(graph, shapes), **inputs)):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_graph_in_numpy_mode():
    with mx.np_shape():
        graph = mxops.amax(mxops.tanh(mx.sym.var("x").as_np_ndarray()))
        (found,) = run_builtin(to_builtin(graph, {"x": X.shape}), x=X)
    assert found.shape == ()
    assert found == pytest.approx(np.tanh(X.max()))


A, B = mx.sym.var("a"), mx.sym.var("b")
THEIRS = mx.sym.Custom(A, op_type="users_double", name="theirs")


@pytest.mark.parametrize(
    ("graph", "shapes", "words"),
    [
        (mxops.tanh(THEIRS), {"a": (1, 2)}, "node 'theirs' is the Custom operator 'users_double'"),
        (mx.sym.dot(mxops.tanh(A), B), {"a": (1, 2)}, "the shape of input 'b' is missing"),
        (mxops.tanh(A), {}, "the shape of input 'a' is missing"),
        (mxops.tanh(A), {"data": (1,)}, "the graph has no input 'data'"),
        (mxops.tanh(A), {"a": (0, 3)}, "the shape of input 'a' must be positive integers"),
        (mxops.pixel_shuffle(A, 2, name="up"), {"a": (1, 3, 2, 2)}, "up: .*divisible by 4"),
    ],
    ids=["foreign", "second shape", "no shapes", "wrong name", "zero", "misfit"],
)
def test_errors_name_the_node_or_input(graph, shapes, words, model):
    with pytest.raises(ValueError, match=words):
        to_builtin(graph, shapes)
    with pytest.raises(ValueError, match=words):
        to_onnx(graph, {}, shapes, model)
    assert not list(model.parent.iterdir())


def test_errors_of_onnx_alone(model):
    dense = mx.sym.FullyConnected(A, B, no_bias=True, num_hidden=3)
    for graph, params, words in (
        (mx.sym.rint(mxops.tanh(A), name="odd"), {}, "node 'odd': mx.onnx cannot convert rint"),
        (dense, {}, "lacks the parameter 'b'"),
        (dense, {"b": np.ones((3, 9), "float32")}, r"parameter 'b' has shape \(3, 9\)"),
    ):
        with pytest.raises(ValueError, match=words):
            to_onnx(graph, params, {"a": (1, 2)}, model)
