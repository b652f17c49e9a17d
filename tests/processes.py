"""Runs code in a new Python process, under a time limit."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

TESTS = Path(__file__).parent
ROOT = TESTS.parent
ONEDNN_CACHE = "DNNL_PRIMITIVE_CACHE_CAPACITY"


def environment(**variables):
    search = os.pathsep.join(map(str, (TESTS, ROOT / "examples")))
    inherited = {name: value for name, value in os.environ.items() if name != ONEDNN_CACHE}
    # Threads that spin while they wait would take the cores from other tests.
    return {**inherited, "PYTHONPATH": search, "OMP_WAIT_POLICY": "passive", **variables}


def run(*arguments, timeout=240, cwd=None, **variables):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        check=False,
    )


def succeed(*arguments, **options):
    result = run(*arguments, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def run_code(code, *arguments, **options):
    return succeed("-c", textwrap.dedent(code), *arguments, **options)
