"""Bad input is refused before any compute, in words that name the cause."""

import functools

import mxops
from mxops._core import registry

import mxnet as mx
import numpy as np
import pytest

import modes
from samples import Sample, each, each_table


@pytest.fixture(autouse=True)
def the_next_operator_runs():
    yield
    assert mxops.clip(mx.nd.array([-1, 2])).asnumpy().tolist() == [0, 1]


def custom(table, *inputs, **params):
    return mx.nd.Custom(*inputs, op_type=table.op_type, **params)


def infer(sample):
    graph = modes.symbol(sample)
    graph.infer_shape(**sample.shapes)
    graph.infer_type()


def good_inputs(table):
    return [modes.to_nd(x) for x in Sample.of(table, table.cases[0]).inputs]


@each(lambda table: table.bad)
def test_the_same_words_by_every_route(table, case, path):
    words = f"{table.op_type}: .*{case.words}"
    x = np.ones(case.shape, case.dtype)
    arrays = [x] * table.inputs
    if table.other_inputs:
        arrays[1:] = table.other_inputs(np.random.default_rng(0), x, **case.params)
    ndarrays = [
        mx.nd.ones(x.shape).astype(x.dtype) if all(case.shape) else modes.to_nd(x) for x in arrays
    ]
    for inputs in (arrays, ndarrays):
        with pytest.raises((ValueError, TypeError), match=words):
            table.function(*inputs, **case.params)
    with pytest.raises(mx.MXNetError, match=words):
        custom(table, *ndarrays, **case.params)
    with mx.np_shape(), pytest.raises(mx.MXNetError, match=words):
        infer(Sample(table, case, arrays, None))


@each_table
def test_unknown_parameter(table):
    params = {**table.cases[0].params, "factr": 2}
    with pytest.raises(mx.MXNetError, match=f"{table.op_type}: there is no parameter 'factr'"):
        custom(table, *good_inputs(table), **params)
    with pytest.raises(TypeError, match="factr"):
        table.block(**params)


@pytest.mark.parametrize(
    ("name", "missing"),
    [("pixel_shuffle", "factor"), ("space_to_batch", "block"), ("quantize_weight", "bits")],
)
def test_missing_parameter(name, missing):
    with pytest.raises(mx.MXNetError, match=f"{name}: the parameter {missing} is missing; it must"):
        mx.sym.Custom(mx.sym.var("x"), op_type=f"mxops_{name}")


def test_blocks_and_symbols_refuse_bad_parameters_at_once():
    for build in (mxops.nn.Upsample, functools.partial(mxops.upsample, mx.sym.var("x"))):
        with pytest.raises(ValueError, match="mxops_upsample: factor must be a positive integer"):
            build(0)


@each_table
def test_array_passed_by_keyword(table):
    by_keyword = dict(zip(registry.operators[table.op_type].arguments, good_inputs(table)))
    with pytest.raises(mx.MXNetError, match=f"{table.op_type}: pass arrays by position"):
        custom(table, **by_keyword, **table.cases[0].params)


@each_table
@pytest.mark.parametrize("extra", [-1, 1])
def test_wrong_number_of_inputs(table, extra):
    count = table.inputs + extra
    with pytest.raises(mx.MXNetError, match=f"expects {table.inputs} inputs, but got {count}"):
        custom(table, *good_inputs(table)[:1] * count, **table.cases[0].params)


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_sparse_storage(stype, path):
    sparse = mx.nd.ones((2, 3)).tostype(stype)
    words = rf"mxops_tanh: arrays must be dense, got sparse storage \({stype}\)"
    with pytest.raises(TypeError, match=words):
        mxops.tanh(sparse)
    with pytest.raises(mx.MXNetError, match=words):
        mx.nd.Custom(sparse, op_type="mxops_tanh")
    x = mx.nd.ones((2, 3))
    x.attach_grad()
    with mx.autograd.record():
        y = mxops.tanh(x)
    with pytest.raises(mx.MXNetError, match=words):
        y.backward(sparse)


@pytest.mark.parametrize(
    ("data", "error", "words"),
    [
        ([[1, 2], [3]], ValueError, "not be ragged"),
        ([1, "two"], ValueError, "must hold numbers"),
        ([1, None], TypeError, "got object"),
        ([1j], ValueError, "must hold numbers"),
        (np.ones(2, "complex64"), TypeError, "got complex64"),
        (np.ma.masked_less([1.0, 2.0], 2), TypeError, "masked array"),
        ("12", TypeError, "must be an NDArray, .* got str"),
        (None, TypeError, "got NoneType"),
        (mx.sym.Group([mx.sym.var("p"), mx.sym.var("q")]), ValueError, "one output, got 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_things_that_are_not_arrays(data, error, words):
    with pytest.raises(error, match=f"mxops_tanh: .*{words}"):
        mxops.tanh(data)


@pytest.mark.parametrize(
    ("b", "words"),
    [
        (mx.nd.ones((1, 3)), r"the same shape, got \(2, 3\) and \(1, 3\)"),
        (mx.nd.ones((2, 3), dtype="float64"), "one dtype, got float32 and float64"),
        (np.ones((2, 3), "float32"), "one kind, got NDArray and ndarray"),
    ],
    ids=["shape", "dtype", "kind"],
)
def test_inputs_that_do_not_match(b, words):
    with pytest.raises((ValueError, TypeError), match=f"mxops_cross: .*{words}"):
        mxops.cross(mx.nd.ones((2, 3)), b)


@pytest.mark.parametrize(
    "gradient", [mx.nd.ones(2), mx.nd.ones(4, dtype="float16")], ids=["size", "dtype"]
)
def test_incoming_gradient_that_does_not_fit(gradient, path):
    x = mx.nd.ones(4)
    x.attach_grad()
    with mx.autograd.record():
        y = mxops.tanh(x)
    with pytest.raises(mx.MXNetError):  # noqa: PT012 (either line may be the one)
        y.backward(gradient)
        mx.nd.waitall()


def test_bare_custom_on_an_empty_array_outside_numpy_mode():
    with pytest.raises(mx.MXNetError, match=r"mxops_tanh: an empty array needs .*np_shape"):
        mx.nd.Custom(mx.nd.array(np.zeros((0, 3))), op_type="mxops_tanh")


def test_a_nul_does_not_cut_a_parameter_short():
    with pytest.raises(ValueError, match="grad must be"):
        mxops.tanh(mx.nd.ones(1), grad="ste\0!")
