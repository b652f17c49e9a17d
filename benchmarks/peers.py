"""Each operator as MXNet's built-ins, NumPy and PyTorch do it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mxnet as mx
import numpy as np
import torch
from torch.nn import functional

from chained import chained_levels, chained_weight

Shape = tuple[int, ...]
sym = mx.sym


@dataclass(frozen=True)
class Peers:
    builtins: list[Callable[..., Any]]
    """Compositions of symbols, the one that people usually write first."""
    numpy: Callable[..., Any] | None
    torch: Callable[..., Any] | None
    """Takes `out=`, which is None when a gradient is wanted."""
    backward_reads_input: bool = False
    """Whether the gradient has to read an array of the input's size, beside the incoming one."""
    straight_through: bool = False
    """Whether the peers' backward pass only hands its array on, which leaves nothing to time."""


def _surrogate(value: Any, differentiated: Any, stop: Any = sym.stop_gradient) -> Any:
    return differentiated + stop(value - differentiated)


def _detach(x: Any) -> Any:
    return x.detach()


def tanh(shape: Shape) -> Peers:
    return Peers(
        [sym.tanh, lambda x: sym.Activation(x, act_type="tanh")], np.tanh, torch.tanh, True
    )


def clip(shape: Shape) -> Peers:
    def clamp(x: Any, out: Any) -> Any:
        return torch.clamp(x, 0, 1, out=out)

    return Peers([lambda x: x.clip(0, 1)], lambda x: x.clip(0, 1), clamp, True)


def round(shape: Shape) -> Peers:
    def straight(x: Any, out: Any) -> Any:
        return _surrogate(x.round(), x, _detach) if out is None else torch.round(x, out=out)

    return Peers(
        [sym.round, sym.rint, sym.contrib.round_ste], np.rint, straight, straight_through=True
    )


def _spread(reduce: Callable[..., Any], axis: Any, broadcast: bool) -> Callable[..., Any]:
    def call(x: Any, out: Any) -> Any:
        if not broadcast:
            return reduce(x, dim=axis, keepdim=True, out=out)
        wide = reduce(x, dim=axis, keepdim=True).expand_as(x)
        return wide.contiguous() if out is None else out.copy_(wide)

    return call


def _reduction(name: str, shape: Shape, axis: Any, broadcast: bool, pool: str | None) -> Peers:
    reducers = [lambda x: getattr(x, name)(axis=axis, keepdims=True)]
    if pool:
        reducers.append(lambda x: sym.Pooling(x, global_pool=True, pool_type=pool, kernel=(1, 1)))
    if broadcast:
        reducers = [lambda x, f=f: sym.broadcast_like(f(x), x) for f in reducers]  # type: ignore[misc]

    def with_numpy(x: Any) -> Any:
        reduced = getattr(x, name)(axis=axis, keepdims=True)
        return np.broadcast_to(reduced, shape).copy() if broadcast else reduced

    in_torch = _spread(torch.amax if name == "max" else torch.mean, axis, broadcast)
    return Peers(reducers, with_numpy, in_torch, backward_reads_input=name == "max")


def amax(shape: Shape, keepdims: bool, axis: Any = None, broadcast: bool = False) -> Peers:
    axis = tuple(range(len(shape))) if axis is None else axis
    return _reduction("max", shape, axis, broadcast, "max" if axis == (2, 3) else None)


def channel_mean(
    shape: Shape, keepdims: bool, broadcast: bool = False, layout: str = "NCHW"
) -> Peers:
    first = layout == "NCHW"
    return _reduction(
        "mean", shape, (2, 3) if first else (1, 2), broadcast, "avg" if first else None
    )


def norm(shape: Shape, keepdims: bool, ord: int = 2, axis: Any = None) -> Peers:
    axis = tuple(range(len(shape))) if axis is None else axis
    whole = axis == tuple(range(len(shape))) and ord == 2
    return Peers(
        [
            lambda x: sym.norm(x, ord=ord, axis=axis, keepdims=True),
            *([lambda x: sym.norm(x).reshape((1,) * len(shape))] if whole else []),
        ],
        lambda x: (np.abs(x) ** ord).sum(axis, keepdims=True) ** (1 / ord),
        lambda x, out: torch.linalg.vector_norm(x, ord, axis, keepdim=True, out=out),
        backward_reads_input=True,
    )


def _permutation(view: Shape, axes: Shape, result: Shape, *in_torch: Callable[..., Any]) -> Peers:
    def move(x: Any) -> Any:
        return x.reshape(view).transpose(axes).reshape(result)

    def permute(x: Any, out: Any) -> Any:
        moved = x.view(view).permute(axes)
        return (moved.contiguous() if out is None else out.view(moved.shape).copy_(moved)).view(
            result
        )

    return Peers([move], move, in_torch[0] if in_torch else permute)


