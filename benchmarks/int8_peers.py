"""The int8 that a user could have without mxops: ONNX Runtime's quantizer, and two runtimes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mxops
from mxops._core import Array

import onnxruntime
from onnxruntime import quantization

Inputs = Mapping[str, Array]
Call = Callable[[], Sequence[Array]]
"""Returns the outputs, once they are there."""

ONNX_INT8, OPENVINO_INT8 = "ONNX Runtime int8", "OpenVINO int8"


def write_float(
    symbol: Any, params: Any, shapes: Mapping[str, Sequence[int]], path: Path, free: Any = None
) -> Path:
    mxops.export.to_onnx(symbol, params, shapes, path, None, free, verify=False, verbose=False)
    return path


def write_int8(float_file: Path, samples: Sequence[Inputs]) -> Path:
    """By `quantize_static`, as ONNX Runtime advises for this processor. It goes beside the file."""

    class Calibration(quantization.CalibrationDataReader):
        batches = iter(samples)

        def get_next(self) -> Inputs | None:
            return next(self.batches, None)

    merged, int8 = (float_file.with_suffix(f".{stage}.onnx") for stage in ("merged", "int8"))
    quantization.quant_pre_process(float_file, merged, skip_symbolic_shape=True)
    quantization.quantize_static(
        merged,
        int8,
        Calibration(),
        per_channel=True,
        reduce_range="vnni" not in Path("/proc/cpuinfo").read_text(),  # Or it would saturate.
        activation_type=quantization.QuantType.QUInt8,
    )
    return int8


def onnx_runtime_session(path: Path, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads may spin during a call, but not into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def on_onnx_runtime(path: Path, inputs: Inputs, threads: int) -> Call:
    session = onnx_runtime_session(path, threads)
    return lambda: session.run(None, inputs)


def on_openvino(path: Path, inputs: Inputs, threads: int) -> Call:
    """Compiled for the inputs' shapes. Floats are float32, where its default may be bfloat16."""
    # Its converter, which is optional, would load a package that reports usage over the network.
    sys.modules.update(dict.fromkeys(("openvino.tools.ovc", "openvino_telemetry")))  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()
