"""``mxops check``: trains through each operator, beside the same net in MXNet's own operators."""

from __future__ import annotations

import contextlib
import io
import platform
from collections.abc import Callable
from typing import Any

import mxops
from mxops._core import Operator, Shape, Spec, registry
from mxops._runtime import backend, bridge, engine, host_patch, quota
from mxops._runtime.calling import apply

import mxnet as mx
import numpy as np
from mxnet import nd

Layer = Callable[[Any], Any]

STEPS = 3
TOLERANCE = 1e-3
CHANNELS = 16
"""Enough for oneDNN to choose the blocked layout that the host patch is about."""
PACKED_SHAPE = (2, 64, 9, 10)


def _layers(operator: type[Operator], device: mx.Context) -> tuple[Layer, Layer, Layer]:
    """As a Custom node, inline, and in stock operators with the noise or the printing left out."""
    prop = operator(**operator.example)
    first = Spec(prop.example_shape, "float32")
    specs = prop.complete([first, *(Spec() for _ in prop.arguments[1:])])[0]
    random = np.random.default_rng(1)
    others = [nd.array(random.uniform(0.5, 1, spec.shape), device) for spec in specs[1:]]
    shapes = {name: spec.shape or () for name, spec in zip(prop.arguments, specs)}
    node = apply(operator, *map(mx.sym.var, prop.arguments), name=None, **operator.example)
    inlined = mxops.inline(node, shapes)
    has_stock_gradient = not (prop.draws_noise or prop.observes)
    stock = inlined if has_stock_gradient else mxops.export.to_builtin(node, shapes)

    def layer(graph: mx.sym.Symbol) -> Layer:
        cached = nd.CachedOp(graph, [("inline_limit", 0)])
        places = [prop.arguments.index(name) for name in graph.list_inputs()]
        return lambda x: cached(*([x, *others][place].as_in_context(x.context) for place in places))

    return layer(node), layer(inlined), layer(stock)


def _convolve(x: Any, weight: Any) -> Any:
    return nd.Convolution(x, weight, kernel=(3, 3), pad=(1, 1), num_filter=CHANNELS, no_bias=True)


def _step(layer: Layer, x: Any, weights: list[Any]) -> list[Any]:
    """The output and the gradients of convolution, layer, convolution."""
    with mx.autograd.record():
        output = _convolve(layer(_convolve(x, weights[0])), weights[1])
        loss = (output - 1).square().mean()
    loss.backward()
    return [array.asnumpy() for array in (output, *(weight.grad for weight in weights))]


def training_error(layer: Layer, reference: Layer, shape: Shape, device: mx.Context) -> float:
    """The largest relative difference in outputs and gradients over a few steps of SGD."""
    random = np.random.default_rng(0)
    x = nd.array(random.normal(size=shape), device)
    weights = [
        nd.array(random.normal(scale=0.1, size=(CHANNELS, inputs, 3, 3)), device)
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


def _errors(operator: type[Operator], device: mx.Context) -> dict[str, float]:
    """By path. The stock operators that they are held to run on the CPU."""

    def error(path: int) -> float:
        layer, stock = _layers(operator, device)[path], _layers(operator, mx.cpu())[2]
        return training_error(
            layer,
            lambda x: stock(x.copyto(mx.cpu())).copyto(device),
            operator.example_shape,
            device,
        )

    errors = {}
    if device.device_type == "cpu" and backend.current() != backend.ND:
        errors["kernel"] = error(0)
    with backend.using(backend.ND):
        errors["formula"] = error(0)
    if device.device_type != "cpu":
        errors["inline"] = error(1)
    return errors


def _low_bit_net() -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """A layer for each of the engine's methods. Steps are powers of two, so no float rounds."""
    random, x = np.random.default_rng(0), mx.sym.var("data")
    params = {"step": nd.array([0.25])}
    step = mx.sym.var("step", shape=(1,))
    for place, (bits, groups) in enumerate([(8, 1), (4, 1), (1, 1), (8, PACKED_SHAPE[1])]):
        shape = PACKED_SHAPE[1], PACKED_SHAPE[1] // groups, 3, 3
        params[f"weight{place}"] = nd.array(random.normal(size=shape))
        weight = mxops.fake_quantize(mx.sym.var(f"weight{place}", shape=shape), step, bits, True)
        window = {"kernel": (3, 3), "pad": (1, 1), "num_group": groups, "no_bias": True}
        data = mxops.fake_quantize(x, step, bits, True)
        x = mx.sym.Convolution(data, weight, num_filter=shape[0], **window) / 16
    return x, params


def _engine_errors() -> dict[str, float]:
    """By each method that this processor has."""
    net, params = _low_bit_net()
    x = np.random.default_rng(1).normal(size=PACKED_SHAPE).astype(np.float32)
    arrays = {**params, "data": nd.array(x)}
    wanted = nd.CachedOp(net)(*(arrays[name] for name in net.list_inputs())).asnumpy()
    packed, stored = mxops.export.to_packed(
        net, params, {"data": x.shape}, verify=False, verbose=False
    )
    (numbers,), text = stored.values(), packed.attr("steps")
    errors = {}
    for method in engine.PREFERENCES[1:]:
        found, steps = engine.run(text, numbers.asnumpy(), [x], [x.shape], preference=method)
        if any(step.method.decode() == method for step in steps):
            errors[method] = float(
                np.abs(found.reshape(wanted.shape) - wanted).max() / np.abs(wanted).max()
            )
    return errors


def _report(name: str, errors: dict[str, float]) -> bool:
    agrees = all(error <= TOLERANCE for error in errors.values())
    cells = "".join(f"{path} {error:7.1e}  " for path, error in errors.items())
    print(f"  {name:24}{cells}{'ok' if agrees else 'MISMATCH'}")
    return agrees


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
        "CPU quota": "none" if (cores := quota.cores()) is None else f"{cores:g} cores",
    }


def run_checks() -> bool:
    for name, fact in _describe().items():
        print(f"{name + ':':17}{fact}")
    failures = 0
    for device in [mx.cpu(), *backend.usable_gpus()]:
        print(f"\nRelative error over {STEPS} training steps on {device}:")
        for function, operator in registry.public_functions().items():
            with contextlib.redirect_stdout(io.StringIO()):  # For debug's reports.
                errors = _errors(operator, device)
            failures += not _report(function.__name__, errors)
    print("\nRelative error of a packed model, by method:")
    with mx.cpu():
        failures += not _report("program", _engine_errors())
    print(f"\n{failures} operators gave wrong results." if failures else "\nAll operators agree.")
    return not failures
