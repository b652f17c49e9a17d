"""Inputs for a case, and comparison with its table's reference."""

import warnings
from dataclasses import dataclass

from mxops._runtime import backend as backends

import numpy as np
import pytest

from cases import TABLES
from cases.table import Case, Table, epsilon, storage_error
from modes import NAMES, function, inline


def each(entries):
    """Parametrizes a test over (table, case) for ``entries(table)`` of every table."""
    pairs = [(table, case) for table in TABLES for case in entries(table)]
    return pytest.mark.parametrize(("table", "case"), pairs, ids=repr)


each_table = pytest.mark.parametrize("table", TABLES, ids=repr)


def draw(random, shape, dtype):
    """Half the values are on a coarse grid, so that ties and bounds are hit."""
    values = random.normal(size=shape)
    coarse = random.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        return np.where(coarse, np.round(values * 4) / 4, values).astype(dtype)
    limits = np.iinfo(dtype)
    anywhere = random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return np.where(coarse, (values * 2).astype(int).astype(dtype), anywhere)


def draw_inputs(random, table, case, dtype):
    x = draw(random, case.shape, dtype)
    if table.other_inputs:
        return [x, *table.other_inputs(random, x, **case.params)]
    return [x, *(draw(random, case.shape, dtype) for _ in range(table.inputs - 1))]


def widened(x):
    return x.astype(np.longdouble) if x.dtype.kind == "f" else x


def quietly(reference, *arrays, **params):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return reference(*map(widened, arrays), **params)


def rounding_error(values, dtype, ulps):
    """Relative to the values, however small. float16 is computed in float32 and rounded once."""
    if not ulps:
        return 0
    return ulps * epsilon(dtype) * np.abs(values) + storage_error(values, dtype)


def assert_close(found, wanted, dtype, ulps=0, slack=0):
    wanted = np.asarray(wanted)
    assert found.dtype == dtype
    assert found.shape in (wanted.shape, wanted.shape or (1,))  # Legacy MXNet has no scalars.
    found = found.reshape(wanted.shape)
    with np.errstate(all="ignore"):
        rounded = wanted.astype(dtype)
        if found.dtype.kind == "f":
            allowed = rounding_error(wanted, dtype, ulps) + slack
            close = np.isfinite(rounded) & (np.abs(widened(found) - wanted) <= allowed)
            rounded = np.where(close, found, rounded)
    np.testing.assert_array_equal(found, rounded)


@dataclass
class Sample:
    table: Table
    case: Case
    inputs: list
    gradient: np.ndarray

    @classmethod
    def of(cls, table, case, dtype="float32", seed=0):
        random = np.random.default_rng(seed)
        inputs = draw_inputs(random, table, case, dtype)
        shape = np.shape(quietly(table.forward, *inputs, **case.params))
        whole = np.dtype(dtype).kind != "f"
        gradient = random.integers(0, 4, shape, dtype) if whole else draw(random, shape, dtype)
        return cls(table, case, inputs, np.asarray(gradient))

    @property
    def params(self):
        return self.case.params

    @property
    def shapes(self):
        """By the names that `modes.symbol` gives the inputs."""
        return {name: x.shape for name, x in zip(NAMES, self.inputs)}

    @property
    def dtype(self):
        return self.inputs[0].dtype

    def check_output(self, found):
        table = self.table
        wanted = quietly(table.forward, *self.inputs, **self.params)
        slack = quietly(table.forward_slack, *self.inputs, dtype=self.dtype, **self.params)
        assert_close(found, wanted, self.dtype, table.ulps, slack)

    def check_gradients(self, found, times=1, added_to=0, sums_are_narrow=False):
        table = self.table
        wanted = quietly(table.backward, self.gradient, *self.inputs, **self.params)
        slacks = quietly(
            table.backward_slack, self.gradient, *self.inputs, dtype=self.dtype, **self.params
        )
        slacks = slacks if isinstance(slacks, tuple) else [slacks] * table.inputs
        if sums_are_narrow and table.inputs == 1 and self.dtype.kind == "f":
            sizes = quietly(table.backward, np.abs(self.gradient), *self.inputs, **self.params)
            slacks = [slacks[0] + np.finfo(self.dtype).eps * np.abs(sizes)]
        additions = times - 1 + (added_to != 0)
        assert len(found) == table.inputs
        for got, one, slack in zip(found, wanted if table.inputs > 1 else [wanted], slacks):
            if table.nearest_gradient:
                share = (widened(got).reshape(one.shape) - added_to) / times
                one = quietly(table.nearest_gradient, share, one, times=times, **self.params)
            if additions and self.dtype.kind == "f":
                # Each term has its own error, and each partial sum is rounded.
                largest = np.abs(times * one) + abs(added_to)
                slack = slack + rounding_error(one, self.dtype, table.ulps)
                slack = slack + additions * np.finfo(self.dtype).eps * largest / times
            assert_close(got, times * one + added_to, self.dtype, table.ulps, times * slack)

    def check(self, run):
        """`run` is one of the functions in modes.py."""
        output, gradients = run(self)
        self.check_output(output)
        # MXNet's own backward passes add up in the array's dtype.
        self.check_gradients(gradients, sums_are_narrow=run is inline)

    def check_on(self, names):
        def run():
            output, gradients = function(self)
            return [output, *gradients]

        for output, *gradients in distinct(names, run):
            self.check_output(output)
            self.check_gradients(gradients)


def distinct(names, run):
    """The arrays of `run` on each backend. A reference is slow, so equal bytes come only once."""
    seen = set()
    for name in names:
        with backends.using(name):
            arrays = [x.asnumpy() if hasattr(x, "asnumpy") else x for x in run()]
        if (key := tuple((x.dtype, x.shape, x.tobytes()) for x in arrays)) not in seen:
            seen.add(key)
            print(f"On {name}, in {arrays[0].dtype}, of shape {arrays[0].shape}")
            yield arrays
