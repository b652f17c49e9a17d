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
CASES = {
    f"{build.__name__}, W{bits[0]}A{bits[1]}, {words}": (build, bits, data)
    for bits, builds in {
        (8, 8): nets.NETS,
        (8, 7): [nets.residual],
        (4, 8): [nets.residual],
    }.items()
    for build in builds
    for words, data in {"without data": None, "with data": DATA}.items()
}


@pytest.fixture(scope="module")
def closeness(tmp_path_factory):
    """By case, of the emulated run to the file's arithmetic in float, in dB."""
    folder = tmp_path_factory.mktemp("files")
    paths = {name: folder / f"{name}.onnx" for name in (*CASES, "unsafe")}
    for name, (build, bits, data) in CASES.items():
        net = quantized(build, *bits)
        to_onnx(net, net, SHAPES, paths[name], data=data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mxops._targets.onnx.weights.LARGEST_PAIR", 2**16)
        net = quantized(nets.residual, 8, 8)
        to_onnx(net, net, SHAPES, paths["unsafe"], verify=False)

    np.save(inputs := folder / "inputs.npy", X)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", USERS_CODE, inputs]
    variables = {name: text for name, text in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    subprocess.run([*command, *paths.values()], env=variables, check=True)
    return {
        name: decibels(np.load(f"{path}.npy"), run_onnx(path, optimize=False, data=X)[0])
        for name, path in paths.items()
    }


@pytest.mark.parametrize("case", CASES)
def test_the_file_is_right(case, closeness):
    assert closeness[case] > 45


def test_that_processor_does_saturate(closeness):
    assert closeness["unsafe"] < 25