def pixel_shuffle(shape: Shape, factor: int, order: str = "CRD", layout: str = "NCHW") -> Peers:
    f = factor
    if layout == "NHWC":
        n, h, w, c = shape
        result = (n, h * f, w * f, c // f**2)
        if order == "DCR":
            return _permutation((n, h, w, f, f, -1), (0, 1, 3, 2, 4, 5), result)

        def channels_last(x: Any, out: Any) -> Any:
            return functional.pixel_shuffle(x.permute(0, 3, 1, 2), f).permute(0, 2, 3, 1)

        return _permutation((n, h, w, -1, f, f), (0, 1, 4, 2, 5, 3), result, channels_last)
    n, c, h, w = shape
    result = (n, c // f**2, h * f, w * f)
    if order == "DCR":
        peers = _permutation((n, f, f, -1, h, w), (0, 3, 4, 1, 5, 2), result)
        peers.builtins.append(lambda x: x.depth_to_space(f))
        return peers
    peers = _permutation(
        (-1, f, f, h, w), (0, 3, 1, 4, 2), result, lambda x, out: functional.pixel_shuffle(x, f)
    )
    peers.builtins.append(lambda x: x.reshape((-1, f * f, h, w)).depth_to_space(f).reshape(result))
    return peers


def pixel_unshuffle(shape: Shape, factor: int) -> Peers:
    (n, c, h, w), f = shape, factor
    view, result = (-1, h // f, f, w // f, f), (n, c * f * f, h // f, w // f)
    return _permutation(
        view, (0, 2, 4, 1, 3), result, lambda x, out: functional.pixel_unshuffle(x, f)
    )


def space_to_batch(shape: Shape, block: int) -> Peers:
    (n, c, h, w), f = shape, block
    return _permutation((-1, h // f, f, w // f, f), (2, 4, 0, 1, 3), (n * f * f, c, h // f, w // f))


def batch_to_space(shape: Shape, block: int) -> Peers:
    (n, c, h, w), f = shape, block
    return _permutation((f, f, -1, h, w), (2, 3, 0, 4, 1), (n // f**2, c, h * f, w * f))


def upsample(shape: Shape, factor: int, layout: str = "NCHW") -> Peers:
    axis = layout.index("H")

    def repeat(x: Any) -> Any:
        return x.repeat(factor, axis).repeat(factor, axis + 1)

    def interpolate(x: Any, out: Any) -> Any:
        first = functional.interpolate(x.movedim(layout.index("C"), 1), scale_factor=factor)
        return first.movedim(1, layout.index("C"))

    builtins = [repeat]
    if layout == "NCHW":
        builtins.insert(0, lambda x: sym.UpSampling(x, scale=factor, sample_type="nearest"))
    return Peers(builtins, repeat, interpolate)


def cross(shape: Shape, axis: int) -> Peers:
    def from_slices(a: Any, b: Any) -> Any:
        p, q = a.split(3, axis), b.split(3, axis)
        return sym.concat(
            *(p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))), dim=axis
        )

    return Peers(
        [from_slices],
        lambda a, b: np.cross(a, b, axis=axis),
        lambda a, b, out: torch.linalg.cross(a, b, dim=axis, out=out),
        backward_reads_input=True,
    )


def sign(shape: Shape) -> Peers:
    return Peers(
        [lambda x: _surrogate((x >= 0) * 2 - 1, x.clip(-1, 1))],
        lambda x: np.copysign(1, x),
        lambda x, out: (
            _surrogate(x.sign(), x.clamp(-1, 1), _detach) if out is None else torch.sign(x, out=out)
        ),
        backward_reads_input=True,
    )


def quantize_activation(shape: Shape, bits: int) -> Peers:
    steps = 2**bits - 1
    return Peers(
        [lambda x: chained_levels(x.clip(0, 1), bits)],
        lambda x: np.rint(x.clip(0, 1) * steps) / steps,
        lambda x, out: torch.fake_quantize_per_tensor_affine(x.clamp(0, 1), 1 / steps, 0, 0, steps),
        backward_reads_input=True,
    )


def quantize_weight(shape: Shape, bits: int) -> Peers:
    if bits > 1:
        return Peers([lambda w: chained_weight(w, bits)], None, None, backward_reads_input=True)
    return Peers(
        [lambda w: _surrogate(sym.broadcast_mul(w.sign(), w.abs().mean()), w)],
        None,
        None,
        straight_through=True,
    )


def fake_quantize(shape: Shape, bits: int, signed: bool, axis: int | None = None) -> Peers:
    low, high = (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)

    def chained(x: Any, step: Any) -> Any:
        step = step.reshape([-1 if each == axis else 1 for each in range(len(shape))])
        levels = sym.contrib.round_ste(sym.broadcast_div(x, step).clip(low, high))
        return sym.broadcast_mul(levels, step)

    def learnable(x: Any, step: Any, out: Any) -> Any:
        zero = torch.zeros_like(step)
        if axis is None:
            return torch._fake_quantize_learnable_per_tensor_affine(x, step, zero, low, high)
        return torch._fake_quantize_learnable_per_channel_affine(x, step, zero, axis, low, high)

    return Peers([chained], None, learnable, backward_reads_input=True)


def quantize_gradient(shape: Shape, bits: int) -> Peers:
    """No built-in changes a gradient, so there is only the copy to compare with."""
    return Peers([], None, None)
