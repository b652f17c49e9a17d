"""The contenders of the packed topic, as files, and how each is run."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx
import numpy as np
import onnxruntime
from mxnet import gluon
from mxnet.contrib.quantization import quantize_model_mkldnn
from mxnet.gluon.model_zoo.vision import resnet18_v1
from onnxruntime import quantization

Inputs = dict[str, Any]

FLOAT, MXNET_INT8, ONNX_INT8 = "MXNet float32", "MXNet int8", "ONNX Runtime int8"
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
    files[ONNX_INT8] = write_onnx_int8(symbol, params, [inputs], folder)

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


def write_onnx_int8(
    symbol: Any, params: Any, samples: list[Inputs], folder: Path, dynamic_axes: Any = None
) -> Path:
    """By ONNX Runtime's own tool, from the float model, and with every layer in int8."""

    class Calibration(quantization.CalibrationDataReader):
        batches = iter(samples)

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    original, merged, int8 = (folder / f"{name}.onnx" for name in ("float", "merged", "int8"))
    shapes = {name: x.shape for name, x in samples[0].items()}
    mxops.export.to_onnx(
        symbol, params, shapes, original, None, dynamic_axes, verify=False, verbose=False
    )
    quantization.quant_pre_process(original, merged, skip_symbolic_shape=True)
    quantization.quantize_static(
        merged, int8, Calibration(), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    return int8


def size(path: Path) -> int:
    files = [path] if path.suffix else path.parent.glob(f"{path.name}-*")
    return sum(file.stat().st_size for file in files)


def load(path: Path, inputs: Inputs) -> Callable[[], object]:
    """A call that returns once the outputs are there. MXNet's bind lets oneDNN fuse."""
    if path.suffix:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
        # Its threads may spin during a call, but not into the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return lambda: session.run(None, inputs)
    symbol, arrays, _ = mx.model.load_checkpoint(str(path), 0)
    arrays.update((name, mx.nd.array(x)) for name, x in inputs.items())
    states = {name: arrays.pop(name) for name in symbol.list_auxiliary_states()}
    executor = symbol.bind(mx.cpu(), arrays, aux_states=states, grad_req="null")

    def call() -> None:
        executor.forward()
        mx.nd.waitall()

    return call
