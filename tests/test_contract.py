"""What an operator class may say about itself, and what follows from it."""

import ast

import mxops
from mxops._core import Launch, Operator, Spec, registry
from mxops._core.operator import MAX_INPUTS
from mxops._runtime import backend as backends
from mxops._runtime.calling import apply
from mxops.ops.tanh import TanhProp

import mxnet as mx
import numpy as np
import pytest

import modes
from processes import ROOT


class MixProp(Operator, op_type="tests_mix"):
    """A float32 matrix, times a float64 gain per column, plus a float16 shift per row."""

    arguments = ("data", "gain", "shift")
    keeps_shape = True

    def infer(self, x, gain, shift):
        rows, columns = x.shape or (-1, -1)
        return [
            Spec(x.shape, "float32"),
            Spec((columns,), "float64"),
            Spec((rows, 1), "float16"),
        ], Spec(x.shape, "float32")

    def formula(self, x, gain, shift):
        return (x.cast("float64") * gain).tanh() + shift.cast("float64")


class MaskProp(Operator, op_type="tests_mask"):
    arguments = ("data", "mask")
    constants = ("mask",)

    def infer(self, x, mask):
        return [x, Spec(x.shape, "uint8")], x

    def formula(self, x, mask):
        return x * mask.cast(x.dtype)


class Mix(mx.gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        deferred = {"allow_deferred_init": True, "init": mx.init.Uniform(1)}
        self.gain = self.params.get("gain", shape=(0,), dtype="float64", **deferred)
        self.shift = self.params.get("shift", shape=(0, 0), dtype="float16", **deferred)

    def hybrid_forward(self, F, x, gain, shift):
        return apply(MixProp, x, gain, shift, name="mix")


X, G = np.random.default_rng(0).normal(size=(2, 4, 3)).astype("float32")


@pytest.mark.parametrize("how", ["imperative", "hybridized", "static", "inline"])
def test_three_inputs_with_deferred_shapes(how, path):
    net, x = Mix(), modes.to_nd(X)
    net.initialize()
    net.hybridize(how != "imperative", static_alloc=how == "static", inline_limit=0)
    run = mxops.inline(net, x) if how == "inline" else net
    x.attach_grad()
    with mx.autograd.record():
        y = run(x)
    y.backward(modes.to_nd(G))

    gain, shift = net.gain.data().asnumpy(), net.shift.data().asnumpy()
    assert (gain.shape, shift.shape) == ((3,), (4, 1))
    squashed = np.tanh(X * gain)
    inner = G * (1 - squashed**2)
    for found, wanted, dtype in (
        (y, squashed + shift, "float32"),
        (x.grad, inner * gain, "float32"),
        (net.gain.grad(), (inner * X).sum(0), "float64"),
        (net.shift.grad(), G.astype(float).sum(1, keepdims=True), "float16"),
    ):
        assert found.dtype == np.dtype(dtype)
        np.testing.assert_allclose(found.asnumpy(), wanted, 64 * np.finfo(dtype).resolution / 10)


def test_shapes_and_dtypes_are_inferred_from_the_output_too():
    mixed = apply(MixProp, *map(mx.sym.var, "xab"), name=None)
    graph = mx.sym.elemwise_add(mixed, mx.sym.var("y"))
    assert graph.infer_shape(y=(4, 3))[0] == [(4, 3), (3,), (4, 1), (4, 3)]
    assert graph.infer_type()[0] == [np.float32, np.float64, np.float16, np.float32]
    masked = mx.sym.elemwise_add(
        apply(MaskProp, *map(mx.sym.var, "xm"), name=None), mx.sym.var("y")
    )
    assert masked.infer_type(y="float64")[0] == [np.float64, np.uint8, np.float64]


def test_a_misfit_names_the_input():
    gain, shift = np.ones(3), np.ones((4, 1), "float16")
    with pytest.raises(ValueError, match=r"tests_mix: gain must have shape \(3,\), got \(2,\)"):
        apply(MixProp, X, gain[:2], shift, name=None)
    with pytest.raises(TypeError, match="tests_mix: shift must have dtype float16, got float32"):
        apply(MixProp, *map(modes.to_nd, (X, gain, X[:, :1])), name=None)


def test_an_input_without_a_gradient_gets_zeros(path):
    inputs = [modes.to_nd(X), modes.to_nd((X > 0).astype("uint8"))]
    gradients = [mx.nd.ones_like(x) for x in inputs]
    graph = apply(MaskProp, *map(mx.sym.var, "xm"), name=None)
    executor = graph.bind(mx.current_context(), inputs, gradients)
    executor.forward(is_train=True)
    executor.backward(modes.to_nd(G))
    np.testing.assert_array_equal(gradients[0].asnumpy(), G * (X > 0))
    assert not gradients[1].asnumpy().any()


@pytest.mark.parametrize("wanted", ["x", "step"])
def test_one_of_two_gradients_from_a_shared_pass(wanted, backend):
    arrays = {"x": mx.nd.array([0.2, 5]), "step": mx.nd.array([0.5])}
    arrays[wanted].attach_grad()
    with mx.autograd.record():
        y = mxops.fake_quantize(*arrays.values(), 2)
    y.backward()
    np.testing.assert_allclose(arrays[wanted].grad.asnumpy(), [1, 0] if wanted == "x" else [2.6])


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"arguments": tuple(f"x{i}" for i in range(MAX_INPUTS + 1))}, "1 to 16 inputs, got 17"),
        ({"arguments": ("a", "a")}, "names of their own"),
        ({"saves": ("weight",)}, "'weight' is none of the inputs"),
        ({}, r"needs a method formula\("),
    ],
    ids=["count", "names", "saves", "formula"],
)
def test_a_wrong_class_is_refused_where_it_is_defined(body, words):
    with pytest.raises(TypeError, match=f"tests_wrong: .*{words}"):
        type("Wrong", (Operator,), body, op_type="tests_wrong")
    assert "tests_wrong" not in registry.operators


