"""The ways of running an operator.

Each takes a function or a HybridBlock, its inputs and the incoming gradient as NumPy arrays, and
gives the output and the inputs' gradients.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from mxops._core import Array
from mxops.inlining import inline

import mxnet as mx
import numpy as np

Function = Callable[..., Any]
Outcome = tuple[Array, list[Array]]

DIRT = 7
"""Fills a gradient's buffer beforehand, to show an element that is never written."""


def to_nd(array: Array) -> Any:
    return mx.nd.array(array if array.ndim or mx.is_np_shape() else [array], dtype=array.dtype)


def to_np(array: Array) -> Any:
    return mx.np.array(array, dtype=array.dtype)


def as_block(f: Function) -> Any:
    if isinstance(f, mx.gluon.HybridBlock):
        return f
    return mx.gluon.nn.HybridLambda(lambda F, *inputs: f(*inputs))


def imperative(
    f: Function,
    inputs: Sequence[Array],
    gradient: Array,
    convert: Function = to_nd,
    passes: int = 1,
) -> Outcome:
    for _ in range(passes):
        arrays = [convert(x) for x in inputs]
        for x in arrays:
            mx.autograd.mark_variables(x, convert(np.full(x.shape, DIRT, x.dtype)))
        with mx.autograd.record():
            output = f(*arrays)
        output.backward(convert(gradient))
    if type(output) is not type(arrays[0]):
        raise AssertionError(f"it gave a {type(output).__name__} for a {type(arrays[0]).__name__}")
    return output.asnumpy(), [x.grad.asnumpy() for x in arrays]


def block(
    f: Function,
    inputs: Sequence[Array],
    gradient: Array,
    convert: Function = to_nd,
    **hybridization: Any,
) -> Outcome:
    net = as_block(f)
    # Without inline_limit=0, so small a graph would be run like imperative code.
    net.hybridize(**{"active": bool(hybridization), "inline_limit": 0, **hybridization})
    try:
        return imperative(net, inputs, gradient, convert, passes=2)
    finally:
        net.hybridize(False)


def numpy_mode(
    f: Function, inputs: Sequence[Array], gradient: Array, **hybridization: Any
) -> Outcome:
    with mx.np_shape(), mx.util.np_array():
        return block(f, inputs, gradient, to_np, **hybridization)


def inlined(f: Function, inputs: Sequence[Array], gradient: Array) -> Outcome:
    return imperative(inline(as_block(f), *map(to_nd, inputs)), inputs, gradient, passes=2)


MODES: dict[str, Callable[[Function, Sequence[Array], Array], Outcome]] = {
    "block": block,
    "hybridized": functools.partial(block, active=True),
    "static_alloc": functools.partial(block, static_alloc=True),
    "static_shape": functools.partial(block, static_alloc=True, static_shape=True),
    "inline": inlined,
    "numpy_mode": numpy_mode,
    "numpy_mode_hybridized": functools.partial(numpy_mode, active=True),
}
