"""`mxops.inline` on whole nets. The conformance suite has it for each operator."""

import cProfile
import json
import pstats

import mxops
from mxops._runtime import backend
from mxops.testing._modes import imperative

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn

import user_operators


def random_array(*shape, dtype="float32", ctx=None):
    return mx.nd.array(np.random.default_rng(shape).normal(size=shape), ctx, dtype)


class TwoTowers(nn.HybridBlock):
    def __init__(self):
        super().__init__()
        self.tower = nn.HybridSequential()
        self.tower.add(mxops.nn.QConv2D(8, 3, padding=1, weight_bits=2), nn.BatchNorm())
        self.tower.add(mxops.nn.Tanh(), mxops.nn.PixelShuffle(2))
        self.head = mxops.nn.QDense(3, weight_bits=1)

    def hybrid_forward(self, F, image, pair):
        features = self.tower(image)
        pooled = mxops.channel_mean(features) + mxops.amax(
            pair[0] * pair[1], 1, keepdims=True
        ).tile((1, 2))
        return self.head(pooled), [mxops.channel_mean(features, broadcast=True), features]


def outputs_and_gradients(run, net, image, *pair):
    inputs = [x.copy() for x in (image, *pair)]
    for x in inputs:
        x.attach_grad()
    net.collect_params().zero_grad()
    with mx.autograd.record():
        scores, maps = run(inputs[0], inputs[1:])
    outputs = [scores, *maps]
    mx.autograd.backward(
        outputs, [random_array(*y.shape, dtype=y.dtype, ctx=y.ctx) for y in outputs]
    )
    weights = [p.grad(image.ctx) for p in net.collect_params().values() if p.grad_req != "null"]
    return [each.asnumpy() for each in (*outputs, *(x.grad for x in inputs), *weights)]


@pytest.mark.parametrize("request_", ["write", "add"])
def test_several_inputs_outputs_devices_and_sizes(request_):
    devices = [mx.cpu(0), mx.cpu(1)]
    net = TwoTowers()
    net.initialize(mx.init.Xavier(), devices)
    net.collect_params(".*(weight|bias|gamma|beta)").setattr("grad_req", request_)
    fast = mxops.inline(net, random_array(1, 2, 4, 4), [random_array(1, 5), random_array(1, 5)])
    assert list(fast.collect_params().values()) == list(net.collect_params().values())
    for device, (batch, *size) in zip(devices, [(3, 4, 4), (2, 7, 5)]):
        inputs = [
            random_array(*shape, ctx=device)
            for shape in ((batch, 2, *size), (batch, 5), (batch, 5))
        ]
        before = net.tower[1].running_mean.data(device).asnumpy()
        found = outputs_and_gradients(fast, net, *inputs)
        assert (net.tower[1].running_mean.data(device).asnumpy() != before).all()
        for got, wanted in zip(found, outputs_and_gradients(net, net, *inputs)):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_float16():
    net = nn.HybridSequential()
    net.add(mxops.nn.QuantizeWeight(2), nn.PReLU(), mxops.nn.QActivation(3))
    net.initialize()
    net.cast("float16")
    x = random_array(4, 9, dtype="float16")
    x.attach_grad()
    results = []
    for run in (net, mxops.inline(net, x)):
        with mx.autograd.record():
            y = run(x)
        y.backward()
        assert y.dtype == np.float16
        results.append([each.asnumpy() for each in (y, x.grad, net[1].alpha.grad())])
    for wanted, found in zip(*results):
        np.testing.assert_allclose(found, wanted, rtol=2e-3)


def test_operators_without_a_stock_form_stay():
    x = mx.sym.var("x")
    graph = mxops.tanh(user_operators.double(mxops.quantize_gradient(mxops.debug(x), 4)))
    nodes = json.loads(mxops.inline(mxops.quantize_gradient(graph, 32), {"x": (1, 3)}).tojson())[
        "nodes"
    ]
    kept = [node["attrs"]["op_type"] for node in nodes if node["op"] == "Custom"]
    assert kept == ["mxops_debug", "mxops_quantize_gradient", "users_double"]


def test_a_symbol_keeps_its_names_and_devices():
    with mx.AttrScope(ctx_group="there"):
        weight = mxops.quantize_weight(mx.sym.var("w"), 2, name="low")
    graph = mx.sym.FullyConnected(mx.sym.var("x"), weight, num_hidden=2, name="fc")
    inlined = mxops.inline(graph, {"x": (1, 3)})
    assert inlined.list_arguments() == graph.list_arguments()
    assert inlined.infer_shape(x=(5, 3)) == graph.infer_shape(x=(5, 3))
    groups = [
        a.get("__ctx_group__") for name, a in inlined.attr_dict().items() if name.startswith("low")
    ]
    assert set(groups) == {"there"}


