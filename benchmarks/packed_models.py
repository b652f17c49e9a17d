"""The contenders of the packed topic, as files, and how each is run."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.contrib.quantization import quantize_model_mkldnn
from mxnet.gluon.model_zoo.vision import resnet18_v1

from int8_peers import ONNX_INT8, on_onnx_runtime, write_float, write_int8

Inputs = dict[str, Any]

FLOAT, MXNET_INT8 = "MXNet float32", "MXNet int8"
WIDTHS = ((1, 1), (1, 2), (2, 2), (4, 4), (8, 8))
LAYER_CALLS = 8
"""One graph applies the layer to so many inputs, since a call from Python would outweigh it."""


def _random(*shape: int) -> Any:
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def images(batch: int) -> Inputs:
    return {"data": _random(batch, 3, 224, 224)}


def features() -> Inputs:
    return {f"data{i}": x.clip(0) for i, x in enumerate(_random(LAYER_CALLS, 1, 256, 14, 14))}


def write_resnets(folder: Path) -> dict[str, Path]:
    return _write_all(resnet18_v1(), images(1), ("first", "last"), folder)


def write_layers(folder: Path) -> dict[str, Path]:
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Conv2D(256, 3, padding=1))
    return _write_all(net, features(), (), folder)


def _write_all(net: Any, inputs: Inputs, skip: tuple[str, ...], folder: Path) -> dict[str, Path]:
    shapes = {name: x.shape for name, x in inputs.items()}
    example = mx.nd.array(next(iter(inputs.values())))
    mx.random.seed(0)
    net.initialize(mx.init.Xavier(magnitude=6))
    net(example)

    def traced(block: Any) -> tuple[mx.sym.Symbol, dict[str, Any]]:
        outputs = []
        for name in inputs:
            with mx.name.Prefix(name):
                outputs.append(block(mx.sym.var(name)))
        return mx.sym.Group(outputs), {k: v.data() for k, v in block.collect_params().items()}

    symbol, params = traced(net)
    files = {FLOAT: _save(folder / "float", symbol, params)}
    for weight_bits, act_bits in WIDTHS:
        name = f"W{weight_bits}A{act_bits}"
        low = mxops.nn.quantize(net, example, weight_bits, act_bits, skip, verbose=False)
        # As after training, no two layers that read one array have the same step.
        for step in low.collect_params(".*log_step").values():
            step.set_data(step.data() + mx.nd.random.uniform(0, 0.01, step.shape))
        files[name] = _save(
            folder / name, *mxops.export.to_packed(*traced(low), shapes, verbose=False)
        )
    files[ONNX_INT8] = write_int8(write_float(symbol, params, shapes, folder / "f.onnx"), [inputs])

    states = {name: params.pop(name) for name in symbol.list_auxiliary_states()}
    int8, params, states = quantize_model_mkldnn(
        symbol,
        params,
        states,
        data_names=list(inputs),
        label_names=[],
        calib_mode="naive",
        calib_data=mx.io.NDArrayIter(inputs),
        quantized_dtype="auto",
    )
    files[MXNET_INT8] = _save(folder / "int8", int8, params | states)
    return files


def _save(prefix: Path, symbol: mx.sym.Symbol, params: dict[str, Any]) -> Path:
    mx.model.save_checkpoint(str(prefix), 0, symbol, params, {})
    return prefix


def size(path: Path) -> int:
    files = [path] if path.suffix else path.parent.glob(f"{path.name}-*")
    return sum(file.stat().st_size for file in files)


def load(path: Path, inputs: Inputs) -> Callable[[], object]:
    """A call that returns once the outputs are there. MXNet's bind lets oneDNN fuse."""
    if path.suffix:
        return on_onnx_runtime(path, inputs, int(os.environ["OMP_NUM_THREADS"]))
    symbol, arrays, _ = mx.model.load_checkpoint(str(path), 0)
    arrays.update((name, mx.nd.array(x)) for name, x in inputs.items())
    states = {name: arrays.pop(name) for name in symbol.list_auxiliary_states()}
    executor = symbol.bind(mx.cpu(), arrays, aux_states=states, grad_req="null")

    def call() -> None:
        executor.forward()
        mx.nd.waitall()

    return call
