"""The gradient checker finds the faults that it is for."""

import functools
import re

import mxops
from mxops.testing import check_gradients

import mxnet as mx
import numpy as np
import pytest

from user_operators import double

X = np.array([[0.1, -0.4], [2.0, 0.3]])


def test_a_tanh_whose_backward_is_the_identity():
    with pytest.raises(AssertionError, match=r"input 0, element \(1, 0\)") as failure:
        check_gradients(functools.partial(mxops.tanh, grad="ste"), X)
    found, wanted = map(float, re.findall(r"gives? (\S+?),? ", str(failure.value)))
    assert wanted / found == pytest.approx(1 - np.tanh(2) ** 2)


def test_a_backward_that_ignores_add():
    with pytest.raises(AssertionError, match="grad_req='add'"):
        check_gradients(lambda x: mx.nd.clip(x, -5, 5), X)


def test_it_names_the_second_input():
    with pytest.raises(AssertionError, match="input 1"):
        check_gradients(lambda a, b: a * mx.nd.stop_gradient(b), X, X)


def test_a_gradient_of_nan():
    with pytest.raises(AssertionError, match=r"element \(1,\).*autograd gives nan"):
        check_gradients(lambda x: (x * x).sqrt(), [1, 0])


def test_right_gradients_pass():
    check_gradients(double, mx.nd.array(X))
    check_gradients(lambda a, unused: (a.exp(), a.sum()), X, [1, 2])
    check_gradients(lambda x: (mxops.tanh(x), mx.nd.ones(2, dtype="float64")), 0.5)
    with mx.np_shape(), mx.util.np_array():
        check_gradients(lambda x: mxops.norm(mx.np.sin(x)), X)


def test_a_float32_block_is_left_as_it_was():
    block = mx.gluon.nn.Dense(3, "tanh", in_units=2)
    block.initialize()
    check_gradients(block, X)
    assert block.weight.data().dtype == np.float32


def test_a_function_that_drops_precision():
    with pytest.raises(TypeError, match="needs float64 outputs"):
        check_gradients(lambda x: x.astype("float32"), X)


def test_a_random_function():
    with pytest.raises(ValueError, match="without randomness"):
        check_gradients(mx.gluon.nn.Dropout(0.5), np.ones(64))
