"""mxops.nn.restore, and the exports of all that quantize can add to a net."""

import json
import re

import mxops
from mxops.nn import restore

import mxnet as mx
import numpy as np
import onnx
import pytest
from mxnet.gluon import nn

from deployments import run_builtin, run_onnx
from models import imported, numpy_mode
from processes import TESTS
from quantizing import Wired, decibels, normal, quietly, ready, scale, steps_of, values_of

pytestmark = pytest.mark.filterwarnings("ignore:Cannot decide type", "ignore:.*is ruined")
X = normal(16, 3, 8, 8)
SHAPES = {"data": X.shape}


def varied():
    """It gets zero points, gains, a bias, steps per call, tied steps, and a transposed layer."""

    def wiring(F, n, x):
        y = F.pad(F.LeakyReLU(n.stem(x), slope=0.1), "constant", (0, 0, 0, 0, 1, 1, 1, 1))
        y = n.shared(F.relu(n.shared(n.inner(y))) / 8)
        return F.broadcast_add(n.up(n.twin(y)), F.mean(n.words(F.argmax(x, axis=1))))

    shared = nn.Conv2D(8, 1, prefix="shared_")
    return Wired(
        wiring,
        stem=nn.Conv2D(8, 3, prefix="stem_"),
        inner=nn.Conv2D(8, 3, use_bias=False, prefix="inner_"),
        shared=shared,
        twin=nn.Conv2D(8, 1, prefix="twin_", params=shared.params),
        up=nn.Conv2DTranspose(3, 2, 2, prefix="up_"),
        words=nn.Embedding(3, 40, prefix="words_"),
    )


def trained():
    net = ready(varied(), X)
    scale(net.stem.weight, np.s_[:2], 30)
    scale(net.inner.weight, np.s_[:, :2], 1 / 30)
    return net


def test_all_is_restored(held, tmp_path):
    net = held(trained(), X)
    saved = quietly(net, X, 4, 6)
    names = " ".join(values_of(saved))
    for part in (
        "6zc",
        "inner_x_lows",
        "inner_x_gain",
        "inner_added_bias",
        "shared_x1_",
        "shared_weight_int4",
    ):
        assert part in names
    assert re.search(r"int\dz\d", names)
    saved.save_parameters(str(tmp_path / "saved.params"))
    before = values_of(net)
    again = restore(net, tmp_path / "saved.params")
    np.testing.assert_equal(values_of(again), values_of(saved))
    np.testing.assert_array_equal(again(X).asnumpy(), saved(X).asnumpy())
    np.testing.assert_equal(values_of(net), before)


@pytest.mark.parametrize("is_numpy", [False, True])
def test_the_float_net_needs_no_values(is_numpy, tmp_path):
    def build():
        layers = {"a": nn.Conv2D(4, 3, use_bias=False), "b": nn.Conv2DTranspose(2, 2)}
        return Wired(lambda F, n, x: n.b(n.a(x)), **layers)

    with numpy_mode(is_numpy):
        x = X.as_np_ndarray() if is_numpy else X
        saved = quietly(ready(build(), x), x)
        saved.save_parameters(str(tmp_path / "saved.params"))
        again = restore(build(), tmp_path / "saved.params")
        np.testing.assert_array_equal(again(x).asnumpy(), saved(x).asnumpy())


def test_tied_layers_need_their_duplicates(tmp_path):
    saved = quietly(trained(), X, 4, 6)
    saved.save_parameters(str(tmp_path / "saved.params"), deduplicate=True)
    with pytest.raises(ValueError, match=r"share shared_weight .* without deduplicate"):
        restore(varied(), tmp_path / "saved.params")


@pytest.mark.parametrize("kind", ["blocks", "checkpoint"])
def test_the_files_of_0_2_0(kind, tmp_path):
    folder = TESTS / "stored_parameters" / "0.2.0"
    net = varied() if kind == "blocks" else imported(trained(), tmp_path, X)
    found = restore(net, folder / f"{kind}.params")(X)[:2].asnumpy()
    np.testing.assert_allclose(found, np.load(folder / f"{kind}.npy"), atol=1e-5)


