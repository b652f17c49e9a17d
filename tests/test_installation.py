"""What `import mxops` and `mxops check` say about the installation that they find."""

from mxops import cli
from mxops._core import elementwise
from mxops._runtime import backend as backends
from mxops.ops.tanh import TanhProp

import pytest

from cases import TABLES
from processes import ROOT, run, run_code, succeed


def import_error(prelude="", *arguments, **options):
    result = run("-c", f"import sys\n{prelude}\nimport mxops", *arguments, **options)
    assert result.returncode == 1
    return result.stderr.rpartition("ImportError: ")[2]


FIRST_ON_THE_PATH = "sys.path.insert(0, sys.argv[1])"


def test_mxnet_is_missing():
    assert "pip install mxnet==1.9.1" in import_error("sys.modules['mxnet'] = None")


def test_both_wheels_are_installed(tmp_path):
    for name in ("mxnet", "mxnet_cu112"):
        folder = tmp_path / f"{name}-1.9.1.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1.9.1\n")
    assert "pip uninstall mxnet mxnet-cu112" in import_error(FIRST_ON_THE_PATH, tmp_path)


def test_numpy_is_too_new():
    message = import_error("import numpy; numpy.__version__ = '2.1.0'")
    assert "NumPy 2.1.0" in message
    assert "pip install 'numpy<" in message


def test_a_cuda_library_is_missing(tmp_path):
    (tmp_path / "mxnet.py").write_text("raise OSError('libcudnn.so.8: cannot open shared object')")
    message = import_error(FIRST_ON_THE_PATH, tmp_path)
    assert "libcudnn.so.8" in message
    assert "LD_LIBRARY_PATH" in message


@pytest.mark.parametrize(
    ("library", "package"), [("libgomp.so.1", "libgomp1"), ("libquadmath.so.0", "libquadmath0")]
)
def test_a_system_library_is_missing(library, package, tmp_path):
    (tmp_path / "mxnet.py").write_text(f"raise OSError('{library}: cannot open shared object')")
    message = import_error(FIRST_ON_THE_PATH, tmp_path)
    assert package in message.partition("apt-get install")[2]


@pytest.mark.parametrize("variable", ["MXOPS_ISA", "MXOPS_BACKEND"])
def test_a_misspelt_setting(variable):
    assert f"{variable} is 'fast', but here it can be" in import_error(**{variable: "fast"})


@pytest.mark.parametrize(
    ("variables", "instruction_set", "threads"),
    [
        ({"OMP_NUM_THREADS": "3"}, backends.instruction_sets()[-1], 3),
        ({"MXOPS_ISA": "baseline", "OMP_NUM_THREADS": "1"}, "baseline", 1),
    ],
)
def test_check_describes_the_installation(variables, instruction_set, threads, tmp_path):
    settings = {"MXOPS_ISA": "", "MXOPS_BACKEND": "", **variables}
    lines = succeed("-m", "mxops", "check", cwd=tmp_path, **settings).stdout.splitlines()
    facts = dict(map(str.strip, line.split(":", 1)) for line in lines[:5])
    assert "1.9.1" in facts["MXNet"]
    assert facts["Instruction set"] == instruction_set
    assert facts["Threads"] == str(threads)
    assert facts["Host patch"] == "active"
    agreeing = {line.split()[0] for line in lines if line.endswith(" ok")}
    assert agreeing == {"program", *(table.name for table in TABLES)}


def test_check_fails_on_a_wrong_gradient(monkeypatch, capsys):
    # A shape that no earlier test has left a plan for.
    monkeypatch.setattr(TanhProp, "example_shape", (3, 16, 5, 7))
    monkeypatch.setattr(TanhProp, "backward_kernel", lambda self, x: elementwise("copy", x.shape))
    with backends.using(backends.instruction_sets()[-1]):
        assert cli.main(["check"]) == 1
    assert capsys.readouterr().out.count("MISMATCH") >= 1


@pytest.mark.parametrize(
    "order", ["import mxops; mx.npx.set_np()", "mx.npx.set_np(); import mxops"]
)
def test_numpy_mode_before_and_after_the_import(order, path):
    code = f"""
        import numpy
        vars(numpy).update(bool=bool, int=int)
        import mxnet as mx
        {order}
        import modes
        from functools import partial
        from mxops.testing._modes import block, to_np
        from samples import TABLES, Sample
        for table in TABLES:
            sample = Sample.of(table, table.cases[0])
            sample.check(modes.through_the_block(partial(block, convert=to_np, active=True)))
        assert mxops.amax(mx.np.ones((2, 3))).shape == ()
    """
    run_code(code, MXOPS_BACKEND="nd" if path == "nd" else "kernels")


@pytest.mark.parametrize(
    ("system", "machine", "words"),
    [("Darwin", "x86_64", "needs Linux, and this is Darwin"), ("Linux", "aarch64", "Arm Perf")],
)
def test_the_build_refuses_a_system_that_cannot_work(system, machine, words, tmp_path):
    (tmp_path / "mxnet").mkdir()
    (tmp_path / "mxnet" / "__init__.py").touch()
    (tmp_path / "mxnet" / "libmxnet.so").write_text("does not load")
    code = (
        f"import platform, runpy; platform.system = lambda: {system!r}; "
        f"platform.machine = lambda: {machine!r}; "
        f"runpy.run_path({str(ROOT / 'setup.py')!r}, run_name='__main__')"
    )
    result = run("-c", code, "--version", cwd=tmp_path)
    assert result.returncode == 1
    assert words in result.stderr
    assert "Traceback" not in result.stderr
