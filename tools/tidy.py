"""Checks C++ files with the flags of setup.py: the compiler's warnings, then clang-tidy."""

from __future__ import annotations

import os
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SETUP = runpy.run_path("setup.py")
COMPILER = os.environ.get("CXX", "c++")
TIDY = [str(Path(sys.executable).with_name("clang-tidy")), "--quiet"]

# The analyser never gets to the end of a kernel's paths, and starts anew for each dtype. It takes
# new branches first, so further steps mostly go round the same loops.
ANALYSER_STEPS = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=30000"]
# The paths that it follows are the same in each instruction set.
WITHOUT_ANALYSER = "--checks=-clang-analyzer-*"
# Between them, these instantiate the templates of cpp/simd for every dtype.
REPRESENTATIVES = ("cpp/kernels/elementwise.cpp", "cpp/kernels/norm.cpp")


def conditional_files(path: Path) -> set[Path]:
    """Those that have an #if, of this file and all that it includes."""
    text = path.read_text()
    found = {path} if re.search(r"^\s*#\s*if", text, re.MULTILINE) else set()
    headers = re.findall(r'^#include "(.*)"', text, re.MULTILINE)
    return found.union(*(conditional_files(Path("cpp", header)) for header in headers))


def adds_branches(source: str) -> bool:
    """Whether it stands for the others in the later instruction sets, or has an #if beyond them."""
    covered = set().union(*(conditional_files(Path(each)) for each in REPRESENTATIVES))
    return source in REPRESENTATIVES or not conditional_files(Path(source)) <= covered


def commands(source: str) -> list[list[str]]:
    includes = ["-Icpp", "-isystem", str(SETUP["mxnet_folder"]() / "include")]
    flags = [*SETUP["COMMON_FLAGS"], *includes, "-Werror"]
    if source.endswith("patch.cpp"):
        flags += SETUP["HOST_ABI_FLAGS"]
    sets = SETUP["INSTRUCTION_SETS"]
    built = (name for name in sets if source in SETUP["kernel_sources"](name))
    variants = [sets[name] for name in built if SETUP["compiled_as"](source, name) == name] or [[]]
    for_tidy = ["--", *flags, "-Itools/include"]
    return [
        [*TIDY, source, *for_tidy, *ANALYSER_STEPS],
        *(
            [*TIDY, WITHOUT_ANALYSER, source, *for_tidy, *variant]
            for variant in variants[1:]
            if adds_branches(source)
        ),
        *([COMPILER, *flags, *variant, "-fsyntax-only", source] for variant in variants),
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
