"""ResNet-18 in stock operators, against the float net."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mxops
from mxops._graph.files import checkpoint_paths
from mxops.export._checkpoint import export_checkpoint

import mxnet as mx
import numpy as np
from mxnet.gluon.model_zoo import vision

from timing import Runner, race, ratio, repeating
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, duration, number

TITLE = "Export"
PROCESSES = [TWO_THREADS | WARM_HEAP]

IMAGE = np.random.default_rng(0).normal(size=(1, 3, 224, 224)).astype(np.float32)
SHAPES = {"data": IMAGE.shape}
FLOAT = "float32"


def _save_checkpoints(folder: Path) -> None:
    mx.random.seed(0)
    net, image = vision.resnet18_v1(), mx.nd.array(IMAGE)
    net.initialize(mx.init.Xavier())
    net(image)
    nets = {
        FLOAT: net,
        "W2A2": mxops.nn.convert(net, 2, 2, verbose=False),
        "W8A8": mxops.nn.quantize(net, image, 8, 8, ("first", "last"), verbose=False),
    }
    for name, each in nets.items():
        each.hybridize()
        each(image)
        each.export(str(folder / name))


def _on_mxnet(symbol_path: Path, parameters_path: Path) -> tuple[Runner, int]:
    """Bound for inference as `Module` does, with oneDNN's fusions."""
    executor = mx.sym.load(str(symbol_path)).simple_bind(mx.cpu(), grad_req="null", **SHAPES)
    arrays: dict[str, Any] = {**executor.arg_dict, **executor.aux_dict}
    for name, array in mx.nd.load(str(parameters_path)).items():
        arrays[name.partition(":")[2]][:] = array
    arrays["data"][:] = IMAGE
    return repeating(lambda: executor.forward()[0].wait_to_read()), parameters_path.stat().st_size


def measure() -> Iterator[Case]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _save_checkpoints(folder)
        low_bit, plain = folder / "W2A2", folder / "plain.json"
        export_checkpoint(str(low_bit), 0, SHAPES, "builtin", plain, verified=False)
        on_mxnet = {
            FLOAT: _on_mxnet(*checkpoint_paths(folder / FLOAT, 0)),
            "W2A2": _on_mxnet(plain, checkpoint_paths(low_bit, 0)[1]),
        }
        for name in ("W2A2", "W8A8"):
            folded = folder / f"{name}, folded"
            export_checkpoint(str(folder / name), 0, SHAPES, "builtin", folded, fold=True)
            on_mxnet[folded.name] = _on_mxnet(*checkpoint_paths(folded, 0))
        yield Case("builtin", race({name: run for name, (run, _) in on_mxnet.items()}, rounds=15))
        yield Case("builtin file", {name: [size] for name, (_, size) in on_mxnet.items()}, "bytes")


def table(results: Results) -> Table:
    rows, times, sizes = [], results["builtin"], results["builtin file"]
    for name, samples in times.items():
        size = sizes[name][0]
        speed = duration(samples), number(ratio(samples, times[FLOAT]))
        rows.append([name, *speed, f"{number(size / 1e6)} MB", number(size / sizes[FLOAT][0])])
    return Table(["Net", "Time", "Times float's", "File", "Times float's"], rows)
