"""Checks C++ files with the flags of setup.py: the compiler's warnings, then clang-tidy."""

from __future__ import annotations

import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SETUP = runpy.run_path("setup.py")
COMPILER = os.environ.get("CXX", "c++")


def commands(source: str) -> list[list[str]]:
    includes = ["-Icpp", "-isystem", str(SETUP["mxnet_folder"]() / "include")]
    flags = [*SETUP["COMMON_FLAGS"], *includes, "-Werror"]
    if source.endswith("patch.cpp"):
        flags += SETUP["HOST_ABI_FLAGS"]
    sets = SETUP["INSTRUCTION_SETS"].items()
    variants = [each for name, each in sets if source in SETUP["kernel_sources"](name)] or [[]]
    tidy = [str(Path(sys.executable).with_name("clang-tidy")), "--quiet", source]
    # The analyser is slow, and the paths that it follows are the same in each instruction set.
    quick = ["--checks=-clang-analyzer-*"]
    return [
        command
        for variant in variants
        for command in (
            [COMPILER, *flags, *variant, "-fsyntax-only", source],
            [*tidy, *(quick if variant else []), "--", *flags, *variant, "-Itools/include"],
        )
    ]


def passes(command: list[str]) -> bool:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        print(result.stdout + result.stderr)
    return result.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(pool.map(passes, [c for source in sys.argv[1:] for c in commands(source)]))
    print(f"{sum(results)} of {len(results)} C++ checks passed")
    sys.exit(not all(results))
