"""Under ASan and UBSan: every launch of the case tables and of a user's formula, and programs."""

import itertools
import math
import os
import runpy
import subprocess
from concurrent.futures import ThreadPoolExecutor

from mxops import extend
from mxops._core import FLOATS, Spec, registry
from mxops._runtime import backend as backends
from mxops._runtime import engine, kernel_pass
from mxops._runtime.passes import Application

import numpy as np
import pytest

from cases import TABLES, first_format
from cases.table import LENGTHS
from engine_graphs import STACKS, RandomNet
from formula_language import BROADCASTS
from packed_runs import program_of, run
from processes import ROOT
from samples import draw_inputs

SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O0"]
MOST_PRODUCTS = 2 * 10**6
FUZZ_TRIALS = int(os.environ.get("FUZZ_TRIALS", "40"))
"""For each program."""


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


def first_format_lines(instruction_set):
    for case in first_format.CASES:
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


def build(sources, instruction_set, folder):
    """As in setup.py, instruction sets share the objects that would be the same."""
    setup = runpy.run_path("setup.py")
    flags = [
        *setup["COMMON_FLAGS"],
        *setup["KERNEL_FLAGS"],
        *SANITIZE,
        "-Werror",
        f"-I{ROOT / 'cpp'}",
    ]
    compiler = [os.environ.get("CXX", "c++"), *flags]

    def compiled(source):
        is_ours = not source.startswith(str(folder))
        name = setup["compiled_as"](source, instruction_set) if is_ours else instruction_set
        target = folder / f"{name}-{source.replace('/', '-')[-40:]}.o"
        if not target.exists():
            command = [*compiler, *setup["INSTRUCTION_SETS"][name], "-c", source, "-o", target]
            subprocess.run(command, check=True)
        return target

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, sources))
    subprocess.run([*compiler, *objects, "-o", folder / "program"], check=True)
    return folder / "program"


def printed_by(*command, given=""):
    options = {"OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(
        command,
        input=given,
        env=os.environ | options,
        capture_output=True,
        text=True,
        timeout=1200,
        check=False,
    )
    assert (result.stderr, result.returncode) == ("", 0)
    return int(result.stdout)


@pytest.fixture(autouse=True)
def in_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("objects")


def sources_in(pattern):
    return [str(path.relative_to(ROOT)) for path in (ROOT / "cpp").glob(pattern)]


@pytest.mark.sanitizers
@pytest.mark.parametrize("instruction_set", backends.general_sets())
def test_kernels_stay_in_bounds(instruction_set, folder):
    lines = dict.fromkeys([*launch_lines(instruction_set), *users_lines(instruction_set)])
    sources = [
        *sources_in("kernels/*.cpp"),
        "tests/run_kernels.cpp",
        *map(str, users_sources(folder)),
    ]
    assert printed_by(build(sources, instruction_set, folder), given="".join(lines)) == len(lines)


def small_programs(folder):
    """Of the random graphs, only those that take little time without optimisation."""
    for place, net in enumerate([*map(RandomNet, range(70)), *STACKS.values()]):
        text, numbers = program_of(*net.packed())
        x = net.inputs(1)
        products = sum(step.products for step in engine.describe(text, [x.shape]))
        if products < MOST_PRODUCTS or net in STACKS.values():
            (case := folder / str(place)).mkdir()
            contents = {
                "text": text.encode(),
                "numbers": numbers,
                "shape": np.int64(x.shape),
                "input": x,
            }
            for name, content in {**contents, "output": run(net.symbol, net.params, x)[0]}.items():
                (case / name).write_bytes(bytes(content))
            yield case


@pytest.mark.sanitizers
def test_programs_stay_in_bounds_even_if_they_are_damaged(folder):
    cases, sets = list(small_programs(folder)), backends.instruction_sets()
    sources = [*sources_in("engine/**/*.cpp"), "cpp/kernels/registry.cpp"]
    for place, instruction_set in enumerate(sets):
        trials, own = (
            (FUZZ_TRIALS, cases) if instruction_set == sets[-1] else (0, cases[place % 2 :: 2])
        )
        program = build([*sources, "tests/run_programs.cpp"], instruction_set, folder)
        accepted = printed_by(program, str(trials), *own)
        # Damage that is never accepted would try only the reader.
        assert accepted >= trials * len(cases) // 20
    lines = list(first_format_lines(sets[-1]))
    program = build([*sources, "tests/run_kernels.cpp"], sets[-1], folder)
    assert printed_by(program, given="".join(lines)) == len(lines)