def test_numpy_mode_and_an_imported_net(tmp_path):
    x = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
    net = nn.HybridSequential()
    net.add(mxops.nn.QDense(5, weight_bits=2), mxops.nn.Tanh(), mxops.nn.Amax())
    net.initialize()
    net.hybridize()
    wanted = net(mx.nd.array(x)).asnumpy()
    net.export(str(tmp_path / "net"))
    files = [str(tmp_path / name) for name in ("net-symbol.json", "net-0000.params")]
    imported = mx.gluon.SymbolBlock.imports(files[0], "data", files[1])
    found = mxops.inline(imported, mx.nd.array(x))(mx.nd.array(x))
    np.testing.assert_allclose(found.asnumpy(), wanted, 1e-5)
    with mx.np_shape(), mx.util.np_array():
        net = nn.HybridSequential()
        net.add(mxops.nn.QDense(5, weight_bits=2), mxops.nn.Amax(), mxops.nn.Tanh())
        net.initialize()
        found = mxops.inline(net, mx.np.array(x))(mx.np.array(x))
        assert (type(found), found.shape) == (mx.np.ndarray, ())
        np.testing.assert_allclose(found.asnumpy(), net(mx.np.array(x)).asnumpy(), 1e-5)


def test_it_saves_what_the_net_loads(tmp_path):
    net, other = (mxops.nn.QDense(2, in_units=3) for _ in "12")
    net.initialize()
    mxops.inline(net, mx.nd.ones((1, 3))).save_parameters(str(tmp_path / "weights"))
    other.load_parameters(str(tmp_path / "weights"))
    np.testing.assert_array_equal(other.weight.data().asnumpy(), net.weight.data().asnumpy())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((nn.Sequential(), mx.nd.ones(1)), "a HybridBlock or a Symbol, got Sequential"),
        ((mxops.nn.Tanh(),), "needs example inputs"),
        ((mxops.nn.Tanh(), (1, 3)), "needs example inputs"),
        ((mxops.nn.Tanh(), np.ones(3)), "needs example inputs"),
        ((mx.sym.var("x"), (1, 3)), "input shapes by name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_arguments(arguments, words):
    with pytest.raises(TypeError, match=words):
        mxops.inline(*arguments)


def test_another_dtype_is_refused_or_still_quantized():
    x = mx.nd.array([[0.1, 0.4, 0.6, 0.9]])
    with pytest.raises(TypeError, match=r"inlined for \['float32'\], got \['float64'\]"):
        mxops.inline(mxops.nn.QActivation(2), x)(x.astype("float64"))
    graph = mxops.inline(mxops.quantize_activation(mx.sym.var("x"), 2), {"x": x.shape})
    for dtype in ("float16", "float64"):
        (found,) = graph.eval(x=x.astype(dtype))
        np.testing.assert_allclose(found.asnumpy(), [[0, 1 / 3, 2 / 3, 1]], 1e-6)


@mxops.extend.elementwise("tests_larger")
def larger(x, floor):
    return x.maximum(floor)


@pytest.mark.parametrize(
    ("examples", "shapes"),
    [
        ([(2, 3, 1, 1), (3, 1, 1)], [(2, 3, 4, 4), (3, 1, 1)]),
        ([(1, 3), (1, 3)], [(5, 3), (1, 3)]),
        ([(4, 3), (4, 3)], [(4, 3), (4, 1)]),
    ],
    ids=str,
)
def test_inputs_that_broadcast_unlike_the_examples(examples, shapes):
    x, floor = (
        np.random.default_rng(i).normal(size=s).astype("float32") for i, s in enumerate(shapes)
    )
    fast = mxops.inline(larger.block(), *map(mx.nd.ones, examples))
    try:
        found, (of_x, of_floor) = imperative(fast, [x, floor], np.ones_like(x))
    except mx.MXNetError:
        assert examples[0] == examples[1]  # Then it may refuse them.
    else:
        np.testing.assert_array_equal(found, np.maximum(x, floor))
        np.testing.assert_array_equal(of_x, x > floor)
        assert of_floor.sum() == (x < floor).sum()


@mxops.extend.elementwise("tests_gate")
def gate(x, s):
    return x * s.sigmoid()


@mxops.extend.elementwise("tests_stated_gate")
def stated_gate(x, s):
    return (s > 0).choose(x, x * s)


@stated_gate.gradient
def _(g, x, s):
    return g, g * x


@mxops.extend.elementwise("tests_first")
def first(x, ignored):
    return x * 2


class Gate(mxops.extend.Operator, op_type="tests_gate_class"):
    def formula(self, x, s):
        return x * s.sigmoid()


def assert_runs_alike(fast, net, *shapes):
    inputs = [random_array(*shape).asnumpy() + place for place, shape in enumerate(shapes)]
    incoming = random_array(*np.broadcast_shapes(*shapes)).asnumpy()
    (found, gradients), (wanted, exact) = (imperative(f, inputs, incoming) for f in (fast, net))
    for got, right in zip([found, *gradients], [wanted, *exact]):
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-5)
        assert got.shape == right.shape