def test_as_many_inputs_as_the_limit(path):
    class WeightedSum(Operator, op_type="tests_weighted_sum"):
        arguments = tuple(f"x{i}" for i in range(MAX_INPUTS))

        def formula(self, *inputs):
            return sum(i * x for i, x in enumerate(inputs))

    inputs = [mx.nd.ones(2) for _ in range(MAX_INPUTS)]
    for x in inputs:
        x.attach_grad()
    with mx.autograd.record():
        y = apply(WeightedSum, *inputs, name=None)
    y.backward()
    assert y.asnumpy().tolist() == [120, 120]
    assert [x.grad[0].asscalar() for x in inputs] == list(range(MAX_INPUTS))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"size": 2, "low": 0, "top": 1},
            "takes size, low, high, but its launch gives size, low, top",
        ),
        ({"size": 2.5, "low": 0, "high": 1}, "the argument size of the kernel clip_forward"),
    ],
    ids=["name", "kind"],
)
def test_kernel_arguments_are_checked_by_name(arguments, words):
    class Careless(Operator, op_type="tests_careless"):
        for_inference_only = True

        def forward_kernel(self, x):
            return Launch("clip_forward", arguments)

    with backends.using(backends.instruction_sets()[-1]), pytest.raises(mx.MXNetError, match=words):
        apply(Careless, mx.nd.ones(2), name=None)


def test_the_contract_imports_nothing_of_the_runtime():
    for path in (ROOT / "mxops" / "_core").rglob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        modules += [
            name.name for node in nodes if isinstance(node, ast.Import) for name in node.names
        ]
        assert all(m.startswith("mxops._core") for m in modules if m.startswith("mxops")), path


def test_a_class_also_works_through_mxnets_own_registration():
    mx.operator.register("tests_stock_tanh")(TanhProp)
    x = modes.to_nd(X)
    x.attach_grad()
    with mx.autograd.record():
        y = mx.nd.Custom(x, op_type="tests_stock_tanh")
    y.backward()
    np.testing.assert_allclose(y.asnumpy(), np.tanh(X), 1e-6)
    np.testing.assert_allclose(x.grad.asnumpy(), 1 - np.tanh(X) ** 2, atol=1e-6)
