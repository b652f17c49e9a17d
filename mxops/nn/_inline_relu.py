"""Quantizes the ReLUs that a block calls on `F` itself, as the model zoo's ResNets do."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from mxops.nn._trees import blocks_in
from mxops.ops.quantize import quantize_activation

import mxnet as mx
from mxnet import gluon

ACTIVATORS = frozenset({"relu", "Activation", "activation"})
MODULES = frozenset({"nd", "ndarray", "sym", "symbol"})

_finished: ContextVar[set[gluon.Block]] = ContextVar("finished")
"""The marked blocks that have run within the innermost call of an intercepted block."""


def words_in(block: gluon.Block) -> set[object]:
    """The names and constants in the code that the block runs."""
    if isinstance(block, gluon.nn.HybridLambda):
        function = block._func
    else:
        function = getattr(type(block), "hybrid_forward", type(block).forward)
    code = getattr(function, "__code__", None)
    return set() if code is None else {*code.co_names, *code.co_consts}


def may_call_relu(block: gluon.Block) -> bool:
    return not ACTIVATORS.isdisjoint(words_in(block))


def can_intercept(block: gluon.Block) -> bool:
    """Not if the block has no `F`, or may ask which module its `F` is."""
    return isinstance(block, gluon.HybridBlock) and MODULES.isdisjoint(words_in(block))


def names_own_relu(block: gluon.Block) -> bool:
    return "relu" in words_in(block) and "relu" not in block._children


def intercept(block: gluon.HybridBlock, bits: int, until: gluon.Block | None) -> None:
    """ReLUs that the block calls after the layer `until` has run stay as they are."""
    # A hybridized block would not call that layer, so every block around it is marked too.
    marked = [inner for inner in blocks_in(block)[1:] if until in blocks_in(inner)]
    for inner in marked:
        inner.forward = _Marked(inner)
    block.hybrid_forward = _Intercepted(block, bits, marked)


@dataclass
class _Marked:
    block: gluon.Block

    def __call__(self, *args: Any) -> Any:
        output = type(self.block).forward(self.block, *args)
        _finished.get(set()).add(self.block)
        return output


@dataclass
class _Intercepted:
    block: gluon.HybridBlock
    bits: int
    until: list[gluon.Block]

    def __call__(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        finished: set[gluon.Block] = set()
        namespace = _Namespace(F, self.bits, lambda: finished.isdisjoint(self.until))
        outer = _finished.set(finished)
        try:
            return type(self.block).hybrid_forward(self.block, namespace, *args, **kwargs)
        finally:
            _finished.reset(outer)


@dataclass
class _Namespace:
    """`F` or `F.npx`, with a quantizer for ReLU."""

    module: Any
    bits: int
    is_active: Callable[[], bool]

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.module, name)
        if name == "npx":
            return _Namespace(found, self.bits, self.is_active)
        if name not in ACTIVATORS:
            return found

        def activate(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(found).bind(*args, **kwargs).arguments
            if given.get("act_type", name) != "relu" or not self.is_active():
                return found(*args, **kwargs)
            with mx.AttrScope(**given.get("attr") or {}):
                y = quantize_activation(given["data"], self.bits, name=given.get("name"))
            out = given.get("out")
            return y.copyto(out) if isinstance(out, mx.nd.NDArray) else y

        return activate
