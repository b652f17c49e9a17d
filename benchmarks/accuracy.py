"""Trained models, quantized with the defaults and packed, beside ONNX Runtime's int8."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mxops
from mxops._core import Array

import mxnet as mx
import numpy as np

from accuracy_tasks import Task, tasks
from int8_peers import ONNX_INT8, onnx_runtime_session, write_float, write_int8
from topic import FOLDER_VARIABLES, TWO_THREADS, Case, Results, Table, duration

TITLE = "Accuracy without training"
PROCESSES = [TWO_THREADS]

COLUMNS = ("W8A8", "W4A8", "W4A6", "W4A4", ONNX_INT8)
BATCH = 8
TIMED = "ResNet-18: quantize"


def _outputs(run: Callable[[Array], Array], inputs: Array) -> Array:
    return np.concatenate([run(inputs[at : at + BATCH]) for at in range(0, len(inputs), BATCH)])


def _on_mxnet(net: Any, inputs: Array) -> Array:
    return _outputs(lambda x: net(mx.nd.array(x)).asnumpy(), inputs)


def _cases(task: Task, folder: Path) -> Iterator[Case]:
    shapes = {"data": (1, *task.test.shape[1:])}
    exact, outputs, seconds = _on_mxnet(task.net, task.test), {}, {}
    for widths in task.widths:
        name, start = "W{}A{}".format(*widths), time.perf_counter()
        low_bit = mxops.nn.quantize(task.net, task.calibration, *widths, verbose=False)
        seconds[name] = [time.perf_counter() - start]
        mxops.save(mxops.export.to_packed(low_bit, low_bit, shapes, verbose=False), folder / name)
        outputs[name] = _on_mxnet(mxops.load(folder / name), task.test)

    samples = [{"data": sample[None]} for sample in task.calibration]
    free = {"data": (2, 3)} if task.test.shape[1:] != task.calibration.shape[1:] else None
    path = write_int8(write_float(task.net, task.net, shapes, folder / "float.onnx", free), samples)
    session = onnx_runtime_session(path, threads=2)
    outputs[ONNX_INT8] = _outputs(lambda x: session.run(None, {"data": x})[0], task.test)

    for title, score in task.scores.items():
        found = {name: [score(each, exact)] for name, each in outputs.items()}
        yield Case(f"{task.name}: {title}", found, "score")
    yield Case(f"{task.name}: quantize", seconds)


def measure() -> Iterator[Case]:
    for task in tasks(*(Path(os.environ[name]) for name in FOLDER_VARIABLES.values())):
        with tempfile.TemporaryDirectory() as scratch:
            yield from _cases(task, Path(scratch))


def table(results: Results) -> Table:
    rows = []
    for case, scores in results.items():
        if not case.endswith("quantize"):
            digits = 3 if "cosine" in case else 2 if "dB" in case else 1
            cells = (f"{scores[name][0]:.{digits}f}" if name in scores else "" for name in COLUMNS)
            rows.append([case, *cells])
    longest = max(results[TIMED].values())
    return Table(["", *COLUMNS], rows, f"Quantizing ResNet-18 takes up to {duration(longest)}.")
