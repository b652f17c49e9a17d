"""The cache of compiled kernels, life without a compiler, and users' operators outside Python."""

import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from deployments import run_onnx
from processes import ROOT, run, run_code, succeed

DEFINITION = """
from mxops import extend

@extend.elementwise("acme_scaled")
def scaled(x, slope, *, gain=2.0):
    return gain * (x * slope).tanh() ** gain
"""
USE = f"""{DEFINITION}
import hashlib, numpy as np
from mxops.testing._modes import imperative
digest = hashlib.sha256()
for size, gain in ((3, 2), (70001, 1), (5, 0)):
    x, slope = np.linspace(0, 1, 2 * size, dtype="float32").reshape(2, size), np.float32([[1], [2]])
    y, gradients = imperative(scaled.block(gain=gain), [x, slope], x)
    np.testing.assert_allclose(y, gain * np.tanh(x * slope) ** gain, 1e-5)
    digest.update(gradients[1].tobytes())
print(digest.hexdigest())
"""


@pytest.fixture
def machine(tmp_path):
    """Runs USE with a compiler that counts its calls. Returns the result and the count."""
    calls, compiler = tmp_path / "calls", tmp_path / "counting c++"
    compiler.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)

    def use(code=USE, **variables):
        calls.write_text("")
        settings = {"CXX": f"'{compiler}'", "XDG_CACHE_HOME": str(tmp_path / "cache"), **variables}
        return run_code(code, MXOPS_BACKEND="kernels", **settings), len(calls.read_text())

    return use


@pytest.mark.slow
def test_the_cache(machine, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(lambda count: machine(OMP_NUM_THREADS=count)[0], "13"))
    assert not any("mxops" in each.stderr for each in runs)
    assert runs[0].stdout == runs[1].stdout  # The sums don't depend on the threads.
    folder = tmp_path / "cache" / "mxops"
    (entry,) = folder.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert machine()[1] == 0

    in_float64 = "try: scaled([1.0], [1.0])\nexcept RuntimeError as error: print(error)"
    without = machine(USE + in_float64, CXX="no-such-c++")[0]
    assert "mxops" not in without.stderr
    assert without.stdout.startswith(runs[0].stdout)
    assert "no kernels for this formula and dtype" in without.stdout

    entry.write_bytes(entry.read_bytes()[:5000])
    assert "is missing" in machine(CXX="no-such-c++")[0].stderr
    assert machine()[1] == 1
    assert list(folder.iterdir()) == [entry]

    # Others could have put anything there.
    folder.chmod(0o777)
    assert machine()[1] == 1


def test_a_cache_that_cannot_be_written(machine, tmp_path):
    (tmp_path / "cache").write_text("a file, since permissions don't bind root")
    result, count = machine()
    assert "mxops" not in result.stderr
    assert count == 1


@pytest.mark.parametrize(
    ("compiler", "words"), [("no-such-c++", "is missing"), ("false", "failed")]
)
def test_without_a_compiler_there_is_one_warning(compiler, words, machine):
    warned = machine(CXX=compiler)[0].stderr
    assert warned.count("RuntimeWarning: mxops") == 1
    assert words in warned


def test_the_command_imports_users_operators(tmp_path):
    (tmp_path / "acme.py").write_text(DEFINITION)
    save = """
        import acme, mxnet as mx
        graph = acme.scaled(mx.sym.var("data"), mx.sym.var("slope"), gain=3)
        mx.model.save_checkpoint("net", 0, graph, {"slope": mx.nd.array([0.5])}, {})
    """
    options = {"cwd": tmp_path, "MXOPS_BACKEND": "nd"}
    run_code(save, **options)
    command = [
        "-m",
        "mxops",
        "export",
        "net",
        "--input",
        "data:1,2",
        "--to",
        "onnx",
        "--out",
        "net.onnx",
    ]
    assert "--import" in run(*command, **options).stderr
    succeed(*command, "--import", "acme", **options)
    x = np.float32([[1, -2]])
    np.testing.assert_allclose(
        run_onnx(tmp_path / "net.onnx", data=x)[0], 3 * np.tanh(x / 2) ** 3, 1e-5
    )


@pytest.mark.slow
def test_the_example(tmp_path):
    script = ROOT / "examples" / "own_operators.py"
    result = succeed(script, "--epochs", 3, cwd=tmp_path, PYTHONWARNINGS="error::RuntimeWarning")
    own, exported = (float(line.split()[-1][:-1]) for line in result.stdout.splitlines())
    assert own > 95
    assert exported == own
