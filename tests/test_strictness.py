"""The comparison with the case tables rejects results that are only slightly wrong."""

import numpy as np
import pytest

from cases import TABLES
from cases.channel_mean import CHANNEL_MEAN
from cases.quantize import QUANTIZE_GRADIENT, QUANTIZE_WEIGHT
from cases.table import FLOATS, Case
from samples import Sample, quietly


def assert_rejected(check, found):
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check(found)


def output_of(sample, times=1, **changes):
    wanted = quietly(sample.table.forward, *sample.inputs, **{**sample.params, **changes})
    return np.asarray(times * wanted, sample.dtype)


def gradients_of(sample, times=1):
    wanted = quietly(sample.table.backward, sample.gradient, *sample.inputs, **sample.params)
    wanted = wanted if sample.table.inputs > 1 else [wanted]
    return [np.asarray(times * one, sample.dtype) for one in wanted]


@pytest.mark.parametrize("table", [t for t in TABLES if not t.nearest_gradient], ids=repr)
@pytest.mark.parametrize(("dtype", "error"), list(zip(FLOATS, (2e-3, 2e-6, 4e-15))))
def test_a_few_units_in_the_last_place(table, dtype, error):
    sample = Sample.of(table, table.cases[0], dtype)
    sample.check(lambda _: (output_of(sample), gradients_of(sample)))
    assert_rejected(sample.check_output, output_of(sample, 1 + error))
    assert_rejected(sample.check_gradients, gradients_of(sample, 1 + error))


def test_an_error_in_small_values():
    sample = Sample.of(CHANNEL_MEAN, Case((2, 3, 56, 56)))
    assert_rejected(sample.check_gradients, gradients_of(sample, 1 + 1e-4))


@pytest.mark.parametrize("dtype", FLOATS)
def test_weights_that_lack_a_bit(dtype):
    sample = Sample.of(QUANTIZE_WEIGHT, Case((4, 3, 5), bits=8), dtype)
    assert_rejected(sample.check_output, output_of(sample, bits=7))


@pytest.mark.parametrize("bits", [1, 8, 16])
def test_a_gradient_that_was_not_quantized(bits):
    sample = Sample.of(QUANTIZE_GRADIENT, Case((4, 3, 5), bits=bits))
    assert_rejected(sample.check_gradients, [sample.gradient])
