"""The verifier refuses what is wrong, by name, and passes what differs only at thresholds."""

import re
import sys
from dataclasses import replace

import mxops
from mxops import cli, extend
from mxops.export import builtin, to_onnx, trials
from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.onnx import integer_nodes
from mxops.export.onnx.stock.site import CONVERTERS
from mxops.export.result import Codec
from mxops.export.verification import verify

import mxnet as mx
import numpy as np
import pytest

from deployments import onnx_operators
from random_graphs import SHAPE, convolution, random_parameters

S = mx.sym
DATA = S.var("data")


def low_bit_layer(x, name, bits=2):
    weight = mxops.quantize_weight(S.var(f"{name}_weight", shape=(4, 4, 3, 3)), bits)
    codes = mxops.quantize_activation(x, bits, name=f"{name}_input")
    return S.BatchNorm(convolution(codes, weight=weight, name=name), name=f"{name}_norm")


def export(graph, folder, *flags, shape=SHAPE):
    params = random_parameters(graph, data=shape)
    mx.model.save_checkpoint(str(folder / "net"), 0, graph, params, {})
    given = "data:" + ",".join(map(str, shape))
    return cli.main(
        ["export", str(folder / "net"), "--input", given, "--out", str(folder / "out"), *flags]
    )


def plant_slope(monkeypatch, slope):
    monkeypatch.setitem(CONVERTERS, "LeakyReLU", lambda s: s.emit("LeakyRelu", s.x, alpha=slope))


@pytest.mark.parametrize("slope", [0.1, 0.2505])
def test_a_wrong_conversion_behind_quantizers_is_refused(slope, tmp_path, monkeypatch, capsys):
    leak = S.LeakyReLU(low_bit_layer(low_bit_layer(DATA, "a"), "b"), name="leak")
    graph = low_bit_layer(leak, "c")  # Its quantizer hides the negative side from the output.
    assert export(graph, tmp_path, "--to", "onnx") == 0
    (tmp_path / "out").unlink()

    plant_slope(monkeypatch, slope)
    assert export(graph, tmp_path, "--to", "onnx") == 1
    assert "node 'leak' (LeakyReLU) differs from the original" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert export(graph, tmp_path, "--to", "onnx", "--no-verify") == 0


def test_the_input_has_both_signs_and_an_earlier_file_stays(tmp_path, monkeypatch):
    plant_slope(monkeypatch, 0.0)
    path, graph = tmp_path / "model.onnx", S.LeakyReLU(DATA, name="leak")
    path.write_text("earlier")
    with pytest.raises(ValueError, match="node 'leak'"):
        to_onnx(graph, {}, {"data": SHAPE}, path)
    assert path.read_text() == "earlier"
    to_onnx(graph, {}, {"data": SHAPE}, path, verify=False)
    assert path.read_bytes() != b"earlier"


@pytest.mark.parametrize(("axis", "free"), [(0, None), (2, {"data": (2,)})])
def test_another_size_is_tried_on_each_free_axis(axis, free, tmp_path, monkeypatch):
    def mean_of_a_fixed_count(site):
        total = site.emit("ReduceSum", site.x, site.constant([axis]), keepdims=0)
        return site.emit("Div", total, site.number(SHAPE[axis]))

    monkeypatch.setitem(CONVERTERS, "mean", mean_of_a_fixed_count)
    graph = S.mean(DATA, axis=axis, name="average")
    with pytest.raises(ValueError, match="node 'average'"):
        to_onnx(graph, {}, {"data": SHAPE}, tmp_path / "model.onnx", dynamic_axes=free)


def test_a_large_input_is_verified_at_a_smaller_size(tmp_path, monkeypatch):
    monkeypatch.setattr(trials, "MAX_ELEMENTS", 1000)
    plant_slope(monkeypatch, 0.1)
    graph, shapes = S.LeakyReLU(DATA), {"data": (64, 3, 1024, 2048)}
    with pytest.raises(ValueError, match=re.escape("inputs {'data': (1, 3, 8, 16)}")):
        to_onnx(graph, {}, shapes, tmp_path / "model.onnx", dynamic_axes={"data": (2, 3)})


@pytest.mark.parametrize(
    ("name", "fault", "culprit"),
    [
        ("integer_convolution", lambda site, x, w, bias: (site, x, w, bias + 0.01), "a_norm"),
        ("quantize", lambda b, x, levels: (b, x, replace(levels, bits=3)), "a_input"),
    ],
    ids=["bias", "range"],
)
def test_a_wrong_integer_form_is_refused(name, fault, culprit, tmp_path, monkeypatch, capsys):
    right = getattr(integer_nodes, name)
    monkeypatch.setattr(integer_nodes, name, lambda *arguments: right(*fault(*arguments)))
    assert export(low_bit_layer(low_bit_layer(DATA, "a"), "b"), tmp_path, "--to", "onnx") == 1
    assert f"node {culprit!r}" in capsys.readouterr().err


