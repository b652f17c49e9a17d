"""Every launch of the case tables, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import math
import os
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor

from mxops._runtime import backend as backends
from mxops._runtime import bridge
from mxops._runtime.protocol import GRADIENT, OUTPUT

import numpy as np
import pytest

from cases import TABLES
from cases.table import LENGTHS
from processes import ROOT, TESTS

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"]


def launch_lines():
    for table in TABLES:
        lengths = [case for length in LENGTHS for case in table.of_length(length)]
        for case in (*table.cases, *lengths, *table.large, *table.empty):
            prop = bridge.operators[table.op_type](**case.params)
            for dtype in table.dtypes if prop.has_kernels else ():
                shapes = (case.shape, prop.output_shape(case.shape))
                before, after = (math.prod(shape) * np.dtype(dtype).itemsize for shape in shapes)
                for number, launch in enumerate(prop.launches(case.shape, dtype)):
                    reads = [
                        after if r in (GRADIENT, OUTPUT) else before for r in launch.reads or ()
                    ]
                    sizes = [before if number else after, *reads]
                    lists = (sizes, list(map(int, launch.integers)), launch.reals)
                    numbers = " ".join(str(x) for each in lists for x in (len(each), *each))
                    if sizes[0]:
                        yield f"{launch.kernel} {dtype} {numbers}\n"


def build(instruction_set, folder):
    setup = runpy.run_path(str(ROOT / "setup.py"))
    flags = [
        *setup["COMMON_FLAGS"],
        *setup["KERNEL_FLAGS"],
        *setup["INSTRUCTION_SETS"][instruction_set],
    ]
    compiler = [os.environ.get("CXX", "c++"), *flags, *SANITIZE, "-Werror", f"-I{ROOT / 'cpp'}"]
    sources = [*(ROOT / "cpp" / "kernels").glob("*.cpp"), TESTS / "run_kernels.cpp"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(
            pool.map(
                lambda s: subprocess.run([*compiler, "-c", s], cwd=folder, check=True), sources
            )
        )
    subprocess.run([*compiler, *folder.glob("*.o"), "-o", folder / "run_kernels"], check=True)
    return folder / "run_kernels"


@pytest.mark.sanitizers
@pytest.mark.parametrize("instruction_set", backends.instruction_sets())
def test_kernels_stay_in_bounds(instruction_set, tmp_path):
    lines = list(launch_lines())
    result = subprocess.run(
        [build(instruction_set, tmp_path)],
        input="".join(lines),
        env={**os.environ, "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
    )
    assert (result.stderr, result.stdout) == ("", f"{len(lines)}\n")
