"""Quantizes the ReLUs that a block calls on `F` itself, as the model zoo's ResNets do."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mxops.ops.quantize import quantize_activation

from mxnet import gluon


def _code(block: gluon.Block) -> Any:
    method = "hybrid_forward" if isinstance(block, gluon.HybridBlock) else "forward"
    return getattr(getattr(type(block), method), "__code__", None)


def has_inline_relu(block: gluon.Block) -> bool:
    code = _code(block)
    if code is None:
        return False
    return "relu" in code.co_consts or ("relu" in code.co_names and "relu" not in block._children)


def can_intercept(block: gluon.Block) -> bool:
    """Not if the block has no `F`, or may ask which module its `F` is."""
    modules = {"nd", "ndarray", "sym", "symbol"}
    return isinstance(block, gluon.HybridBlock) and modules.isdisjoint(_code(block).co_names)


def intercept(block: gluon.HybridBlock, bits: int) -> None:
    block.hybrid_forward = _Forward(block, bits)


@dataclass
class _Forward:
    block: gluon.HybridBlock
    bits: int

    def __call__(self, F: Any, *args: Any, **kwargs: Any) -> Any:
        return type(self.block).hybrid_forward(
            self.block, _Namespace(F, self.bits), *args, **kwargs
        )


@dataclass
class _Namespace:
    """`F` or `F.npx`, with a quantizer for ReLU."""

    module: Any
    bits: int

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.module, name)
        if name == "npx":
            return _Namespace(found, self.bits)
        if name not in ("relu", "Activation", "activation"):
            return found

        def activate(data: Any, *args: Any, **kwargs: Any) -> Any:
            if name == "relu" or kwargs.get("act_type", args[0] if args else None) == "relu":
                return quantize_activation(data, self.bits, name=kwargs.get("name"))
            return found(data, *args, **kwargs)

        return activate
