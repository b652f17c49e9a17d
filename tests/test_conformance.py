"""What every operator must do, run over all case tables."""

import functools
import inspect
import itertools

import mxops
from mxops._core import registry
from mxops._runtime import backend as backends

import mxnet as mx
import numpy as np
import pytest

import modes
from cases import TABLES, first_format
from cases.table import FLOATS, INF, LENGTHS, NAN, Case
from processes import run_code
from samples import Sample, distinct, each, each_table, quietly

FENCE = 77


def test_every_operator_has_a_table():
    registered = {op_type for op_type in registry.operators if op_type.startswith("mxops_")}
    tabled = {each.op_type for each in (*TABLES, *first_format.CASES)}
    assert registered - tabled == {"mxops_program"}  # It has test_engine.py.
    assert tabled <= registered


@each_table
def test_function_block_and_class_agree_on_parameters(table):
    prop = registry.operators[table.op_type]
    assert issubclass(prop, mx.operator.CustomOpProp)
    declared = {
        name: getattr(prop, name, inspect.Parameter.empty) for name in prop.parameter_kinds()
    }
    of_function = list(inspect.signature(table.function).parameters.values())[table.inputs :]
    assert {p.name: p.default for p in of_function} == {**declared, "name": None}
    of_block = inspect.signature(table.block).parameters.values()
    assert {p.name: p.default for p in of_block} == {**declared, "prefix": None, "params": None}


@each(lambda table: table.cases)
def test_every_dtype(table, case, family):
    for dtype in table.dtypes:
        Sample.of(table, case, dtype).check_on(family)


@each(lambda table: table.cases)
def test_every_dtype_inline(table, case, device):
    for dtype in table.dtypes:
        Sample.of(table, case, dtype).check(modes.inline)


@each(lambda table: table.known)
def test_known_values(table, case, backend):
    check_known(table, case, modes.function, case.gradient)


@each(lambda table: table.known)
def test_known_values_inline(table, case, device):
    # MXNet's own clip passes the gradient of a NaN, and on a GPU fusion loses the NaN itself.
    has_nan = any(np.isnan(x).any() for x in case.inputs)
    with mx.cpu() if has_nan else device:
        check_known(table, case, modes.inline, None if has_nan else case.gradient)


def check_known(table, case, run, gradient):
    dtype = case.x.dtype
    shape = table.function(*case.inputs, **case.params).shape
    output, gradients = run(Sample(table, case, case.inputs, np.ones(shape, dtype)))
    for found, wanted in ((output, case.output), (gradients[0], gradient)):
        if wanted is not None:
            wanted = np.broadcast_to(np.array(wanted, dtype), found.shape)
            if table.ulps and dtype.kind == "f":
                np.testing.assert_allclose(found, wanted, table.ulps * np.finfo(dtype).eps)
            else:
                np.testing.assert_array_equal(found, wanted)


@each(lambda table: [case for case in table.cases if table.is_derivative(**case.params)])
def test_gradient_is_the_derivative(table, case):
    """On one path. `test_every_dtype` holds them all to the same gradients."""
    random = np.random.default_rng(1)
    inputs = [random.normal(size=case.shape) for _ in range(table.inputs)]
    mxops.testing.check_gradients(table.block(**case.params), *inputs)


@each_table
@pytest.mark.parametrize("mode", modes.MODES)
def test_every_execution_mode(table, mode, path):
    Sample.of(table, table.cases[0]).check(modes.MODES[mode])


@each_table
def test_lengths_around_the_vector_width(table, path, family):
    dtypes = ("float32",) if path == backends.ND else (*FLOATS, "uint8")
    for dtype in set(dtypes) & set(table.dtypes):
        for length in LENGTHS:
            for case in table.of_length(length):
                Sample.of(table, case, dtype).check_on(family)


@each(lambda table: table.large)
def test_many_chunks(table, case, family):
    for dtype in {"float32", "float64", table.dtypes[-1]}:
        Sample.of(table, case, dtype).check_on(family)


