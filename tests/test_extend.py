"""Users' operators: values and gradients by every route, and what a slip is told."""

import json
import math
import operator
import pickle

import mxops
from mxops import extend
from mxops._runtime import backend as backends
from mxops.testing import check_operator
from mxops.testing._modes import imperative, to_nd

import mxnet as mx
import numpy as np
import pytest

from deployments import run_builtin
from formula_language import BROADCASTS, call, selected

RANDOM = np.random.default_rng(0)


@extend.elementwise("tests_swish")
def swish(x, beta, *, gain=1.0):
    """A docstring."""
    return gain * x * (beta * x).sigmoid()


def swish_in_numpy(x, beta, g, gain):
    x, beta, g = (each.astype(np.float64) for each in (x, beta, g))
    s = 1 / (1 + np.exp(-beta * x))
    slopes = gain * g * (s + beta * x * s * (1 - s)), gain * g * x * x * s * (1 - s)

    def summed(terms, like):
        padded = (1,) * (g.ndim - like.ndim) + like.shape
        return terms.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(like.shape)

    return gain * x * s, [summed(*pair) for pair in zip(slopes, (x, beta))]


def random_formula(random, depth):
    """A function of two arrays, NumPy's or a formula's, that stays moderate."""
    number = round(random.uniform(0.3, 2), 2)
    if depth == 0:
        place = random.integers(2)
        return lambda *inputs: inputs[place] * number
    a, b = random_formula(random, depth - 1), random_formula(random, depth - 1)
    steps = [
        *(lambda p, q, f=f: call(f, p) + q for f in ("tanh", "sigmoid", "softplus", "erf", "abs")),
        *(lambda p, q, f=f: call(f, call("tanh", p)) - q for f in ("exp", "expm1")),
        *(lambda p, q, f=f: call(f, abs(p) + number) * q for f in ("log", "log1p", "sqrt")),
        *(lambda p, q, f=f: call(f, p, q + 0.01) for f in ("maximum", "minimum")),
        *(lambda p, q, f=f: call(f, p) * q for f in ("floor", "round")),
        *(
            lambda p, q, f=f: call("choose", f(p, number), q, -p)
            for f in (operator.lt, operator.ge)
        ),
        lambda p, q: call("clip", p, -number, 1) * (number - q),
        lambda p, q: p / (q * q + number) + number / (1 + p**2),
        lambda p, q: (abs(p) + 0.5) ** call("tanh", q) + number ** call("tanh", p),
        lambda p, q: call("choose", p > 0, call("sqrt", p * p * p), q**3 / 8),
    ]
    step = steps[next(STEP_ORDER) % len(steps)]
    return lambda *inputs: step(a(*inputs), b(*inputs))


STEP_ORDER = iter(np.concatenate([RANDOM.permutation(20) for _ in range(3)]))
FORMULAS = [random_formula(RANDOM, depth) for depth in (1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 3)]


@pytest.mark.parametrize("formulas", [FORMULAS[::2], FORMULAS[1::2]], ids=["even", "odd"])
@pytest.mark.slow
def test_random_formulas_on_every_path(formulas):
    def bundle(x, y, which):
        with np.errstate(all="ignore"):
            return selected(which, [formula(x, y) for formula in formulas])

    function = extend.elementwise(f"tests_random{len(formulas)}")(bundle)
    random = np.random.default_rng(len(formulas))
    x, y = random.normal(size=(len(formulas), 3, 5)), random.normal(size=(3, 1))
    check_operator(function, bundle, x, y, np.arange(len(formulas)).reshape(-1, 1, 1) + 0.5)


@pytest.mark.parametrize("shapes", BROADCASTS, ids=str)
def test_inputs_broadcast(shapes, path):
    for dtype, tolerance in (("float16", 2e-3), ("float32", 2e-5), ("float64", 1e-13)):
        x, beta, g = (
            RANDOM.normal(size=s).astype(dtype) for s in (*shapes, np.broadcast_shapes(*shapes))
        )
        output, gradients = imperative(swish.block(gain=1.5), [x, beta], g)
        wanted, wanted_gradients = swish_in_numpy(x, beta, g, 1.5)
        for found, one in zip((output, *gradients), (wanted, *wanted_gradients)):
            assert (found.dtype, found.shape) == (np.dtype(dtype), one.shape)
            np.testing.assert_allclose(
                found, one, tolerance, tolerance * max(1, np.abs(one).max() / 10)
            )


