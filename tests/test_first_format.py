"""What the operators of packed format 1 must do, over their case table."""

from mxops._runtime import backend as backends

import mxnet as mx
import numpy as np
import pytest

from cases import first_format
from cases.first_format import CODES, LAST, PRODUCTS, SIGN, Encode, Layer, Weights, signed, unsigned
from cases.table import INF, NAN
from processes import run_code

EXAMPLES = [
    Layer((2, 32, 5, 5), 9, SIGN, SIGN),
    Layer((2, 8, 5, 5), 9, (4, "signed"), unsigned(4), residual_form=LAST),
    Encode((2, 21), coding=signed(3)),
    Weights((7, 5), (3, "odd")),
]
each_operator = pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: case.op_type)


def to_nd(arrays):
    return [mx.nd.array(array, dtype=array.dtype) for array in arrays]


def run(case, inputs, **changes):
    return mx.nd.Custom(*to_nd(inputs), op_type=case.op_type, **case.params | changes).asnumpy()


def assert_right(found, case, inputs):
    with np.errstate(invalid="ignore"):
        wanted = case.forward(*inputs)
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), case
    np.testing.assert_array_equal(found, wanted, repr(case))


def assert_right_everywhere(case, inputs, instruction_sets=None):
    wanted, arrays = case.forward(*inputs), to_nd(inputs)
    for instruction_set in instruction_sets or backends.instruction_sets():
        output = mx.nd.full(wanted.shape, 77, dtype=wanted.dtype)
        with backends.using(instruction_set):
            mx.nd.Custom(*arrays, op_type=case.op_type, out=output, **case.params)
        np.testing.assert_array_equal(output.asnumpy(), wanted, f"{instruction_set} {case}")


def graph_of(case):
    return mx.sym.Custom(mx.sym.var("data"), op_type=case.op_type, name="op", **case.params)


