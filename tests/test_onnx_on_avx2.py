"""ONNX files on an emulated processor that has AVX2 and no VNNI, run as a user would run them."""

import os
import subprocess
import sys

import mxops
from mxops.export import to_onnx

import mxnet as mx
import numpy as np
import pytest

import integer_nets as nets
from deployments import run_onnx
from integer_nets import DATA, OTHER, SHAPES, decibels
from random_graphs import random_parameters

pytestmark = pytest.mark.emulated

USERS_CODE = """
import sys, numpy, onnxruntime
for path in sys.argv[2:]:
    (output,) = onnxruntime.InferenceSession(path).run(None, {"data": numpy.load(sys.argv[1])})
    numpy.save(path, output)
"""
X = np.concatenate([OTHER[:8], 4 * OTHER[8:12]])
"""The large ones take many codes to 255."""
MODELS = [(build, (8, 8)) for build in nets.NETS] + [
    (nets.residual, (8, 7)),
    (nets.residual, (4, 8)),
]
RIGHT = 45
"""In dB. Flips at thresholds are all that is left."""
FORMS = ("without data", "with data")


def demanding(build, bits):
    """All its weights are about as large as its largest."""
    graph = build(mx.sym.var("data"))
    params = random_parameters(graph, **SHAPES)
    even = {name: w.sign() * w.abs().mean() for name, w in params.items() if w.ndim > 1}
    return mxops.nn.quantize(nets.block(graph, **even), DATA, *bits, verbose=False)


@pytest.fixture(scope="module")
def closeness(tmp_path_factory):
    """By net, bits and form: of the emulated run to the file's arithmetic in float, in dB."""
    folder, paths = tmp_path_factory.mktemp("files"), {}
    for build, bits in MODELS:
        net = demanding(build, bits)
        for form in (*FORMS, "unguarded"):
            paths[build, bits, form] = path = folder / f"{len(paths)}.onnx"
            with pytest.MonkeyPatch.context() as patch:
                if form == "unguarded":
                    patch.setattr("mxops._targets.onnx.weights.LARGEST_PAIR", 2**16)
                data = None if form == "without data" else DATA
                to_onnx(net, net, SHAPES, path, verify=False, data=data)

    np.save(inputs := folder / "inputs.npy", X)
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", USERS_CODE, inputs]
    variables = {name: text for name, text in os.environ.items() if name != "OPENBLAS_CORETYPE"}
    subprocess.run([*command, *paths.values()], env=variables, check=True)
    return {
        name: decibels(np.load(f"{path}.npy"), run_onnx(path, optimize=False, data=X)[0])
        for name, path in paths.items()
    }


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("build", "bits"), MODELS)
def test_the_file_is_right(build, bits, form, closeness):
    assert closeness[build, bits, form] > RIGHT


@pytest.mark.parametrize("build", nets.NETS)
def test_whole_weights_would_saturate(build, closeness):
    assert closeness[build, (8, 8), "unguarded"] < RIGHT - 10
