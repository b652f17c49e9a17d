"""Packed ResNet-18, and one of its layers, against fused float32 and two int8 runtimes."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from tqdm import tqdm

import packed_models as models
from memory import status_bytes
from timing import race, ratio, repeating
from topic import (
    LEAN_HEAP,
    ONE_THREAD,
    TWO_THREADS,
    WARM_HEAP,
    Case,
    Results,
    Table,
    duration,
    number,
)

TITLE = "Packed inference"
AVX2 = {"MXOPS_ISA": "avx2", "DNNL_MAX_CPU_ISA": "AVX2"}
PROCESSES = [TWO_THREADS | WARM_HEAP, ONE_THREAD | WARM_HEAP, TWO_THREADS | WARM_HEAP | AVX2]

SPEEDS = ("Batch 1", "Batch 32", "One thread", "AVX2", "One layer")
PEAKS = {"Peak, batch 1": 1, "Peak, batch 32": 32}


def _race(name: str, files: dict[str, Path], inputs: models.Inputs, rounds: int) -> Case:
    runners = {who: repeating(models.load(path, inputs)) for who, path in files.items()}
    samples = race(runners, rounds)
    return Case(name, {who: [s / len(inputs) for s in each] for who, each in samples.items()})


def _peak(path: Path, batch: int) -> float:
    """In a process of its own, which `main` is."""
    variables = {key: value for key, value in os.environ.items() if key not in WARM_HEAP}
    command = [sys.executable, __file__, str(path), str(batch)]
    return float(subprocess.check_output(command, env=variables | LEAN_HEAP))


def measure() -> Iterator[Case]:
    on_avx2 = AVX2.items() <= os.environ.items()
    with tempfile.TemporaryDirectory() as folder:
        files = models.write_resnets(Path(folder))
        if on_avx2:
            del files[models.ONNX_INT8]  # ONNX Runtime has no such setting.
        if on_avx2 or ONE_THREAD.items() <= os.environ.items():
            yield _race("AVX2" if on_avx2 else "One thread", files, models.images(1), rounds=21)
            return
        yield _race("Batch 1", files, models.images(1), rounds=41)
        yield _race("Batch 32", files, models.images(32), rounds=5)
        yield Case("File", {who: [models.size(path)] for who, path in files.items()}, "bytes")
        for name, batch in PEAKS.items():
            peaks = {who: [_peak(path, batch)] for who, path in tqdm(files.items(), name)}
            yield Case(name, peaks, "bytes")
    with tempfile.TemporaryDirectory() as folder:
        yield _race("One layer", models.write_layers(Path(folder)), models.features(), rounds=41)


def table(results: Results) -> Table:
    def speed(case: str, who: str) -> str:
        samples = results[case]
        if who == models.FLOAT:
            return duration(samples[who])
        return f"{number(ratio(samples[models.FLOAT], samples[who]))}x" if who in samples else ""

    def megabytes(case: str, who: str) -> str:
        return f"{number(median(results[case][who]) / 1e6)} MB"

    files = results["File"]
    rows = [
        [
            who,
            *(speed(case, who) for case in SPEEDS),
            megabytes("File", who)
            if who == models.FLOAT
            else f"1/{ratio(files[models.FLOAT], files[who]):.1f}",
            *(megabytes(case, who) for case in PEAKS),
        ]
        for who in files
    ]
    return Table(["", *SPEEDS, "File", *PEAKS], rows)


def main() -> None:
    """Prints by how many bytes the peak of resident memory rises, to load a model and run it."""
    inputs = models.images(int(sys.argv[2]))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status_bytes("VmRSS")
    repeating(models.load(Path(sys.argv[1]), inputs))(2)
    print(status_bytes("VmHWM") - before)


if __name__ == "__main__":
    main()
