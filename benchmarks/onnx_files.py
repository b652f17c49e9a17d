"""W8A8 models as ONNX files, beside the float file and that of ONNX Runtime's own quantizer."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

import mxops
from mxops._calibration.closeness import closeness
from mxops._core import Array

import mxnet as mx

from int8_peers import on_onnx_runtime, on_openvino, write_float, write_int8
from real_models import RealModel, real_model
from timing import race, ratio, repeating
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, duration, number

TITLE = "ONNX files"
PROCESSES = [TWO_THREADS | WARM_HEAP]

MODELS = ("ResNet-18", "MobileNetV2", "SqueezeNet", "DnCNN", "CARN", "MobileFaceNet")
RUNTIMES = {"ONNX Runtime": on_onnx_runtime, "OpenVINO": on_openvino}
FLOAT, PEER, WITH_DATA, WITHOUT = "float32", "`quantize_static`", "With `data`", "Without"
MODEL = "The quantized model"
THREADS, ROUNDS = 2, 21


def write_files(model: RealModel, low_bit: mx.gluon.Block, folder: Path) -> dict[str, Path]:
    files = {FLOAT: write_float(model.net, model.net, model.shapes, folder / "float.onnx")}
    files[PEER] = write_int8(files[FLOAT], [{"data": x[None]} for x in model.calibration])
    for name, data in {WITH_DATA: model.calibration, WITHOUT: None}.items():
        files[name] = folder / f"{len(files)}.onnx"
        mxops.export.to_onnx(low_bit, low_bit, model.shapes, files[name], data=data, verbose=False)
    return files


def decibels(
    model: RealModel, low_bit: mx.gluon.Block, files: dict[str, Path]
) -> dict[str, list[float]]:
    exact, simulated = (net(mx.nd.array(model.test)).asnumpy() for net in (model.net, low_bit))
    outputs: dict[str, Array] = {MODEL: simulated}
    for name in (PEER, WITH_DATA, WITHOUT):
        outputs[name] = on_onnx_runtime(files[name], {"data": model.test}, THREADS)()[0]
    return {
        name: [closeness([[found]], [[exact]], [model.test]).decibels]
        for name, found in outputs.items()
    }


def times(name: str, files: dict[str, Path], sample: Array) -> Iterator[Case]:
    for runtime, load in RUNTIMES.items():
        calls = {who: load(path, {"data": sample}, THREADS) for who, path in files.items()}
        yield Case(
            f"{name}: {runtime}",
            race({who: repeating(call) for who, call in calls.items()}, ROUNDS),
        )


def measure() -> Iterator[Case]:
    for name in MODELS:
        model = real_model(name)
        low_bit = mxops.nn.quantize(model.net, model.calibration, verbose=False)
        with tempfile.TemporaryDirectory() as folder:
            files = write_files(model, low_bit, Path(folder))
            if model.is_trained:
                yield Case(f"{name}: closeness", decibels(model, low_bit, files), "dB")
            yield from times(name, files, model.test[:1])


def table(results: Results) -> Table:
    rows = []
    for name in MODELS:
        ours, theirs = (results[f"{name}: {runtime}"] for runtime in RUNTIMES)
        ratios = [(ours, WITH_DATA, FLOAT), (ours, WITH_DATA, PEER), (ours, WITHOUT, FLOAT)]
        ratios += [(theirs, WITH_DATA, FLOAT), (theirs, WITH_DATA, PEER), (theirs, WITHOUT, FLOAT)]
        cells = [number(ratio(each[above], each[below])) for each, above, below in ratios]
        found = results.get(f"{name}: closeness")
        pairs = [
            f"{found[file][0]:.1f} / {found[other][0]:.1f}" if found else ""
            for file, other in ((WITH_DATA, PEER), (WITHOUT, MODEL))
        ]
        rows.append(
            [name, duration(ours[FLOAT]), *cells[:3], *pairs, duration(theirs[FLOAT]), *cells[3:]]
        )
    speeds = "`data` / float", "`data` / peer", "None / float"
    decibel_columns = "dB: `data` / peer", "dB: none / model"
    return Table(
        ["", "ONNX Runtime, float", *speeds, *decibel_columns, "OpenVINO, float", *speeds], rows
    )
