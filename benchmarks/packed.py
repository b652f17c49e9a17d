"""Packed models, against the faster of OpenVINO's and ONNX Runtime's int8."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import mxops
from mxops._core import Array
from mxops._runtime import backend

import mxnet as mx
import numpy as np
from tqdm import tqdm

import int8_peers
from int8_peers import ONNX_INT8, OPENVINO_INT8
from memory import status_bytes
from real_models import real_model
from timing import race, ratio, repeating
from topic import (
    LEAN_HEAP,
    ONE_THREAD,
    PREPARED,
    TWO_THREADS,
    WARM_HEAP,
    Case,
    Results,
    Table,
    duration,
    number,
)

TITLE = "Packed inference"

ALL_WIDTHS = ("W8A8", "W4A6", "W4A4", "W2A2", "W1A1")
RESNET = "ResNet-18"
WIDTHS = {
    **dict.fromkeys((RESNET, "Ten layers"), ALL_WIDTHS),
    **dict.fromkeys(("DnCNN", "LapSRN", "CARN", "U-Net"), ALL_WIDTHS[:3]),
    **dict.fromkeys(("MobileNetV2", "SqueezeNet", "MobileFaceNet"), ALL_WIDTHS[:1]),
}
FEWER_SAMPLES = {"CARN": 4, "U-Net": 4}
"""These would take minutes for each width, and only their speed is measured."""
FILE, FLOAT, WITH_AMX = f"{RESNET}, file against float's", "float32", ", AMX"
PEAKS = {"CARN at 480x270, peak memory": (270, 480), "CARN at 960x540, peak memory": (540, 960)}

*_, WITHOUT_AMX = (name for name in backend.instruction_sets() if name != "amx")
VNNI = {"MXOPS_ISA": WITHOUT_AMX, "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_VNNI"}
AVX2 = {"MXOPS_ISA": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
SETTINGS = [TWO_THREADS | VNNI, ONE_THREAD | VNNI]
SETTINGS += [TWO_THREADS | AVX2] * (WITHOUT_AMX != "avx2")
SETTINGS += [TWO_THREADS] * ("amx" in backend.instruction_sets())
PROCESSES = [each | WARM_HEAP for each in SETTINGS]


def _folder(name: str) -> Path:
    """With the model in every form, and an input. The first process that asks makes them."""
    folder = Path(os.environ[PREPARED], name)
    if not (folder / "input.npy").exists():
        folder.mkdir(parents=True, exist_ok=True)
        model = real_model(name)
        samples = model.calibration[: FEWER_SAMPLES.get(name)]
        plain = int8_peers.write_float(model.net, model.net, model.shapes, folder / "model.onnx")
        int8_peers.write_int8(plain, [{"data": sample[None]} for sample in samples])
        mxops.save(model.net, folder / FLOAT)
        for width in tqdm(WIDTHS[name], name):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*ruined")  # As 1 bit is, until it is trained.
                bits = int(width[1]), int(width[3])
                low = mxops.nn.quantize(model.net, samples, *bits, verbose=False)
            mxops.save(
                mxops.export.to_packed(low, low, model.shapes, verbose=False), folder / width
            )
        np.save(folder / "input.npy", model.test[:1])
    return folder


def _on_mxops(prefix: Path, x: Array) -> Callable[[], object]:
    block, array = mxops.load(prefix), mx.nd.array(x)
    return lambda: block(array).wait_to_read()


def _race(name: str, setting: str = "", batch: int = 1, rounds: int = 41) -> Case:
    folder, threads = _folder(name), int(os.environ["OMP_NUM_THREADS"])
    x = np.load(folder / "input.npy").repeat(batch, axis=0)
    peer = folder / "model.int8.onnx", {"data": x}, threads
    calls: dict[str, Callable[[], object]] = {OPENVINO_INT8: int8_peers.on_openvino(*peer)}
    if not AVX2.items() <= os.environ.items():  # It cannot be held back.
        calls[ONNX_INT8] = int8_peers.on_onnx_runtime(*peer)
    calls |= {width: _on_mxops(folder / width, x) for width in WIDTHS[name]}
    runners = {who: repeating(call) for who, call in calls.items()}
    return Case(f"{name}{setting}{WITH_AMX * (backend.current() == 'amx')}", race(runners, rounds))


@contextlib.contextmanager
def _beside_a_busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            yield
        finally:
            busy.kill()


def _peak(prefix: Path, size: tuple[int, int]) -> float:
    """In a process of its own, which `main` is."""
    variables = {key: value for key, value in os.environ.items() if key not in WARM_HEAP}
    command = [sys.executable, __file__, str(prefix), *map(str, size)]
    return float(subprocess.check_output(command, env=variables | LEAN_HEAP))


def measure() -> Iterator[Case]:
    if AVX2.items() <= os.environ.items():
        yield _race(RESNET, ", AVX2", rounds=21)
        return
    if ONE_THREAD.items() <= os.environ.items():
        yield _race(RESNET, ", one thread", rounds=21)
        return
    yield from (_race(name, rounds=121 if name == RESNET else 41) for name in WIDTHS)
    yield _race(RESNET, ", batch 32", batch=32, rounds=9)
    with _beside_a_busy_process():
        yield _race(RESNET, ", beside a busy process", rounds=21)
    if VNNI.items() <= os.environ.items():
        files = {who: _folder(RESNET).glob(f"{who}-*") for who in (FLOAT, *ALL_WIDTHS)}
        sizes = {who: [float(sum(f.stat().st_size for f in each))] for who, each in files.items()}
        yield Case(FILE, sizes, "bytes")
        for name, size in PEAKS.items():
            peaks = {width: [_peak(_folder("CARN") / width, size)] for width in WIDTHS["CARN"]}
            yield Case(name, peaks, "bytes")


def faster_peer(results: Results, case: str) -> str:
    peers = results[case].keys() & {ONNX_INT8, OPENVINO_INT8}
    return min(peers, key=lambda who: median(results[case][who]))


def speed(results: Results, case: str, who: str) -> float:
    return ratio(results[case][faster_peer(results, case)], results[case][who])


def table(results: Results) -> Table:
    def cell(case: str, width: str | None) -> str:
        samples = results[case]
        if width is None:
            return "" if case in (FILE, *PEAKS) else duration(samples[faster_peer(results, case)])
        if width not in samples:
            return ""
        if case == FILE:
            return f"1/{ratio(samples[FLOAT], samples[width]):.1f}"
        if case in PEAKS:
            return f"{number(samples[width][0] / 1e6)} MB"
        return f"{speed(results, case, width):.2f}"

    def both(case: str, width: str | None) -> str:
        with_amx = cell(case + WITH_AMX, width) if case + WITH_AMX in results else ""
        return cell(case, width) + (with_amx and f" ({with_amx})")

    cases = sorted(
        (c for c in results if not c.endswith(WITH_AMX)), key=(FILE, *PEAKS).__contains__
    )
    rows = [[case, *(both(case, width) for width in (*ALL_WIDTHS, None))] for case in cases]
    return Table(["", *ALL_WIDTHS, "The peer's time"], rows)


def main() -> None:
    """Prints by how many bytes the peak of resident memory rises, to load a model and run it."""
    x = np.random.default_rng(0).random((1, 3, *map(int, sys.argv[2:])), np.float32)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    repeating(_on_mxops(Path(sys.argv[1]), x))(2)
    print(status_bytes("VmHWM") - before)


if __name__ == "__main__":
    main()
