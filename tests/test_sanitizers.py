"""Every launch of the case tables, and of a user's formula, under ASan and UBSan."""

import itertools
import math
import os
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor

from mxops import extend
from mxops._core import FLOATS, Spec, registry
from mxops._runtime import backend as backends
from mxops._runtime import kernel_pass
from mxops._runtime.passes import Application

import numpy as np
import pytest

from cases import TABLES, packed
from cases.table import LENGTHS
from formula_language import BROADCASTS
from processes import ROOT, TESTS
from samples import draw_inputs

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"]


def launch_lines(instruction_set):
    for table in TABLES:
        lengths = [case for length in LENGTHS for case in table.of_length(length)]
        for case in (*table.cases, *lengths, *table.large, *table.empty):
            prop = registry.operators[table.op_type](**case.params)
            for dtype in table.dtypes if prop.has_kernels else ():
                arrays = draw_inputs(np.random.default_rng(0), table, case, dtype)
                node = Application(
                    prop, prop.input_tensors([Spec(x.shape, x.dtype.name) for x in arrays])
                )
                yield from lines_of(node, instruction_set)


@extend.elementwise("tests_sanitized")
def users_formula(x, beta):
    return x * (beta * x).sigmoid()


def users_lines(instruction_set):
    prop = registry.operators[users_formula.op_type]()
    for shapes, dtype in itertools.product(BROADCASTS, FLOATS):
        specs = [Spec(shape, dtype) for shape in shapes]
        yield from lines_of(Application(prop, prop.input_tensors(specs)), instruction_set)


def users_sources(folder):
    prop = registry.operators[users_formula.op_type]()
    for dtype in FLOATS:
        # They are linked with our kernels, which bring the registry.
        source = prop.kernel_source(dtype).replace("registry.cpp", "registry.h")
        (folder / f"{dtype}.cpp").write_text(source)
        yield folder / f"{dtype}.cpp"


def packed_lines(instruction_set):
    for case in packed.ALL_CASES:
        prop = registry.operators[case.op_type](**case.params)
        specs = [Spec(x.shape, x.dtype.name) for x in case.inputs()]
        yield from lines_of(Application(prop, prop.input_tensors(specs)), instruction_set)


def lines_of(node, instruction_set):
    sizes = [math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in node.slots]
    for backward in (False,) if node.prop.for_inference_only else (False, True):
        launches = kernel_pass.launches(node, backward=backward)
        all_bound = [kernel_pass.bind(launch, instruction_set, node) for launch in launches]
        last_writer = {slot: bound for bound in all_bound for slot in bound.writes}
        for launch, bound in zip(launches, all_bound):
            # A gradient that a later launch adds up from scratch must not be touched.
            written = [sizes[slot] * (last_writer[slot] is bound) for slot in bound.writes]
            read = [sizes[slot] for slot in bound.reads]
            lists = (written, read, bound.arguments, [bound.scratch_bytes])
            numbers = " ".join(str(x) for each in lists for x in (len(each), *each))
            if any(sizes[slot] for slot in bound.writes):
                yield f"{launch.kernel} {launch.dtype} {numbers}\n"


def build(setup, instruction_set, further_sources, folder):
    flags = [
        *setup["COMMON_FLAGS"],
        *setup["KERNEL_FLAGS"],
        *setup["INSTRUCTION_SETS"][instruction_set],
    ]
    compiler = [os.environ.get("CXX", "c++"), *flags, *SANITIZE, "-Werror", f"-I{ROOT / 'cpp'}"]
    sources = [ROOT / source for source in setup["kernel_sources"](instruction_set)]
    sources += [TESTS / "run_kernels.cpp", *further_sources]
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
def test_kernels_stay_in_bounds(instruction_set, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    setup = runpy.run_path("setup.py")
    by_folder = {"kernels": launch_lines, "packed": packed_lines}
    by_folder.pop(setup["LEFT_OUT"].get(instruction_set), None)
    lines = [line for each in by_folder.values() for line in each(instruction_set)]
    compiles_formulas = instruction_set in backends.general_sets()
    lines += users_lines(instruction_set) if compiles_formulas else []
    lines = list(dict.fromkeys(lines))
    further_sources = users_sources(tmp_path) if compiles_formulas else []
    result = subprocess.run(
        [build(setup, instruction_set, further_sources, tmp_path)],
        input="".join(lines),
        env={**os.environ, "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
    )
    assert (result.stderr, result.stdout) == ("", f"{len(lines)}\n")