def test_a_fault_behind_a_logarithm_is_found(tmp_path, monkeypatch):
    graph = S.LeakyReLU(S.sum(S.log(DATA), axis=(2, 3)), name="leak")
    to_onnx(graph, {}, {"data": SHAPE}, tmp_path / "model.onnx")
    plant_slope(monkeypatch, 0.1)
    with pytest.raises(ValueError, match="node 'leak'"):
        to_onnx(graph, {}, {"data": SHAPE}, tmp_path / "model.onnx")


def test_a_wrong_fusion_is_refused(tmp_path, monkeypatch, capsys):
    first = convolution(DATA)
    graph = S.elemwise_add(convolution(S.Activation(first, "tanh")), first, name="skip")
    assert export(graph, tmp_path, "--to", "builtin") == 0
    monkeypatch.setattr(builtin, "guard_fusions", lambda graph: graph)
    assert export(graph, tmp_path, "--to", "builtin") == 1
    assert re.search("node 'skip' .* once the runtime merges it", capsys.readouterr().err)


def levels_with_thresholds_moved(shift, codec=None):
    """Verifies a deep net against itself, with its quantizers' inputs shifted."""

    def net(shift):
        x = DATA
        for depth in range(12):
            x = convolution(x - 0.5, no_bias=True, name=f"conv{depth}") * 2 + 0.5
            x = mxops.quantize_activation(x + shift if shift else x, 8, name=f"levels{depth}")
        return x

    shapes = {"data": (2, 4, 24, 24)}
    model = Model.of(net(0), random_parameters(net(0), **shapes), shapes)
    codecs = {f"levels{depth}": codec for depth in range(12) if codec}
    moved = Model.of(net(shift), model.params, shapes)
    return verify(model, MXNetExport(moved.graph, moved.params, codecs))


def test_flips_at_thresholds_pass_and_moved_thresholds_do_not():
    *_, line = levels_with_thresholds_moved(1e-5)
    assert float(re.search(r"difference (\S+)", line)[1]) > 0.9 / 255
    with pytest.raises(ValueError, match=r"node 'levels0' \(mxops_quantize_activation\)"):
        levels_with_thresholds_moved(1e-3)
    levels_with_thresholds_moved(1e-3, Codec(np.asarray, np.asarray, slack=1e-3))


@pytest.mark.parametrize(
    "graph",
    [
        S.softmax(convolution(DATA) * 1e4, axis=1),
        S.sigmoid(S.abs(DATA) * -1 - 40),
        S.BatchNorm(DATA + 1e4, name="norm") - 1e4,
        S.relu(S.sqrt(DATA)) / S.relu(DATA),
        S.floor(convolution(DATA) * 1e3).argmax(1),
        DATA + S.random.uniform_like(DATA),
    ],
    ids=["huge logits", "tail", "cancellation", "NaN", "jumps", "random"],
)
def test_rounding_is_no_fault_where_it_is_magnified(graph, tmp_path):
    assert export(graph, tmp_path, "--to", "onnx") == 0


def test_a_net_for_pixels_up_to_255_is_verified_on_more_than_zeros(tmp_path, monkeypatch):
    step = S.var("step", shape=(1,))
    leak = S.LeakyReLU(convolution(mxops.fake_quantize(DATA, step, 4), no_bias=True), name="leak")
    params = {**random_parameters(leak, data=SHAPE), "step": np.float32([17])}
    to_onnx(leak, params, {"data": SHAPE}, tmp_path / "model.onnx")
    plant_slope(monkeypatch, 0.1)
    with pytest.raises(ValueError, match="node 'leak'"):
        to_onnx(leak, params, {"data": SHAPE}, tmp_path / "model.onnx")


def test_a_users_operator_may_have_its_threshold_in_any_input():
    class Gate(extend.Operator, op_type="verified_gate"):
        def formula(self, x, score):
            return (score > 0).choose(x, 0)

    def gated(shift):
        graph = Gate.apply(DATA, S.round(DATA) * 0.5 + shift, name="gate")
        return Model.of(graph, {}, {"data": SHAPE})

    verify(gated(0), MXNetExport(gated(1e-7).graph, {}))
    with pytest.raises(ValueError, match="differs from the original"):
        verify(gated(0), MXNetExport(gated(0.6).graph, {}))


def test_without_onnx_runtime_a_function_warns_and_the_command_refuses(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.warns(UserWarning, match="not verified.*pip install onnxruntime"):
        to_onnx(S.relu(DATA), {}, {"data": SHAPE}, tmp_path / "model.onnx")
    assert onnx_operators(tmp_path / "model.onnx") == ["Relu"]
    assert export(convolution(DATA), tmp_path, "--to", "onnx") == 1
    assert "pip install onnxruntime" in capsys.readouterr().err
