"""ONNX files on an emulated processor that has AVX2 and no VNNI, run as a user would run them."""

import os
import subprocess
import sys

from mxops.export import to_onnx

import numpy as np
import pytest

import integer_nets as nets
from deployments import run_onnx
from integer_nets import DATA, OTHER, SHAPES, decibels, quantized

pytestmark = pytest.mark.emulated

USERS_CODE = """
import sys, numpy, onnxruntime
for path in sys.argv[2:]:
    (output,) = onnxruntime.InferenceSession(path).run(None, {"data": numpy.load(sys.argv[1])})
    numpy.save(path, output)
"""
X = np.concatenate([OTHER[:8], 4 * OTHER[8:12]])
"""The large ones take many codes to 255."""


def on_haswell(paths):
    np.save(inputs := paths[0].with_name("inputs.npy"), X)
    variables = {name: text for name, text in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", USERS_CODE, inputs, *paths]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return [np.load(f"{path}.npy") for path in paths]


@pytest.mark.parametrize("data", [None, DATA], ids=["without data", "with data"])
@pytest.mark.parametrize("bits", [(8, 8), (8, 7), (4, 8)], ids="W{0[0]}A{0[1]}".format)
def test_each_file_gives_what_its_float_arithmetic_does(bits, data, tmp_path):
    paths = [tmp_path / f"{build.__name__}.onnx" for build in nets.NETS]
    for build, path in zip(nets.NETS, paths):
        net = quantized(build, *bits)
        to_onnx(net, net, SHAPES, path, data=data)
    for path, found in zip(paths, on_haswell(paths)):
        assert decibels(found, run_onnx(path, optimize=False, data=X)[0]) > 45, path.name


def test_that_processor_does_saturate(tmp_path, monkeypatch):
    monkeypatch.setattr("mxops._targets.onnx.weights.LARGEST_PAIR", 2**16)
    net, path = quantized(nets.residual), tmp_path / "unsafe.onnx"
    to_onnx(net, net, SHAPES, path, verify=False)
    assert decibels(on_haswell([path])[0], run_onnx(path, optimize=False, data=X)[0]) < 25
