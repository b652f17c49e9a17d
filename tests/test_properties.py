"""Seeded properties, on shapes and parameters that the case tables don't list."""

import mxops
from mxops._runtime import backend as backends

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import modes
from cases import TABLES
from cases.table import Case
from samples import Sample

BY_NAME = {table.name: table for table in TABLES}
everywhere = pytest.mark.parametrize("chosen", [*backends.general_sets(), backends.ND])
few = settings(max_examples=60)


def check(chosen, name, case, data):
    table = BY_NAME[name]
    with backends.using(chosen):
        Sample.of(table, case, data.draw(st.sampled_from(table.dtypes))).check(modes.function)


@everywhere
@few
@given(st.sampled_from(["amax", "norm"]), arrays.array_shapes(max_dims=5, max_side=7), st.data())
def test_reductions_over_any_axes(chosen, name, shape, data):
    params = {"axis": data.draw(arrays.valid_tuple_axes(len(shape), min_size=1))}
    params["keepdims"] = data.draw(st.booleans())
    if name == "amax":
        params["broadcast"] = data.draw(st.booleans())
    check(chosen, name, Case(shape, **params), data)


@st.composite
def tilings(draw):
    """Factors, a shape of whole tiles in channels-first order, and a layout."""
    factors = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    space = [factor * draw(st.integers(1, 4)) for factor in factors]
    axes = "DHW"[-len(factors) :]
    layout = draw(st.sampled_from([f"NC{axes}", f"N{axes}C"]))
    return tuple(factors), [draw(st.integers(1, 2)), draw(st.integers(1, 5)), *space], layout


def laid_out(shape, layout):
    return tuple(shape) if layout[1] == "C" else (shape[0], *shape[2:], shape[1])


@everywhere
@few
@given(tilings(), st.sampled_from(["CRD", "DCR"]), st.data())
def test_pixel_shuffles(chosen, tiling, order, data):
    factor, shape, layout = tiling
    params = {"factor": factor, "order": order, "layout": layout}
    check(chosen, "pixel_unshuffle", Case(laid_out(shape, layout), **params), data)
    x = np.arange(np.prod(shape)).reshape(laid_out(shape, layout))
    with backends.using(chosen):
        restored = mxops.pixel_shuffle(mxops.pixel_unshuffle(x, **params), **params)
    np.testing.assert_array_equal(restored, x)


@everywhere
@few
@given(tilings(), st.data())
def test_space_to_batch_with_any_padding(chosen, tiling, data):
    block, shape, layout = tiling
    paddings = []
    for axis in range(2, len(shape)):
        before = data.draw(st.integers(0, shape[axis] - 1))
        after = data.draw(st.integers(0, shape[axis] - before - 1))
        shape[axis] -= before + after
        paddings.append((before, after))
    case = Case(laid_out(shape, layout), block=block, paddings=paddings, layout=layout)
    check(chosen, "space_to_batch", case, data)


@everywhere
@few
@given(tilings(), st.data())
def test_upsampling(chosen, tiling, data):
    factor, shape, layout = tiling
    shape[2:] = np.floor_divide(shape[2:], factor).tolist()
    check(chosen, "upsample", Case(laid_out(shape, layout), factor=factor, layout=layout), data)


finite_floats = arrays.arrays(
    st.sampled_from([np.dtype(name) for name in ("float16", "float32", "float64")]),
    arrays.array_shapes(max_dims=1, max_side=70),
    elements={"allow_nan": False, "allow_infinity": False},
)


@everywhere
@few
@given(finite_floats, st.integers(1, 8))
def test_values_of_any_magnitude(chosen, x, bits):
    with backends.using(chosen):
        np.testing.assert_array_equal(mxops.round(x), np.rint(x))
        np.testing.assert_array_equal(mxops.clip(x, -2, 3), x.clip(-2, 3))
        np.testing.assert_array_equal(mxops.tanh(-x), -mxops.tanh(x))
        assert mxops.amax(x) == x.max()
        levels = mxops.quantize_activation(x, bits)
        np.testing.assert_array_equal(mxops.quantize_activation(levels, bits), levels)
        weights = mxops.quantize_weight(x, bits)
        assert np.isfinite(weights).all()
        assert np.unique(weights).size <= 2**bits