def test_a_file_that_does_not_fit(tmp_path):
    path, net = tmp_path / "saved.params", trained()
    net.save_parameters(str(path))
    with pytest.raises(ValueError, match="holds no steps, so it is of a float net"):
        restore(net, path)
    quietly(net, X).save_parameters(str(path))
    for other, words in (
        (Wired(None, stem=nn.Conv2D(8, 3)), "the net has no place for its 'inner"),
        (Wired(None, stem=nn.Conv2D(9, 3)), r"'stem.weight' has shape \(8, 3, 3, 3\)"),
        (Wired(None, head=nn.Dense(2)), "it lacks 'head.weight'"),
    ):
        with pytest.raises(ValueError, match=words):
            restore(other, path)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        restore(net, path)
    with pytest.raises(TypeError, match="restore takes a Gluon Block"):
        restore(path, net)


def test_quantizing_again_takes_the_gains_back():
    net = trained()
    twice = quietly(quietly(net, X), X, 8, 32)
    assert not any("_x" in name for name in values_of(twice))
    assert decibels(twice(X), net(X)) > 25


def test_every_export_and_inline(stored, tmp_path):
    copy = quietly(stored(trained(), X), X, 4, 6)
    copy.hybridize()
    wanted = copy(X)
    mxops.save(copy, tmp_path / "low")
    graph, *parts = mx.model.load_checkpoint(str(tmp_path / "low"), 0)
    arrays = {**parts[0], **parts[1]}
    packed = mxops.export.to_packed(graph, arrays, SHAPES)
    mxops.save(packed, tmp_path / "packed")
    mxops.export.to_onnx(graph, arrays, SHAPES, tmp_path / "low.onnx")
    builtin = mxops.export.to_builtin(graph, SHAPES)
    folded, constants = mxops.export.fold(builtin, arrays)
    for found in (
        mxops.load(tmp_path / "packed")(X),
        mxops.inline(copy, X)(X),
        *run_onnx(tmp_path / "low.onnx", data=X.asnumpy()),
        *run_builtin(builtin, data=X, **arrays),
        *run_builtin(folded, data=X, **constants),
    ):
        assert decibels(mx.nd.array(found) + 1e-9, wanted) > 45

    nodes = json.loads(packed[0].tojson())["nodes"]
    kinds = [node.get("attrs", {}).get("op_type", node["op"]) for node in nodes]
    assert kinds.count("mxops_program") == 2  # The layers, and the embedding.
    assert list(packed[1]) == ["packed_numbers"]
    assert "Pad" not in kinds
    in_onnx = onnx.load(str(tmp_path / "low.onnx")).graph
    stored = {each.name: onnx.numpy_helper.to_array(each) for each in in_onnx.initializer}
    widths = [stored[node.input[1]] for node in in_onnx.node if node.op_type == "Pad"]
    assert not any(each.reshape(2, -1)[:, 2:].any() for each in widths)  # No image has a border.


def test_gains_before_padding_are_verified():
    """Values at a threshold take another level once a gain has moved, so each needs its check."""

    def wiring(F, n, x):
        for layer in n._children.values():
            x = layer(F.pad(F.LeakyReLU(x), "constant", (0, 0, 0, 0, 1, 1, 1, 1)))
        return x

    x = normal(2, 3, 32, 32)
    net = ready(Wired(wiring, **{name: nn.Conv2D(16, 3) for name in "abcd"}), x)
    for layer in (net.a, net.b, net.c):
        scale(layer.weight, np.s_[::2], 5)
    copy = quietly(net, x)
    graph, _ = mxops.export.to_packed(copy, copy, {"data": x.shape})
    assert sum(name.endswith("_gain") for name in values_of(copy)) >= 3
    assert '"Pad"' not in graph.tojson()


def test_it_trains_with_its_constants_held(stored):
    copy = quietly(stored(trained(), X), X, 4, 6)
    before = values_of(copy)
    trainer = mx.gluon.Trainer(copy.collect_params(), "adam", {"wd": 0.01})
    with mx.autograd.record():
        loss = copy(X).square().sum()
    loss.backward()
    trainer.step(1)
    changed = {name for name, value in values_of(copy).items() if (value != before[name]).any()}
    assert changed == {name for name in before if not name.endswith(("_gain", "_lows"))}
    assert len(steps_of(copy)) > 8
