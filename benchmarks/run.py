"""Runs all benchmarks, and writes a table and a chart. docs/benchmarks.md has the method."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rows import GROUPS, SIX

DOCS = Path(__file__).parent.parent / "docs"
RESULTS_HEADING = "## Results\n"
# The allocator keeps what is freed, so that no contender pays for page faults.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# It hands back all but small blocks, so that the peak is the peak of what is in use.
LEAN_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}

# OpenMP and the allocator read their settings once, so each part has a process of its own.
PARTS = {
    "two threads": {"OMP_NUM_THREADS": "2", **WARM_HEAP},
    "one thread": {"OMP_NUM_THREADS": "1", **WARM_HEAP},
    "calls": {"OMP_NUM_THREADS": "2"},
    "training": {"OMP_NUM_THREADS": "2", **WARM_HEAP},
    "memory": {"OMP_NUM_THREADS": "2", **LEAN_HEAP},
}


def measure(part: str) -> Any:
    importlib.import_module("mxops")
    if part in ("calls", "training"):
        return importlib.import_module(part).measure()
    if part == "memory":
        rows = [*SIX, *GROUPS["Quantizers and the other operators"]]
        return [importlib.import_module("memory").measure(row) for row in tqdm(rows, part)]
    operators = importlib.import_module("operators")
    groups = GROUPS if part == "two threads" else {"The six operators, on one thread": SIX}
    return {
        title: [
            operators.measure(row, 25 if title == "The six operators" else 5)
            for row in tqdm(rows, title)
        ]
        for title, rows in groups.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("out/bench"), metavar="DIR")
    parser.add_argument("--update-docs", action="store_true", help="put the results in docs/")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.part:
        (args.out / f"{args.part}.json").write_text(json.dumps(measure(args.part)))
        return

    for part, settings in PARTS.items():
        command = [sys.executable, __file__, "--out", str(args.out), "--part", part]
        quiet = {"MXNET_SUBGRAPH_VERBOSE": "0"}
        subprocess.run(command, env={**os.environ, **settings, **quiet}, check=True)
    results = {part: json.loads((args.out / f"{part}.json").read_text()) for part in PARTS}
    report = importlib.import_module("report")
    text = report.markdown(results)
    (args.out / "results.md").write_text(text)
    report.chart(results).savefig(args.out / "benchmarks.png")
    print(text)
    if args.update_docs:
        page = DOCS / "benchmarks.md"
        page.write_text(
            f"{page.read_text().partition(RESULTS_HEADING)[0]}{RESULTS_HEADING}\n{text}"
        )
        (DOCS / "benchmarks.png").write_bytes((args.out / "benchmarks.png").read_bytes())


if __name__ == "__main__":
    main()
