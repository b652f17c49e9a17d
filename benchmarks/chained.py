"""Quantizers chained from MXNet's built-in operators."""

from typing import Any

from mxnet import sym


def chained_levels(x: Any, bits: int) -> Any:
    return sym.contrib.round_ste(x * (2**bits - 1)) / (2**bits - 1)


def chained_weight(w: Any, bits: int) -> Any:
    squashed = w.tanh()
    top = sym.stop_gradient(squashed.abs().max())
    return 2 * chained_levels(sym.broadcast_div(squashed, 2 * top) + 0.5, bits) - 1


def chained_step(x: Any, step: Any, low: int, high: int) -> Any:
    """`step` broadcasts against `x`."""
    return sym.broadcast_mul(
        sym.contrib.round_ste(sym.broadcast_div(x, step).clip(low, high)), step
    )
