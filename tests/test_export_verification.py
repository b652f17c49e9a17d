"""The verifier refuses what is wrong, by name, and passes what differs only at thresholds."""

import re
import sys
from dataclasses import replace

import mxops
from mxops import cli, extend
from mxops._graph.model import model_of
from mxops._targets import builtin
from mxops._targets.onnx import codes
from mxops._targets.onnx.stock.site import CONVERTERS
from mxops._targets.result import Export
from mxops._verify import trials, verify
from mxops.export import to_onnx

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
        to_onnx(graph, {}, {"data": SHAPE}, path, force=True)
    assert path.read_text() == "earlier"
    to_onnx(graph, {}, {"data": SHAPE}, path, verify=False, force=True)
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


def with_a_wrong_bias(site, x, grid, kernel):
    bias = kernel.bias + np.rint(0.01 / (kernel.weights.scale * grid.spacing))
    return site, x, grid, replace(kernel, bias=bias)


@pytest.mark.parametrize(
    ("name", "fault", "culprit"),
    [
        ("fused_layer", with_a_wrong_bias, "a_norm"),
        ("limit", lambda b, x, levels: (b, x, replace(levels, bits=3)), "a_input"),
    ],
    ids=["bias", "range"],
)
def test_a_wrong_integer_form_is_refused(name, fault, culprit, tmp_path, monkeypatch, capsys):
    right = getattr(codes, name)
    monkeypatch.setattr(codes, name, lambda *arguments: right(*fault(*arguments)))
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
    monkeypatch.setattr(builtin, "guard_fusions", lambda graph: None)
    assert export(graph, tmp_path, "--to", "builtin") == 1
    assert re.search("node 'skip' .* once the runtime merges it", capsys.readouterr().err)


def with_inputs_shifted(model, shift, place=0, slack=0):
    """As an export of the model in which each of our nodes sees an input a little higher."""
    graph = model.copy()
    for node in graph:
        if node.operator:
            inputs = list(node.inputs)
            inputs[place] = graph.add("_plus_scalar", "shifted", inputs[place], scalar=shift)
            node.rewire(inputs)
            node.output.origin = replace(node.output.origin, slack=slack)
    return Export(graph, [])


def chain_of_quantizers(depth=12, bits=8):
    x, shapes = DATA, {"data": (2, 4, 24, 24)}
    for place in range(depth):
        x = convolution(x - 0.5, no_bias=True, name=f"conv{place}") * 2 + 0.5
        x = mxops.quantize_activation(x, bits, name=f"levels{place}")
    return model_of(x, random_parameters(x, **shapes), shapes)


def test_flips_at_thresholds_pass_and_moved_thresholds_do_not():
    model = chain_of_quantizers()
    *_, line = verify(model, with_inputs_shifted(model, 1e-5))
    assert float(re.search(r"difference (\S+)", line)[1]) > 0.9 / 255
    with pytest.raises(ValueError, match=r"node 'levels0' \(mxops_quantize_activation\)"):
        verify(model, with_inputs_shifted(model, 1e-3))
    verify(model, with_inputs_shifted(model, 1e-3, slack=1e-3))


def test_a_fault_that_shows_only_in_the_uncut_export_is_refused():
    class WrongWhenWhole(Export):
        def runner(self, watched, cuts, fused):
            run = super().runner(watched, cuts, fused)
            return lambda *arrays: [each * (1 if cuts else 1.1) for each in run(*arrays)]

    model = chain_of_quantizers(depth=2)
    with pytest.raises(ValueError, match=r"as a whole.* 'levels1', more than flips"):
        verify(model, WrongWhenWhole(model.copy(), []))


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

    model = model_of(Gate.apply(DATA, S.round(DATA) * 0.5 + DATA * 1e-3), {}, {"data": (4, 64, 64)})
    *_, line = verify(model, with_inputs_shifted(model, 1e-6, place=1))
    assert float(re.search(r"difference (\S+)", line)[1]) > 0
    with pytest.raises(ValueError, match="differs from the original"):
        verify(model, with_inputs_shifted(model, 0.6, place=1))


def test_without_onnx_runtime_nothing_is_written_unless_unverified(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    arguments = S.relu(DATA), {}, {"data": SHAPE}, tmp_path / "model.onnx"
    with pytest.raises(ImportError, match=r"pip install onnxruntime.*verify=False"):
        to_onnx(*arguments)
    assert not list(tmp_path.iterdir())
    to_onnx(*arguments, verify=False)
    assert onnx_operators(tmp_path / "model.onnx") == ["Relu"]
    assert export(convolution(DATA), tmp_path, "--to", "onnx") == 1
    assert "pip install onnxruntime" in capsys.readouterr().err
