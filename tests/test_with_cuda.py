"""tools/with-cuda, with stand-ins for NVIDIA's libraries that only tell their versions."""

import os
import subprocess
import sys

import pytest

from processes import TESTS

STAND_IN = """
#include <stdlib.h>
extern "C" int cuDriverGetVersion(int* v) { *v = atoi(getenv("DRIVER")); return 0; }
extern "C" int nvrtcVersion(int* major, int* minor) { *major = 11; *minor = 8; return 0; }
"""


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    libraries = folder / "lib/python3/site-packages/nvidia/both/lib"
    libraries.mkdir(parents=True)
    command = ["c++", "-shared", "-fPIC", "-x", "c++", "-", "-o", libraries / "libcuda.so.1"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    (libraries / "libnvrtc.so.11.2").symlink_to("libcuda.so.1")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(sys.executable)
    return folder


@pytest.mark.parametrize(
    ("driver", "given", "wanted"),
    [
        ("11020", "", "0"),
        ("11070", "", "0"),
        ("11080", "", ""),
        ("12040", "", ""),
        ("11020", "1", "1"),
    ],
)
def test_fusion_is_off_where_the_driver_would_refuse_its_code(venv, driver, given, wanted):
    command = [TESTS.parent / "tools/with-cuda", venv, "printenv", "MXNET_USE_FUSION"]
    environment = {**os.environ, "DRIVER": driver, "MXNET_USE_FUSION": given}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == wanted
    assert ("fusion is off" in result.stderr) == (wanted == "0")
