"""The error bound of tanh, the float16 conversions, and arrays too large for the cache."""

import mxops
from mxops._runtime import backend as backends

import numpy as np
import pytest

import modes
from cases import TABLES
from cases.table import Case
from samples import Sample

INFINITY_BITS = 0x7F800000


def tanh_error(x, instruction_sets):
    """In ULP, for x >= 0. Oddness carries the bound over to the negative half."""
    wanted = np.tanh(x.astype(np.longdouble if x.dtype == np.float64 else np.float64))
    exponent = np.maximum(np.frexp(wanted)[1] - 1, np.finfo(x.dtype).minexp)
    ulp = np.ldexp(wanted.dtype.type(1), exponent - np.finfo(x.dtype).nmant)
    worst = 0
    for name in instruction_sets:
        with backends.using(name):
            found, mirrored = mxops.tanh(x), mxops.tanh(-x)
        assert (-found).tobytes() == mirrored.tobytes()
        assert found.max() <= 1
        worst = max(worst, (np.abs(found - wanted) / ulp).max())
    return worst


def floats_from_bits(*bounds):
    return np.arange(*bounds, dtype=np.uint32).view(np.float32)


@pytest.mark.parametrize("name", backends.general_sets())
def test_tanh_is_within_3_ulp(name):
    random = np.random.default_rng(0)
    doubles = np.concatenate([random.uniform(0, 21, 10**5), 10 ** random.uniform(-320, 1, 10**5)])
    assert tanh_error(floats_from_bits(0, INFINITY_BITS + 1, 1021), [name]) <= 3
    assert tanh_error(np.concatenate([doubles, random.random(10**5)]), [name]) <= 3
    assert tanh_error(np.arange(0x7C01, dtype=np.uint16).view(np.float16), [name]) <= 0.501


@pytest.mark.exhaustive
def test_tanh_on_every_float32():
    names, step = backends.general_sets(), 2**22
    worst = max(
        tanh_error(floats_from_bits(start, min(start + step, INFINITY_BITS + 1)), names)
        for start in range(0, INFINITY_BITS + 1, step)
    )
    print(f"\nThe largest error of {', '.join(names)} is {worst:.3f} ULP")
    assert worst <= 3
    nans = floats_from_bits(INFINITY_BITS + 1, 2**31)
    for name in names:
        with backends.using(name):
            assert np.isnan(mxops.tanh(np.concatenate([nans, -nans]))).all()


def test_every_float16_survives_and_rounds_as_in_numpy(backend):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(mxops.clip(modes.to_nd(halves), None, None).asnumpy(), halves)
    pairs = np.stack([halves, np.random.default_rng(0).permutation(halves), np.roll(halves, 1)])
    with np.errstate(all="ignore"):
        for other in pairs[1:]:
            both = np.stack([halves, other], axis=1)
            wanted = np.abs(both.astype(np.float64)).sum(axis=1).astype(np.float32)
            found = mxops.norm(modes.to_nd(both), 1, axis=1).asnumpy()
            np.testing.assert_array_equal(found, wanted.astype(np.float16))


@pytest.mark.parametrize("bits", [2, 4])
def test_subnormal_weights_keep_their_levels(bits, backend):
    units, steps = np.arange(-7, 8), 2**bits - 1
    found = mxops.quantize_weight(modes.to_nd(np.ldexp(units, -149).astype("float32")), bits)
    wanted = (2 * np.rint((units / 7 + 1) / 2 * steps) - steps) / steps
    np.testing.assert_array_equal(found.asnumpy(), wanted.astype("float32"))


BEYOND_THE_CACHE = {
    "clip": Case((2**22 + 13,)),
    "channel_mean": Case((3, 700, 44, 48), broadcast=True),
    "pixel_shuffle": Case((2, 2000, 39, 28), factor=2),
}


@pytest.mark.parametrize("table", [t for t in TABLES if t.name in BEYOND_THE_CACHE], ids=repr)
def test_streamed_outputs(table):
    Sample.of(table, BEYOND_THE_CACHE[table.name]).check_on(backends.general_sets())
