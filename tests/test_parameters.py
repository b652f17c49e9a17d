"""Parameters arrive as strings. They are parsed, and never evaluated."""

import ast
import contextlib
import json

import mxops
from mxops._core import literals, registry

import mxnet as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

SPELLINGS = [
    ("upsample", "factor", (2,), [2, "2", "(2,)", "[2]", " 2 ", "2L", "2.0", np.int64(2)]),
    (
        "upsample",
        "factor",
        (2, 3),
        [
            (2, 3),
            "(2,3)",
            [2, 3],
            "(2L, 3L)",
            "[2 3]",
            np.array([2, 3]),
            range(2, 4),
            (np.int8(2), 3),
        ],
    ),
    ("amax", "keepdims", True, [True, "true", "True", 1, "1", np.True_]),
    ("amax", "keepdims", False, [False, "false", 0]),
    ("amax", "axis", None, [None, "None", "null"]),
    ("amax", "axis", (-1,), [-1, "(-1,)", np.int32(-1)]),
    ("clip", "a_max", float("inf"), [np.inf, "inf", "Infinity", "+inf"]),
    ("clip", "a_max", 0.001, [1e-3, "1e-3", "1E-03", ".001"]),
    ("clip", "a_max", float(np.float32(0.1)), [np.float32(0.1)]),
    ("channel_mean", "layout", "NHWC", ["NHWC", "nhwc"]),
    ("round", "ties", "away", ["away", "AWAY"]),
]


@pytest.mark.parametrize(("name", "parameter", "meaning", "spellings"), SPELLINGS)
def test_ordinary_spellings(name, parameter, meaning, spellings):
    x = mx.nd.array(np.random.default_rng(0).normal(size=(1, 2, 3, 4)))
    function = getattr(mxops, name)
    wanted = function(x, **{parameter: meaning}).asnumpy()
    for spelling in spellings:
        params = {parameter: spelling}
        assert getattr(registry.operators[f"mxops_{name}"](**params), parameter) == meaning
        np.testing.assert_array_equal(function(x, **params).asnumpy(), wanted)
        if not isinstance(spelling, range):
            bare = mx.nd.Custom(x, op_type=f"mxops_{name}", **params)
            np.testing.assert_array_equal(bare.asnumpy(), wanted)


def test_spellings_of_order_and_margins():
    assert registry.operators["mxops_pixel_shuffle"](factor="2", order="crd").order == "CRD"
    for text in ("((0, 1), (2, 3))", "[[0,1],[2,3]]", "(0,1,2,3)", str(np.array([[0, 1], [2, 3]]))):
        prop = registry.operators["mxops_space_to_batch"](block="2", paddings=text)
        assert prop.paddings == ((0, 1), (2, 3))


def test_loading_a_graph_runs_no_code(tmp_path):
    saved = json.loads(mxops.upsample(mx.sym.var("x"), 2).tojson())
    saved["nodes"][1]["attrs"]["factor"] = f"open('{tmp_path}/ran', 'w') and 2"
    with pytest.raises(mx.MXNetError, match="factor must be a positive integer"):
        mx.sym.load_json(json.dumps(saved))
    assert not list(tmp_path.iterdir())


def test_limits_on_length_and_nesting():
    assert literals.parse(" " * (literals.MAX_LENGTH - 5) + "((1))") == ((1,),)
    with pytest.raises(ValueError, match="longer than 256 characters"):
        literals.parse("1" * 257)
    with pytest.raises(ValueError, match="nested more than 2 deep"):
        literals.parse("(((1)))")


atoms = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(-1e300, 1e300)
flat = st.lists(atoms, max_size=3).map(tuple)
texts = st.text(max_size=300) | st.text("()[], -+.0129eLinfTrueNo", max_size=30)


@given(atoms | st.lists(atoms | flat, max_size=3).map(tuple))
def test_the_parser_reads_what_python_writes(value):
    assert repr(literals.parse(repr(value))) == repr(ast.literal_eval(repr(value)))


@given(texts)
@settings(max_examples=500)
def test_any_text_is_parsed_or_refused(text):
    for op_type, prop in registry.operators.items():
        for name in prop.parameter_kinds():
            required = {n: "2" for n in prop.parameter_kinds() if not hasattr(prop, n)}
            message = f"{op_type}: "
            try:
                attributes = prop(**{**required, name: text}).attributes()
            except ValueError as error:
                message = str(error)
            else:
                assert prop(**attributes).attributes() == attributes
            assert message.startswith(f"{op_type}: ")


@given(texts.filter(lambda text: "\0" not in text))
def test_any_text_through_mxnet_leaves_it_working(text):
    x = mx.nd.array([[1, 3], [2, 0]])
    with contextlib.suppress(mx.MXNetError):
        mx.nd.Custom(x, op_type="mxops_amax", axis=text).wait_to_read()
    assert mx.nd.Custom(x, op_type="mxops_amax").asscalar() == 3
