"""Quantizes the ReLUs that a block calls on `F` itself, as the model zoo's ResNets do."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mxops.ops.quantize import quantize_activation

import mxnet as mx
from mxnet import gluon

ACTIVATORS = frozenset({"relu", "Activation", "activation"})
MODULES = frozenset({"nd", "ndarray", "sym", "symbol"})


def _words(block: gluon.Block) -> set[object]:
    """The names and constants in the code that the block runs."""
    if isinstance(block, gluon.nn.HybridLambda):
        function = block._func
    else:
        function = getattr(type(block), "hybrid_forward", type(block).forward)
    code = getattr(function, "__code__", None)
    return set() if code is None else {*code.co_names, *code.co_consts}


def may_call_relu(block: gluon.Block) -> bool:
    return not ACTIVATORS.isdisjoint(_words(block))


def can_intercept(block: gluon.Block) -> bool:
    """Not if the block has no `F`, or may ask which module its `F` is."""
    return isinstance(block, gluon.HybridBlock) and MODULES.isdisjoint(_words(block))


def names_own_relu(block: gluon.Block) -> bool:
    return "relu" in _words(block) and "relu" not in block._children


def intercept(block: gluon.HybridBlock, bits: int, until: gluon.Block | None) -> None:
    """ReLUs that the block calls after the layer `until` has run stay as they are."""
    if until is not None and not isinstance(until.forward, _Counted):
        until.forward = _Counted(until)
    block.hybrid_forward = _Forward(block, bits, None if until is None else until.forward)


def remaining_relus(net: gluon.Block) -> list[str]:
    """The names of the ReLU nodes in the net's graph, if it has one with a single input."""
    data = mx.sym.var("data")
    try:
        outputs = net(data.as_np_ndarray() if mx.is_np_array() else data)
        outputs = outputs if isinstance(outputs, (list, tuple)) else [outputs]
        graph = mx.sym.Group([output.as_nd_ndarray() for output in outputs])
    except Exception:  # A user's block can fail on symbols in any way.
        return []
    return [
        node["name"]
        for node in json.loads(graph.tojson())["nodes"]
        if node.get("attrs", {}).get("act_type", node["op"]) in ("relu", "_npx_relu")
    ]


@dataclass
class _Counted:
    layer: gluon.Block
    calls: int = 0

    def __call__(self, *args: Any) -> Any:
        output = type(self.layer).forward(self.layer, *args)
        self.calls += 1
        return output


@dataclass
class _Forward:
    block: gluon.HybridBlock
    bits: int
    until: _Counted | None

    def __call__(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        until = self.until
        calls = until.calls if until else 0
        namespace = _Namespace(F, self.bits, lambda: until is None or until.calls == calls)
        return type(self.block).hybrid_forward(self.block, namespace, *args, **kwargs)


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

        def activate(data: Any, *args: Any, **kwargs: Any) -> Any:
            kind = name if name == "relu" else kwargs.get("act_type", args[0] if args else None)
            if kind == "relu" and self.is_active():
                return quantize_activation(data, self.bits, name=kwargs.get("name"))
            return found(data, *args, **kwargs)

        return activate
