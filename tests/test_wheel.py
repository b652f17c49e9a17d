"""The wheel of `make wheel`, in a fresh environment outside the checkout, with no compiler."""

import os
import shutil
import subprocess
import sys
import textwrap

import mxops

import mxnet as mx
import numpy as np
import pytest

from processes import ROOT
from random_graphs import random_parameters

pytestmark = pytest.mark.wheel


@pytest.fixture(scope="module")
def wheel():
    (path,) = (ROOT / "dist").glob("*.whl")
    return path


@pytest.fixture(scope="module")
def programs(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    python = os.environ.get("WHEEL_PYTHON") or sys.executable
    subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    options = ["--quiet", "--no-compile", "--only-binary", ":all:"]
    subprocess.run([*pip, "install", *options, f"{wheel}[cpu]"], check=True, cwd=folder)
    return folder / "bin"


@pytest.fixture
def run(programs, tmp_path):
    """Nothing is inherited, and a fall back to a slower path is an error."""

    def printed_by(*command, **variables):
        bare = {"PATH": str(programs), "HOME": str(tmp_path), "PYTHONWARNINGS": "error:mxops"}
        result = subprocess.run(
            command, env=bare | variables, cwd=tmp_path, capture_output=True, text=True, timeout=240
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return printed_by


def test_it_is_for_every_python_and_has_each_library_once(wheel, tmp_path):
    assert wheel.name.startswith(f"mxops-{mxops.__version__}-cp39-abi3-manylinux")
    shutil.unpack_archive(wheel, tmp_path, "zip")
    # With a libgomp of its own, two pools of threads would compete.
    packed = {path.relative_to(tmp_path) for path in tmp_path.rglob("*.so*")}
    assert packed == {path.relative_to(ROOT) for path in (ROOT / "mxops").rglob("*.so")}


def test_check(run):
    printed = " ".join(run("mxops", "check").split())
    assert "Host patch: active" in printed
    assert printed.endswith("All operators agree.")


def test_quantize(run, tmp_path):
    graph = mx.sym.var("data")
    for _ in range(3):
        graph = mx.sym.relu(mx.sym.Convolution(graph, kernel=(3, 3), num_filter=16))
    x = np.random.default_rng(0).random((16, 3, 12, 12), np.float32)
    np.save(tmp_path / "samples.npy", x)
    params = random_parameters(graph, data=x.shape)
    mx.model.save_checkpoint(str(tmp_path / "net"), 0, graph, params, {})

    run("mxops", "quantize", "net", "--input=data:1,3,12,12", "--data=samples.npy", "--out=small")
    wanted, found = (
        mxops.load(tmp_path / name)(mx.nd.array(x)).asnumpy() for name in ("net", "small")
    )
    assert 0 < np.linalg.norm(found - wanted) < 0.05 * np.linalg.norm(wanted)


def test_a_formula_that_was_compiled_once_needs_no_compiler(run, programs):
    code = """
        import mxops
        print(mxops.extend.elementwise("acme_area")(lambda x, y: x * y)([2.0], [3.0]))
    """
    for variables in ({"PATH": os.environ["PATH"]}, {}):
        assert run(programs / "python", "-c", textwrap.dedent(code), **variables) == "[6.]\n"