GATES = pytest.mark.parametrize(
    "make",
    [gate.block, stated_gate.block, first.block, Gate.block],
    ids=["derived", "stated", "ignoring", "class"],
)


@GATES
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_gate_per_channel_at_any_size(make, batch, size):
    examples = (batch, 4, size, size), (batch, 4, 1, 1)
    for order in (slice(None), slice(None, None, -1)):
        with backend.using(backend.ND):  # No kernels to compile.
            fast = mxops.inline(make(), *map(mx.nd.ones, examples[order]))
            for shapes in (examples, ((3, 4, 5, 6), (3, 4, 1, 1)), ((3, 4, 5, 6), (1, 4, 1, 1))):
                assert_runs_alike(fast, make(), *shapes[order])


@GATES
def test_a_gate_from_the_maps_own_mean_inlined_on_1x1(make):
    block = make()
    net = nn.HybridLambda(lambda F, x: block(x, x.mean((2, 3), keepdims=True)))
    with backend.using(backend.ND):
        assert_runs_alike(mxops.inline(net, mx.nd.ones((1, 4, 1, 1))), net, (3, 4, 5, 6))


def test_an_ignored_input_of_an_unforeseen_shape_is_refused():
    with backend.using(backend.ND):
        fast = mxops.inline(first.block(prefix="mine_"), mx.nd.ones((4, 3)), mx.nd.ones((4, 3)))
    with pytest.raises(mx.MXNetError, match="Error in operator mine_"):
        fast(mx.nd.ones((4, 1)), mx.nd.ones((4, 3)))


def test_many_clips_of_one_array_add_their_gradients():
    x = mx.sym.var("x")
    graph = mx.sym.add_n(*(mxops.clip(x, 0, top) for top in range(1, 11)))
    executor = mxops.inline(graph, {"x": (3,)}).simple_bind(mx.cpu(), x=(3,))
    executor.forward(is_train=True, x=np.float32([0.5, 4.5, 20]))
    executor.backward(mx.nd.ones(3))
    assert executor.grad_dict["x"].asnumpy().tolist() == [10, 6, 0]


def test_a_dead_filters_tiny_step_gets_a_finite_gradient():
    net = mxops.nn.LearnedQuantizer(4, signed=True, axis=0)
    net.initialize()
    net.set_step([0.25, 1e-25])
    weights = np.float32([[0.3, -0.6], [3e-25, 0]])
    found, (gradient,) = imperative(mxops.inline(net, mx.nd.array(weights)), [weights], weights + 1)
    np.testing.assert_allclose(found, [[0.25, -0.5], [3e-25, 0]], rtol=1e-6, atol=1e-18)
    np.testing.assert_allclose(gradient, weights + 1, rtol=1e-6)
    wanted = [1.3 * (0.25 - 0.3) + 0.4 * (-0.5 + 0.6), 0]
    np.testing.assert_allclose(net.log_step.grad().asnumpy(), wanted, atol=1e-6)


def test_learned_steps_on_maps_that_were_1x1_in_the_example():
    net = mxops.nn.LearnedQuantizer(4)
    net.initialize()
    fast, x = mxops.inline(net, random_array(1, 2, 1, 1)), random_array(3, 2, 4, 5)
    np.testing.assert_array_equal(fast(x).asnumpy(), net(x).asnumpy())


def test_a_slope_that_overflows_outside_a_clip_stays_out():
    capped = mxops.extend.elementwise("tests_capped")(lambda x: x.exp().clip(0, 10))
    x = np.float32([0, 100])
    fast = mxops.inline(capped.block(), mx.nd.array(x))
    assert imperative(fast, [x], np.ones_like(x))[1][0].tolist() == [1, 0]


def test_the_work_of_inlining_is_linear_in_the_depth():
    def calls(depth):
        x = mx.sym.var("x")
        for _ in range(depth):
            x = x + mxops.nn.QDense(3, weight_bits=2, input_quantizer=mxops.nn.LearnedQuantizer(4))(
                x
            )
        with cProfile.Profile() as profile:
            mxops.inline(x, {"x": (1, 3)})
        return pstats.Stats(profile).total_calls

    assert calls(20) < 4.2 * calls(5)
