"""What setup.py compiles again after a change, in a project of a few tiny files."""

import ctypes
import re
import shutil

from mxops._runtime.backend import library_path

import pytest

from processes import ROOT, run, succeed

FLAGS = "mxops/_runtime/compiler_flags.py"
EXPORTED = 'extern "C" int'
FILES = {
    "pyproject.toml": '[project]\nname = "tiny"\nversion = "1"\n[tool.setuptools]\npackages = []\n',
    FLAGS: "COMMON_FLAGS, KERNEL_FLAGS, EXTENDED = [], [], {}\n"
    'INSTRUCTION_SETS = {"baseline": ["-DSET=1"], "wide": ["-DSET=2"]}',
    "mxops/_runtime/bridge.pyx": "",
    "cpp/host/patch.cpp": "#include <dlpack/dlpack.h>",
    "cpp/kernels/digit.h": "constexpr int kDigit = 10;",
    "cpp/kernels/first.cpp": f'#include "digit.h"\n{EXPORTED} first() {{ return kDigit + SET; }}',
    "cpp/kernels/second.cpp": f"{EXPORTED} second() {{ return 1; }}",
}
BUILD = ("setup.py", "--quiet", "build_ext", "--inplace")


@pytest.mark.slow
def test_a_change_compiles_what_it_affects_and_no_more(tmp_path):
    root = tmp_path / "a folder"

    def compiled_after(changes):
        for name, text in changes.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        printed = succeed(*BUILD, cwd=root).stdout
        return sorted(re.findall(r"Compiling build/objects/(\w+)/.*/(\w+)\.o", printed))

    def library():
        """A copy, because the loader would not read a path again."""
        built = root / library_path("wide").relative_to(ROOT)
        return ctypes.CDLL(shutil.copy(built, tmp_path / f"{len(list(tmp_path.iterdir()))}.so"))

    def in_each_set(name):
        return [("baseline", name), ("wide", name)]

    assert len(compiled_after({**FILES, "setup.py": (ROOT / "setup.py").read_text()})) == 6
    second = f"{EXPORTED} second() {{ return 2; }}"
    assert compiled_after({"cpp/kernels/second.cpp": second}) == in_each_set("second")
    assert compiled_after({"cpp/kernels/digit.h": "enum { kDigit = 20 };"}) == in_each_set("first")
    assert (library().first(), library().second()) == (22, 2)

    flags = FILES[FLAGS].replace("SET=2", "SET=3")
    assert compiled_after({FLAGS: flags}) == [("wide", "first"), ("wide", "second")]
    assert library().first() == 23

    (root / "cpp/kernels/second.cpp").unlink()
    assert compiled_after({"pyproject.toml": FILES["pyproject.toml"] + "\n"}) == []
    assert not hasattr(library(), "second")

    (root / "cpp/kernels/digit.h").unlink()
    failed = run(*BUILD, cwd=root)
    assert failed.returncode == 1
    assert "digit.h" in failed.stdout
