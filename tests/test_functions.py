"""The errors that cpp/simd/functions.h states, against long double."""

from mxops import extend
from mxops._runtime import backend as backends

import numpy as np
import pytest

from formula_language import call, selected

ULPS = {"floor": 0, "sqrt": 0.5, "exp": 1.5, "expm1": 2.5, "log": 2, "log1p": 2.5}
ULPS |= {"softplus": 3, "sigmoid": 3, "erf": 3}
POWER, CONSTANT_POWER = len(ULPS), len(ULPS) + 1
SPECIAL = [0.0, 1, 2, 3, 0.5, 2.5, np.inf, np.nan]

pytestmark = [
    pytest.mark.parametrize("dtype", ["float32", "float64"]),
    pytest.mark.parametrize("instruction_set", backends.general_sets()),
]


@extend.elementwise("tests_functions")
def functions(x, y, which, *, exponent=2):
    return selected(which, [*(call(name, x) for name in ULPS), x**y, x**exponent]).detach()


def run(instruction_set, which, x, y=1, **params):
    with backends.using(instruction_set):
        return functions(x, np.asarray(y, x.dtype), np.asarray(which, x.dtype), **params)


def error_in_ulps(found, wanted):
    """Zeros, infinities and NaN must match, signs included."""
    info = np.finfo(found.dtype)
    rounded = wanted.astype(found.dtype)
    assert (np.isnan(found) == np.isnan(wanted)).all()
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()
    exponent = np.maximum(np.frexp(np.where(wanted == 0, info.tiny, wanted))[1] - 1, info.minexp)
    error = np.abs(found - wanted) / np.ldexp(np.longdouble(1), exponent - info.nmant)
    return np.where(np.isnan(wanted) | np.isinf(rounded) & (found == rounded), 0, error)


@pytest.mark.slow
def test_functions_of_one_number(instruction_set, dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = random.integers(256, size=8000 * info.bits // 8, dtype=np.uint8).view(dtype)
    moderate = [random.uniform(0, top, 8000) for top in (1, 2.5, 20, 1.1 * np.log(info.max))]
    with np.errstate(all="ignore"):
        x = np.concatenate([anywhere, *moderate, SPECIAL, [info.max, info.tiny / 4]]).astype(dtype)
        x = np.concatenate([x, -x])
        for which, (name, bound) in enumerate(ULPS.items()):
            found = run(instruction_set, which, x)
            assert error_in_ulps(found, call(name, x.astype(np.longdouble))).max() <= bound, name


def test_powers(instruction_set, dtype):
    random = np.random.default_rng(0)
    special = np.meshgrid(*[np.concatenate([SPECIAL, np.negative(SPECIAL)])] * 2)
    a, b = np.exp(random.normal(0, 3, 20000)), random.normal(0, 3, 20000)
    a = np.concatenate([a, -a, special[0].ravel()]).astype(dtype)
    b = np.concatenate([b, b.round(), special[1].ravel()]).astype(dtype)
    wide = a.astype(np.longdouble)
    with np.errstate(all="ignore"):
        size = np.nan_to_num(np.abs(b * np.log(np.abs(wide))), posinf=0)
        assert (error_in_ulps(run(instruction_set, POWER, a, b), wide**b) <= 2 + 3 * size).all()
        moderate = np.abs(np.log(np.abs(a))) < 10
        for exponent in range(-8, 9):
            found = run(instruction_set, CONSTANT_POWER, a[moderate], exponent=exponent)
            assert error_in_ulps(found, wide[moderate] ** exponent).max() <= abs(exponent)