def test_it_writes_only_what_is_asked_for(path):
    buffers = [mx.nd.ones(size + 40) for size in (21, 3)]
    targets = [b[1 : 1 + math.prod(s)].reshape(s) for b, s in zip(buffers, ((3, 7), (3, 1)))]
    x, beta, g = (RANDOM.normal(size=s).astype("float32") for s in ((3, 7), (3, 1), (3, 7)))
    wanted = swish_in_numpy(x, beta, g, 1)[1]
    graph = swish(mx.sym.var("x"), mx.sym.var("beta"))
    for place, requests in enumerate((["add", "null"], ["null", "add"])):
        executor = graph.bind(mx.current_context(), [to_nd(x), to_nd(beta)], targets, requests)
        executor.forward(is_train=True)
        executor.backward(to_nd(g))
        expected = np.pad(wanted[place].ravel(), (1, 39)) + 1
        np.testing.assert_allclose(buffers[place].asnumpy(), expected, atol=1e-5)


def test_it_pickles_by_name_as_a_function_does():
    assert pickle.loads(pickle.dumps(swish)) is swish


def test_every_kind_of_array_and_a_bare_node(path):
    wanted = 2 / (1 + math.exp(-3))
    x, beta = mx.nd.array([1]), mx.nd.array([3])
    results = [
        swish([1], 3, gain=2),
        swish(x, beta=beta, gain=2).asnumpy(),
        swish(x.as_np_ndarray(), beta.as_np_ndarray(), gain="2").asnumpy(),
        mx.nd.Custom(x, beta, op_type="tests_swish", gain=2).asnumpy(),
    ]
    np.testing.assert_allclose(results, [[wanted]] * 4, 1e-6)
    assert swish(np.ones((0, 3)), np.ones(3)).shape == (0, 3)
    (*_, node) = json.loads(swish(mx.sym.var("x"), mx.sym.var("b"), name="it").tojson())["nodes"]
    assert (node["name"], node["attrs"]) == ("it", {"op_type": "tests_swish", "gain": "1.0"})
    assert (swish.__doc__, repr(swish.block(gain=2))) == ("A docstring.", "Swish(gain=2)")


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: swish([1], [1], gain="os.system"), "gain must be a number, got 'os.system'"),
        (lambda: swish([1], [1], gian=2), "there is no parameter 'gian'; it takes gain"),
        (lambda: swish([1], [1], 2), "it takes the arrays x, beta and then keywords, got 3"),
        (lambda: swish(np.ones(2), np.ones(3)), r"shapes \(2,\) and \(3,\) do not broadcast"),
        (lambda: swish(*[np.ones(2, int)] * 2), "dtype must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls(use, words):
    with pytest.raises((TypeError, ValueError), match=f"tests_swish: {words}"):
        use()


@pytest.fixture
def without_compiling():
    with backends.using(backends.ND):
        yield


def test_a_stated_gradient():
    @extend.elementwise("tests_step")
    def step(x, bias, *, width=1.0, unused=0):
        return x + bias > 0

    @step.gradient
    def _(g, x, bias, *, width):
        inside = (abs(x + bias) < width).choose(g, 0)
        return inside, inside

    def gradient(g, x, bias):
        inside = g * (np.abs(x + bias) < 0.7)
        return inside, inside.sum(0)

    arguments = (
        step.block(width=0.7),
        lambda x, b: 1.0 * (x + b > 0),
        RANDOM.normal(size=(9, 2)),
        [0.1, -1],
    )
    check_operator(*arguments, gradient=gradient)
    assert (
        "Custom"
        not in mxops.inline(step(*map(mx.sym.var, "xb")), {"x": (3, 2), "b": (2,)}).tojson()
    )
    with pytest.raises(AssertionError, match=r"central differences give 0 .*pass gradient="):
        check_operator(*arguments)


@pytest.mark.usefixtures("without_compiling")
def test_a_gradient_that_is_not_linear_stays_a_custom_node():
    @extend.elementwise("tests_clipped_gradient")
    def clipped(x):
        return x

    clipped.gradient(lambda g, x: g.clip(-1, 1))
    assert "Custom" in mxops.inline(clipped(mx.sym.var("x")), {"x": (2,)}).tojson()
    check_operator(clipped, lambda x: x, [1, 2, 3, 4], gradient=lambda g, x: g.clip(-1, 1))


@pytest.mark.usefixtures("without_compiling")
def test_check_operator_says_where_it_differs():
    x = [[0.5, 1], [2, -3]]
    with pytest.raises(
        AssertionError, match=r"output, .* float16: element \(1, 1\) is 0, and should be -3"
    ):
        check_operator(mxops.nn.Clip(0, 2), lambda x: x, x)
    with pytest.raises(AssertionError, match=r"the gradient of input 0, on nd, cpu\(0\), as block"):
        check_operator(mxops.tanh, np.tanh, x, gradient=lambda g, x: g)
    with pytest.raises(AssertionError, match=r"in float64: element"):
        check_operator(mxops.tanh, lambda x: np.tanh(x) + 1e-9, x)
    check_operator(mxops.round, np.rint, x)


def test_defining_it_again_takes_effect_and_spares_older_nodes(path):
    x = mx.nd.array([3])
    first = extend.elementwise("tests_again")(lambda x: x * 2)
    older = first(mx.sym.var("x")).bind(x.context, [x])
    assert first(x).asscalar() == 6
    second = extend.elementwise("tests_again")(lambda x, y: x * y)
    assert second(x, x).asscalar() == mx.nd.Custom(x, x, op_type="tests_again").asscalar() == 9
    assert older.forward()[0].asscalar() == 6


def with_if(x):
    return x if x > 0 else 0


def with_numpy(x):
    return np.exp(x)


def with_math(x):
    return math.exp(x)


def with_mxnet(x):
    return mx.nd.exp(x)


def with_a_missing_method(x):
    return x.relu()


@pytest.mark.parametrize(
    ("formula", "advice"),
    [
        (with_if, r"\(x > 0\).choose\(a, b\)"),
        (with_numpy, r"x.exp\(\) for np.exp"),
        (with_math, r"x.exp\(\) for np.exp"),
        (with_mxnet, "MXNet's functions can't"),
        (with_a_missing_method, "has no relu; it has .*maximum"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_slip_is_an_error_at_the_definition_with_its_line(formula, advice):
    line = formula.__code__.co_firstlineno + 1
    with pytest.raises(
        TypeError, match=rf"tests_slip: .*test_extend.py, line {line} \(return .*{advice}"
    ):
        extend.elementwise("tests_slip")(formula)
    with pytest.raises(mx.MXNetError, match="Cannot find custom operator"):
        mx.sym.Custom(mx.sym.var("x"), op_type="tests_slip")


@pytest.mark.parametrize(
    ("op_type", "formula", "words"),
    [
        ("mxops_mine", lambda x: x, "kept for mxops' own"),
        ('a"; system("', lambda x: x, "an op_type is a name"),
        (
            "tests_slip",
            lambda x, gain=1: x,
            r"line \d+: name each array, and put the numbers after",
        ),
        ("tests_slip", lambda x, *, name=1: x, "can't be called name"),
        ("tests_slip", lambda x, *, mode="fast": x, "mode must be a number"),
        ("tests_slip", lambda x: None, r"line \d+: it must return an array or a number"),
        ("tests_slip", lambda x: x / x.sum(), "derive a class from extend.Operator"),
        ("tests_slip", lambda x, *, bits: x if x else bits, "no single truth value"),
        ("tests_slip", lambda x: x / abs(x).max(), "max is no function of one element"),
        ("tests_slip", lambda x: x / math.prod(x.shape), "can't depend on x.shape"),
        (with_if, None, "needs an op_type first"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_wrong_definitions(op_type, formula, words):
    with pytest.raises((TypeError, ValueError), match=words):
        extend.elementwise(op_type)(formula)


def test_a_wrong_number_of_gradients_leaves_the_operator_as_it_was():
    with pytest.raises(TypeError, match=r"line \d+: it returns 1 gradients; .* each of x, beta"):
        swish.gradient(lambda g, x, beta: g)
    assert swish([0.0], [1.0]) == 0


class Standardize(extend.Operator, op_type="tests_standardize"):
    axes: tuple[int, ...] = (1,)
    epsilon: float = 1e-5

    def formula(self, x, gain):
        centred = x - x.mean(self.axes)
        return gain * centred / ((centred * centred).mean(self.axes) + self.epsilon).sqrt()


class Maxout(extend.Operator, op_type="tests_maxout"):
    pieces: int

    def formula(self, x):
        batch, width = x.shape
        top = x.reshape((batch, width // self.pieces, self.pieces)).max(2).squeeze(2)
        return extend.concat([top.slice(1, 1, None), top.slice(1, 0, 1)], 1).transpose((1, 0))


def test_a_class_that_reduces():
    def reference(x, gain):
        return (
            gain * (x - x.mean((0, 2), keepdims=True)) / np.sqrt(x.var((0, 2), keepdims=True) + 0.5)
        )

    block = Standardize.block(axes=(0, 2), epsilon=0.5)
    check_operator(block, reference, RANDOM.normal(size=(2, 3, 4)), RANDOM.normal(size=(3, 1)))


def test_a_class_that_rearranges():
    def reference(x):
        return np.roll(x.reshape(len(x), -1, 2).max(2), -1, 1).T

    check_operator(lambda x: Maxout.apply(x, pieces=2), reference, RANDOM.normal(size=(2, 6)))
    x = RANDOM.normal(size=(5, 6)).astype("float32")
    exported = mxops.export.to_builtin(Maxout.apply(mx.sym.var("x"), pieces=2), {"x": (2, 6)})
    np.testing.assert_array_equal(run_builtin(exported, x=x)[0], reference(x))
    with pytest.raises(ValueError, match=r"tests_maxout: .*line \d+ \(top = .*cannot be reshaped"):
        Maxout.apply(x, pieces=4)


@pytest.mark.parametrize(
    "formula",
    [
        lambda self, x: x.sum(0) / x.shape[0],
        lambda self, x: x.slice(0, 0, x.shape[0] // 2 or 1),
        lambda self, x: x - x.mean(0) if x.shape[0] > 1 else x,
    ],
    ids=["count", "slice", "branch"],
)
def test_computing_with_a_free_extent_is_refused_in_an_export_and_not_inlined(formula):
    halved = type("Halved", (extend.Operator,), {"formula": formula}, op_type="tests_free_extent")
    with pytest.raises(ValueError, match="computes with an extent that has to stay free"):
        mxops.export.to_builtin(halved.apply(mx.sym.var("x")), {"x": (4, 3)})
    assert "Custom" in mxops.inline(halved.apply(mx.sym.var("x")), {"x": (4, 3)}).tojson()


def test_slips_in_a_class():
    with pytest.raises(TypeError, match=r"tests_slip: .*line \d+ .*no single truth value"):

        class Branching(extend.Operator, op_type="tests_slip"):
            def formula(self, x):
                return x if x.sum() > 0 else -x

    class Unnamed(Maxout):
        def formula(self, x):
            return x

    with pytest.raises(TypeError, match="Unnamed needs an op_type of its own"):
        Unnamed.apply([[1, 2]], pieces=2)
    total = type(
        "Total",
        (extend.Operator,),
        {"formula": lambda self, x: x.sum(1) + 5},
        op_type="tests_total",
    )
    with pytest.raises(mx.MXNetError, match="an input is empty, but the output is not"):
        total.apply(np.ones((2, 0)))


def test_a_cast_to_an_integer_has_no_gradient():
    class Truncated(extend.Operator, op_type="tests_truncated"):
        def formula(self, x):
            return (x * 3).cast(np.int32).cast(x.dtype) + x

    check_operator(Truncated.apply, lambda x: np.trunc(3 * x) + x, [0.1, 0.5, -1.2])
