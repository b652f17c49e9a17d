"""Compares autograd's gradients with central differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mxops._core import Array
from mxops.nn._trees import copy_model

import mxnet as mx
import numpy as np


def check_gradients(
    f: Callable[..., Any], *inputs: Any, step: float = 1e-6, rtol: float = 1e-5, atol: float = 1e-7
) -> None:
    """Compares autograd's gradients of ``f(*inputs)`` with central differences, in float64.

    `f` is a function or an initialised Gluon block, with one output or several. A block is checked
    through a float64 copy. The inputs are arrays or lists, and should be small and lie more than
    `step` away from any kink. Both ``grad_req="write"`` and ``"add"`` are tried.

    Raises AssertionError with the input, the element and both values of the worst mismatch.
    """
    if not inputs:
        raise TypeError("check_gradients needs at least one input after the function")
    if isinstance(f, mx.gluon.Block):
        block = copy_model(f)
        block.cast("float64")
        f = block
    probe = _Probe(f, inputs)
    numerical = [probe.differences(index, step) for index in range(len(inputs))]
    for request in ("write", "add"):
        for index, (found, wanted) in enumerate(zip(probe.gradients(request), numerical)):
            excess = np.abs(found - wanted) - atol - rtol * np.abs(wanted)
            wrong = ~(excess <= 0)
            if wrong.any():
                worst = np.unravel_index(np.argmax(excess), excess.shape)
                raise AssertionError(
                    f"wrong gradient for input {index}, element {tuple(map(int, worst))}, with "
                    f"grad_req={request!r}: autograd gives {found[worst]:.9g}, central differences "
                    f"give {wanted[worst]:.9g} ({wrong.sum()} of {wrong.size} elements differ)"
                )


class _Probe:
    """Differentiates a fixed, random weighting of the outputs. Equal weights would hide swaps."""

    def __init__(self, f: Callable[..., Any], inputs: Sequence[Any]) -> None:
        self.f = f
        values = [
            np.array(x.asnumpy() if isinstance(x, mx.nd.NDArray) else x, dtype=np.float64)
            for x in inputs
        ]
        numpy_mode = mx.is_np_array() or isinstance(inputs[0], mx.np.ndarray)
        self.values = [x if numpy_mode else np.atleast_1d(x) for x in values]
        self.module = mx.np if numpy_mode else mx.nd
        self.context = getattr(inputs[0], "ctx", None)
        self.random = np.random.default_rng(0)
        outputs = self._evaluate()
        if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip(outputs, self._evaluate())):
            raise ValueError("check_gradients needs a function without randomness, such as dropout")
        self.weights = [self.random.uniform(0.5, 1.5, y.shape) for y in outputs]

    def _array(self, values: Array) -> Any:
        return self.module.array(values, dtype="float64", ctx=self.context)

    def _call(self, arrays: Sequence[Any]) -> list[Any]:
        result = self.f(*arrays)
        outputs = list(result) if isinstance(result, (list, tuple)) else [result]
        for output in outputs:
            if np.dtype(output.dtype) != np.float64:
                raise TypeError(
                    f"check_gradients needs float64 outputs for float64 inputs, "
                    f"got {np.dtype(output.dtype)}"
                )
        return outputs

    def _evaluate(self) -> list[Array]:
        with mx.autograd.pause(train_mode=True):
            return [y.asnumpy() for y in self._call([self._array(x) for x in self.values])]

    def differences(self, index: int, step: float) -> Array:
        x = self.values[index]
        slopes = np.empty_like(x)
        for element in np.ndindex(x.shape):
            centre = x[element]
            reach = step * max(1, abs(centre))
            x[element] = centre + reach
            above = self._evaluate()
            x[element] = centre - reach
            below = self._evaluate()
            x[element] = centre
            rise = sum(np.sum(w * (a - b)) for w, a, b in zip(self.weights, above, below))
            slopes[element] = rise / (2 * reach)
        return slopes

    def gradients(self, request: str) -> list[Array]:
        """The buffers start out dirty, so writing where one should add shows, and the reverse."""
        arrays = [self._array(x) for x in self.values]
        before = [self.random.uniform(1, 2, x.shape) for x in self.values]
        buffers = [self._array(np.asarray(start)) for start in before]
        mx.autograd.mark_variables(arrays, buffers, request)
        # Adding a variable of zeros puts even a constant output in the graph.
        anchors = [self._array(np.zeros_like(w)) for w in self.weights]
        for anchor in anchors:
            anchor.attach_grad()
        with mx.autograd.record():
            outputs = [y + anchor for y, anchor in zip(self._call(arrays), anchors)]
        mx.autograd.backward(outputs, [self._array(np.asarray(w)) for w in self.weights])
        # Autograd leaves the buffer of an unused input alone.
        return [
            buffer.asnumpy() - (start if request == "add" or not array._fresh_grad else 0)
            for array, buffer, start in zip(arrays, buffers, before)
        ]
