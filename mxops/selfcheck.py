"""``mxops check``: trains through each operator, beside the same net in MXNet's own operators."""

from __future__ import annotations

import contextlib
import io
import platform
from collections.abc import Callable
from typing import Any

import mxops
from mxops._runtime import backend, bridge, host_patch

import mxnet as mx
import numpy as np
from mxnet import nd

Layer = Callable[[Any], Any]

STEPS = 3
TOLERANCE = 1e-3
CHANNELS = 16
"""Enough for oneDNN to choose the blocked layout that the host patch is about."""


def _surrogate(value: Any, differentiated: Any) -> Any:
    """`value`, with the gradient of `differentiated`."""
    return nd.stop_gradient(value) + (differentiated - nd.stop_gradient(differentiated))


def _two_bits(x: Any) -> Any:
    return _surrogate(nd.round(x * 3) / 3, x)


def _two_bit_weight(w: Any) -> Any:
    top = nd.stop_gradient(w.tanh().abs().max())
    return 2 * _two_bits(nd.broadcast_div(w.tanh(), 2 * top) + 0.5) - 1


def _cross(a: Any, b: Any) -> Any:
    def roll(x: Any, by: int) -> Any:
        return nd.concat(x.slice_axis(3, by, 3), x.slice_axis(3, 0, by), dim=3)

    return roll(a, 1) * roll(b, 2) - roll(a, 2) * roll(b, 1)


def _swapped(move: Layer) -> Layer:
    """Applies a move between channels and space to the batch instead."""
    return lambda x: move(x.swapaxes(0, 1)).swapaxes(0, 1)


def _narrow(x: Any) -> Any:
    return x.slice_axis(3, 0, 3)


PAIRS: dict[str, tuple[Layer, Layer]] = {
    "tanh": (mxops.tanh, nd.tanh),
    "clip": (mxops.clip, lambda x: x.clip(0, 1)),
    "round": (mxops.round, lambda x: _surrogate(x.round(), x)),
    "amax": (lambda x: mxops.amax(x, 3, True), lambda x: x.max(3, keepdims=True)),
    "channel_mean": (lambda x: mxops.channel_mean(x, True), lambda x: x.mean((2, 3), True)),
    "norm": (lambda x: mxops.norm(x, 2, 3, True), lambda x: x.norm(axis=3, keepdims=True)),
    "pixel_shuffle": (lambda x: mxops.pixel_shuffle(x, 2, "DCR"), lambda x: x.depth_to_space(2)),
    "pixel_unshuffle": (
        lambda x: mxops.pixel_unshuffle(x, 2, "DCR"),
        lambda x: x.space_to_depth(2),
    ),
    "upsample": (lambda x: mxops.upsample(x, 2), lambda x: x.repeat(2, 2).repeat(2, 3)),
    "space_to_batch": (
        lambda x: mxops.space_to_batch(x, 2),
        _swapped(lambda x: x.space_to_depth(2)),
    ),
    "batch_to_space": (
        lambda x: mxops.batch_to_space(x, 2),
        _swapped(lambda x: x.depth_to_space(2)),
    ),
    "cross": (
        lambda x: mxops.cross(_narrow(x), _narrow(x * x)),
        lambda x: _cross(_narrow(x), _narrow(x * x)),
    ),
    "debug": (mxops.debug, nd.identity),
    "sign": (mxops.sign, lambda x: _surrogate(2 * (x >= 0) - 1, x.clip(-1, 1))),
    "quantize_activation": (
        lambda x: mxops.quantize_activation(x, 2),
        lambda x: _two_bits(x.clip(0, 1)),
    ),
    "quantize_weight": (lambda x: mxops.quantize_weight(x, 2), _two_bit_weight),
    "quantize_gradient": (lambda x: mxops.quantize_gradient(x, 16), nd.identity),
}


def _convolve(x: Any, weight: Any) -> Any:
    return nd.Convolution(x, weight, kernel=(3, 3), pad=(1, 1), num_filter=CHANNELS, no_bias=True)


def _step(layer: Layer, x: Any, weights: list[Any]) -> list[Any]:
    """The output and the gradients of convolution, layer, convolution."""
    with mx.autograd.record():
        output = _convolve(layer(_convolve(x, weights[0])), weights[1])
        loss = (output - 1).square().mean()
    loss.backward()
    return [array.asnumpy() for array in (output, *(weight.grad for weight in weights))]


def training_error(layer: Layer, reference: Layer, context: mx.Context) -> float:
    """The largest relative difference in outputs and gradients over a few steps of SGD."""
    random = np.random.default_rng(0)
    x = nd.array(random.normal(size=(4, CHANNELS, 4, 4)), context)
    weights = [
        nd.array(random.normal(scale=0.1, size=(CHANNELS, inputs, 3, 3)), context)
        for inputs in (CHANNELS, reference(x).shape[1])
    ]
    for weight in weights:
        weight.attach_grad()
    errors = []
    for _ in range(STEPS):
        for wanted, found in zip(_step(reference, x, weights), _step(layer, x, weights)):
            errors.append(np.abs(found - wanted).max() / np.abs(wanted).max())
        for weight in weights:
            weight[:] -= 0.05 * weight.grad
    return float(np.max(errors))


def _describe() -> dict[str, object]:
    features = mx.runtime.Features()
    enabled = [name for name in ("CUDA", "CUDNN", "MKLDNN", "OPENMP") if features.is_enabled(name)]
    build = host_patch.known_build() or f"{mx.__version__}, an unrecognised build"
    on_kernels = backend.current() != backend.ND
    return {
        "mxops": f"{mxops.__version__}, Python {platform.python_version()}, NumPy {np.__version__}",
        "MXNet": f"{build} ({', '.join(enabled)})",
        "Instruction set": backend.current() if on_kernels else "none: the nd formulas are in use",
        "Threads": bridge.kernel_threads(),
        "Host patch": host_patch.state,
    }


def usable_gpus() -> list[mx.Context]:
    try:
        return [mx.gpu()] if mx.context.num_gpus() else []
    except mx.MXNetError:  # A CUDA build without a working driver.
        return []


def run_checks() -> bool:
    for name, fact in _describe().items():
        print(f"{name + ':':17}{fact}")
    failures = 0
    for context in [mx.cpu(), *usable_gpus()]:
        print(f"\nRelative error over {STEPS} training steps on {context}:")
        for name, (layer, reference) in PAIRS.items():
            with contextlib.redirect_stdout(io.StringIO()):  # For debug's reports.
                error = training_error(layer, reference, context)
            agrees = error <= TOLERANCE
            failures += not agrees
            print(f"  {name:21}{error:8.1e}  {'ok' if agrees else 'MISMATCH'}")
    print(f"\n{failures} operators gave wrong results." if failures else "\nAll operators agree.")
    return not failures
