"""Runs the benchmarks, and writes a table per topic. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import report
import tradeoff
from topic import FOLDER_VARIABLES, PREPARED, Case, Topic

TOPICS = [
    "accuracy",
    "operators",
    "kernels",
    "sizes",
    "calls",
    "extend",
    "training",
    "export",
    "onnx_files",
    "memory",
    "packed",
]
"""Modules of this folder. topic.py says what each provides."""

DOCS = Path(__file__).parent.parent / "docs"


def load(name: str) -> Topic:
    return importlib.import_module(name)


def measure_apart(name: str, settings: dict[str, str]) -> list[Case]:
    """In a process of its own, because OpenMP and the allocator read their settings once."""
    with tempfile.NamedTemporaryFile("r") as file:
        command = [sys.executable, __file__, "--measure-into", name, file.name]
        variables = {**os.environ, "MXNET_SUBGRAPH_VERBOSE": "0", **settings}
        if subprocess.run(command, env=variables, check=False).returncode:
            sys.exit(f"The topic {name} failed.")
        return [Case(*fields) for fields in json.load(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=TOPICS, default=TOPICS, help="default: all topics")
    add("--models", type=Path, metavar="DIR", help="the trained checkpoints")
    add("--photos", type=Path, metavar="DIR", help="for accuracy: a photo of each ImageNet class")
    add("--gpu", action="store_true", help="time the GPU path, in place of those topics")
    add("--out", type=Path, default=Path("out/bench"), metavar="DIR")
    add("--update-docs", action="store_true", help="also put these topics' results in docs/")
    add("--measure-into", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure_into:
        name, path = args.measure_into
        Path(path).write_text(json.dumps(list(load(name).measure())))
        return

    scratch = tempfile.TemporaryDirectory()
    os.environ.setdefault(PREPARED, scratch.name)
    args.out.mkdir(parents=True, exist_ok=True)
    folders = {variable: getattr(args, flag) for flag, variable in FOLDER_VARIABLES.items()}
    os.environ.update((variable, str(folder)) for variable, folder in folders.items() if folder)
    for name in ["gpu"] if args.gpu else args.only:
        if name == "accuracy" and None in folders.values():
            print("Skipping accuracy, which needs --models and --photos.", file=sys.stderr)
            continue
        topic = load(name)
        cases = [case for settings in topic.PROCESSES for case in measure_apart(name, settings)]
        print(f"## {topic.TITLE}\n\n{report.write(args.out, name, topic, cases)}", flush=True)
        if args.update_docs:
            report.write(DOCS, name, topic, cases)
    for folder in [args.out, *[DOCS] * args.update_docs]:
        tradeoff.draw(folder)


if __name__ == "__main__":
    main()