@pytest.mark.parametrize("name", ["CASES", "EVERY_CODING", "AROUND_THE_VECTOR_WIDTH", "LARGE"])
def test_every_instruction_set_gives_the_exact_bits(name):
    """The float cases are on a grid on which no sum rounds."""
    sets = backends.instruction_sets()
    for place, case in enumerate(getattr(first_format, name)):
        # The long lists are shared out, with a period that differs from theirs.
        own = (
            sets
            if name in ("CASES", "LARGE")
            else [sets[(place + place // 11) % len(sets)], sets[-1]]
        )
        assert_right_everywhere(case, case.inputs(), own)


def test_the_same_bytes_in_another_layer_are_other_weights():
    wide, deep = (
        Layer((1, 64), 4, (2, "signed"), SIGN, ()),
        Layer((1, 32), 4, (4, "signed"), SIGN, ()),
    )
    x, *params = wide.inputs()
    assert_right_everywhere(wide, [x, *params])
    assert_right_everywhere(deep, [x[:, :32], *params])


def test_many_threads_give_the_same_bits():
    code = """
        import mxops
        from test_first_format import assert_right, first_format, run
        for case in first_format.LARGE:
            assert_right(run(case, inputs := case.inputs()), case, inputs)
    """
    run_code(code, OMP_NUM_THREADS="3")


@pytest.mark.parametrize("weights", [(8, "odd"), (8, "signed"), (5, "odd"), (4, "odd"), SIGN])
@pytest.mark.parametrize("data", [unsigned(8), unsigned(6), unsigned(1)])
def test_the_largest_products_do_not_saturate(weights, data):
    case = Layer((1, 33024), 2, weights, data, ())
    x, stored, _ = case.inputs()
    for byte in (0, 255):
        inputs = [np.ones_like(x), np.full_like(stored, byte), np.float32([[1, 1], [0, 0]])]
        assert_right_everywhere(case, inputs)


@pytest.mark.parametrize("product", PRODUCTS[:4], ids=str)
@pytest.mark.parametrize("special", [NAN, INF, -INF])
def test_nan_takes_the_lowest_level_and_passes_through_a_residual(product, special):
    case = Layer((1, 32, 3, 3), 4, *product, residual_form=LAST, low=-1, high=1)
    x, _, _, residual = inputs = case.inputs()
    x.flat[::7] = residual.flat[::5] = special
    found = run(case, inputs)
    assert_right(found, case, inputs)
    assert np.isnan(found).sum() == np.isnan(residual).sum()
    np.testing.assert_array_equal(found, run(case, [np.nan_to_num(x, nan=-1e9), *inputs[1:]]))


@each_operator
@pytest.mark.parametrize("mode", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_a_block_sees_parameters_that_change(case, mode):
    (data, *params), graph = case.inputs(), graph_of(case)
    block = mx.gluon.SymbolBlock(graph, mx.sym.var("data", dtype=data.dtype))
    held = [block.params[name] for name in graph.list_arguments()[1:]]
    block.params.load_dict(
        {p.name: a for p, a in zip(held, to_nd(params))}, cast_dtype=True, dtype_source="saved"
    )
    block.hybridize(**mode)
    for _ in range(2):
        assert_right(block(*to_nd([data])).asnumpy(), case, [data, *params])
        params = [np.flip(array).copy() for array in params]
        for parameter, array in zip(held, to_nd(params)):
            parameter.data()[:] = array


@each_operator
def test_bind_infers_the_other_inputs(case, path):
    if mx.current_context().device_type == "gpu":
        with pytest.raises(mx.MXNetError, match="CPU"):
            run(case, case.inputs())
        return
    inputs, graph = case.inputs(), graph_of(case)
    types = {"data": inputs[0].dtype}
    executor = graph.simple_bind(mx.cpu(), "null", types, data=inputs[0].shape)
    (output,) = executor.forward(**dict(zip(graph.list_arguments(), to_nd(inputs))))
    assert_right(output.asnumpy(), case, inputs)


@each_operator
def test_a_backward_pass_is_refused(case):
    inputs = to_nd(case.inputs())
    inputs[-1].attach_grad()
    with mx.autograd.record():
        output = mx.nd.Custom(*inputs, op_type=case.op_type, **case.params)
    with pytest.raises(mx.MXNetError, match=f"{case.op_type}.*inference"):  # noqa: PT012
        output.backward()
        inputs[-1].grad.wait_to_read()


@each_operator
def test_another_version_is_refused_whatever_its_parameters(case):
    with pytest.raises(mx.MXNetError, match=r"version 2 of the packed layout.*reads version 1"):
        run(case, case.inputs(), version=2, novelty=1)


@each_operator
@pytest.mark.parametrize("change", [lambda a: a[:-1], lambda a: np.tile(a, 2), np.float64])
def test_parameters_of_another_length_or_type_are_refused(case, change):
    for place in range(not isinstance(case, Weights), len(case.inputs())):
        inputs = case.inputs()
        inputs[place] = change(inputs[place])
        with pytest.raises(mx.MXNetError, match=rf"{case.op_type}: \w+ must have (shape|dtype)"):
            run(case, inputs)


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        ("groups must divide", {"groups": 2}),
        ("must have one length", {"stride": (1,)}),
        ("up to two positive", {"kernel": (3, 3, 3)}),
        ("up to two positive", {"stride": (0, 1)}),
        ("too small for a window", {"dilate": (4, 1)}),
        ("too large", {"pad": (2**30, 2**30), "stride": (2**30, 2**30)}),
        ("1 to 8 bits", {"weight_coding": (9, "odd")}),
        ("odd only at 1 bit", {"data_coding": (2, "odd")}),
        ("a step, a gain", {"data_coding": (2, "signed", 0, 1)}),
        ("zero point", {"data_coding": (2, "signed", 1, 1, 1)}),
        ("zero point", {"data_coding": (2, "unsigned", 1, 1, 4)}),
        ("need float data", {"weight_coding": None}),
        ("depthwise", {"groups": 32, "filters": 32, "data_coding": None}),
        ("does not go with", {"output_form": CODES}),
        ("padding_level must be", {"padding_level": 2}),
        ("must have 32 channels", {"data_form": LAST}),
        ("must have rank 3", {"kernel": (9,), "stride": (1,), "dilate": (1,), "pad": (4,)}),
        ("wholly in its padding", first_format.pooling((2, 2), (2, 2), (2, 0))),
        ("an item for each axis", first_format.pooling((2,), (2,), (0,))),
        (
            "exceed 32 bits",
            {"channels": 3670, "weight_coding": (8, "odd"), "data_coding": unsigned(8)},
        ),
    ],
)
def test_bad_parameters(words, changes):
    with pytest.raises(mx.MXNetError, match=words):
        run(EXAMPLES[0], EXAMPLES[0].inputs(), **changes)


def test_an_empty_batch():
    case = EXAMPLES[0]
    x, *params = case.inputs()
    with mx.np_shape():
        assert run(case, [x[:0], *params]).shape == (0, 9, 5, 5)