@each(lambda table: table.empty)
def test_empty_arrays(table, case, path):
    sample = Sample.of(table, case)
    sample.check_output(table.function(*sample.inputs, **case.params))
    sample.check_output(table.function(*map(modes.to_nd, sample.inputs), **case.params).asnumpy())
    with mx.np_shape():
        sample.check(modes.function)


@each(lambda table: [Case((), **c.params) for c in table.of_length(1) if c.shape == (1,)])
def test_scalars(table, case, path):
    sample = Sample.of(table, case, seed=3)
    sample.check(modes.numpy_mode)
    sample.check_output(table.function(*map(mx.nd.array, sample.inputs), **case.params).asnumpy())
    sample.check_output(table.function(*(x[()] for x in sample.inputs), **case.params))


@each(lambda table: table.cases)
def test_nan_and_infinities(table, case, family):
    for dtype, special in itertools.product(FLOATS, (NAN, INF, -INF)):
        sample = Sample.of(table, case, dtype)
        sample.inputs[0].flat[sample.inputs[0].size // 2] = special
        inputs = list(map(modes.to_nd, sample.inputs))
        for (output,) in distinct(family, lambda x=inputs: [table.function(*x, **case.params)]):
            sample.check_output(output)


@each(lambda table: table.cases)
def test_nan_and_infinities_inline(table, case):
    for special in (NAN, INF, -INF):
        sample = Sample.of(table, case)
        sample.inputs[0].flat[sample.inputs[0].size // 2] = special
        with mx.cpu():  # A GPU fuses clip into code that loses a NaN.
            sample.check_output(modes.inline(sample)[0])


def fenced(array):
    """A copy that starts one element into a buffer, with a fence of known values on both sides."""
    buffer = modes.to_nd(np.pad(array.ravel(), (1, 70), constant_values=FENCE))
    return buffer, buffer[1 : 1 + array.size].reshape(array.shape or (1,))


def assert_fence_stands(buffer, size):
    assert (np.delete(buffer, np.s_[1 : 1 + size]) == FENCE).all()


def into_fenced_gradients(sample, inputs, request):
    buffers, gradients = zip(*(fenced(np.ones_like(x)) for x in sample.inputs))
    executor = modes.symbol(sample).bind(mx.current_context(), inputs, list(gradients), request)
    executor.forward(is_train=True)
    executor.backward(modes.to_nd(sample.gradient))
    return [executor.outputs[0], *buffers]


@each(lambda table: table.cases)
@pytest.mark.parametrize("request_", ["write", "add", "null"])
def test_gradient_requests_on_unaligned_slices(table, case, request_, family):
    for dtype in {"float16", "float32", "int8"} & set(table.dtypes):
        sample = Sample.of(table, case, dtype)
        inputs = [fenced(x)[1] for x in sample.inputs]
        run = functools.partial(into_fenced_gradients, sample, inputs, request_)
        for output, *buffers in distinct(family, run):
            sample.check_output(output)
            found = [b[1 : 1 + x.size].reshape(x.shape) for b, x in zip(buffers, inputs)]
            if request_ == "null":
                assert all((each == 1).all() for each in found)
            else:
                sample.check_gradients(found, added_to=int(request_ == "add"))
            for buffer, x in zip(buffers, inputs):
                assert_fence_stands(buffer, x.size)


@each(lambda table: table.cases)
def test_inline_adds_to_gradients(table, case, device):
    for dtype in FLOATS:
        sample = Sample.of(table, case, dtype)
        inputs = [modes.to_nd(x) for x in sample.inputs]
        gradients = [mx.nd.ones_like(x) for x in inputs]
        executor = modes.inlined_symbol(sample).bind(device, inputs, gradients, "add")
        executor.forward(is_train=True)
        executor.backward(modes.to_nd(sample.gradient))
        sample.check_gradients([gradient.asnumpy() for gradient in gradients], added_to=1)


@each_table
def test_gradients_accumulate_over_passes(table, path):
    sample = Sample.of(table, table.cases[0])
    inputs = [modes.to_nd(x) for x in sample.inputs]
    for x in inputs:
        x.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            output = table.function(*inputs, **sample.params)
        output.backward(modes.to_nd(sample.gradient))
    sample.check_gradients([x.grad.asnumpy() for x in inputs], times=2)


@each_table
def test_nine_consumers_of_one_tensor(table, path):
    sample = Sample.of(table, table.cases[0])
    inputs = [mx.sym.var(name) for name in modes.NAMES[: table.inputs]]
    total = mx.sym.add_n(*(table.function(*inputs, **sample.params) for _ in range(9)))
    sample.check_gradients(modes.simple_bind(sample, total)[1], times=9)


@each(lambda table: table.cases)
def test_output_given_by_the_caller(table, case, backend):
    sample = Sample.of(table, case)
    buffer, output = fenced(np.full(sample.gradient.shape, NAN, "float32"))
    mx.nd.Custom(*map(modes.to_nd, sample.inputs), op_type=table.op_type, out=output, **case.params)
    sample.check_output(output.asnumpy())
    assert_fence_stands(buffer.asnumpy(), output.size)


@each(lambda table: [table.cases[0], table.large[0]])
@pytest.mark.parametrize("shift", [0, 3])
def test_output_that_overlaps_the_input(table, case, shift, path):
    sample = Sample.of(table, case)
    first, *others = map(modes.to_nd, sample.inputs)
    buffer = mx.nd.zeros(max(first.size, shift + sample.gradient.size))
    buffer[: first.size] = first.reshape(-1)
    x = buffer[: first.size].reshape(first.shape)
    output = buffer[shift : shift + sample.gradient.size].reshape(sample.gradient.shape or (1,))
    mx.nd.Custom(x, *others, op_type=table.op_type, out=output, **case.params)
    sample.check_output(output.asnumpy())


@each_table
def test_numpy_arrays_and_lists(table, path):
    sample = Sample.of(table, table.cases[0], "float64")
    disguises = (
        np.asfortranarray,
        np.ndarray.tolist,
        lambda x: x.astype(">f8"),
        lambda x: np.flip(np.flip(x).copy()),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    )
    for disguise in disguises:
        output = table.function(*map(disguise, sample.inputs), **sample.params)
        assert type(output) is np.ndarray
        sample.check_output(output)


@each_table
def test_symbols_keep_their_kind_and_name(table):
    for kind in (mx.sym.var("x"), mx.sym.var("x").as_np_ndarray()):
        node = table.function(*[kind] * table.inputs, name="mine", **table.cases[0].params)
        assert type(node) is type(kind)
        assert node.list_outputs() == ["mine_output"]


@each(lambda table: table.cases)
def test_backward_keeps_data_only_if_the_gradient_depends_on_it(table, case):
    prop = registry.operators[table.op_type](**case.params)
    kept = prop.declare_backward_dependency(["g"], ["x"] * table.inputs, ["y"])
    sample = Sample.of(table, case, "float64")
    with_data, with_nan = (
        quietly(table.backward, sample.gradient, *inputs, **case.params)
        for inputs in (sample.inputs, [x * NAN for x in sample.inputs])
    )
    pairs = (with_data, with_nan) if table.inputs > 1 else ([with_data], [with_nan])
    arrays = table.inputs + (table.name == "amax")  # It keeps its output, to save a pass.
    assert (kept == ["g"]) == all(map(np.array_equal, *pairs))
    assert len(kept) in (1, 1 + arrays)


@pytest.mark.parametrize("chosen", ["kernels", "nd"])
def test_saved_graphs_run_in_a_new_process(chosen, tmp_path):
    for table in TABLES:
        inputs = [mx.sym.var(name) for name in modes.NAMES[: table.inputs]]
        with mx.AttrScope(ctx_group="here", lr_mult="0.5"):
            table.function(*inputs, **table.cases[0].params).save(str(tmp_path / table.name))
    code = """
        import sys, mxops, mxnet as mx, modes
        from samples import TABLES, Sample
        for table in TABLES:
            graph = mx.sym.load(f"{sys.argv[1]}/{table.name}")
            Sample.of(table, table.cases[0]).check(lambda s: modes.simple_bind(s, graph))
    """
    run_code(code, tmp_path, MXOPS_BACKEND=chosen)
