"""`mxops.load` and `mxops.save`, against MXNet's own ways."""

import resource

import mxops

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

import test_bmxnet
import user_operators  # noqa: F401
from models import X, numpy_mode, sequence, started
from processes import TESTS
from random_graphs import random_parameters, unfused

S = mx.sym
SCORES = S.FullyConnected(S.BatchNorm(S.var("data")), num_hidden=3)
TRUTH = S.var("truth")
PARAMS = random_parameters(SCORES, data=X.shape)
(LOGITS,) = unfused(SCORES, data=X, **PARAMS)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save_as_module(graph, params=PARAMS, epoch=0):
    states = {name: params[name] for name in graph.list_auxiliary_states()}
    arguments = {name: array for name, array in params.items() if name not in states}
    mx.model.save_checkpoint("net", epoch, graph, arguments, states)


def small_net():
    layers = nn.Conv2D(8, 3), nn.BatchNorm(), mxops.nn.QActivation(4)
    return sequence(*layers, mxops.nn.QConv2D(8, 3, weight_bits=4), nn.Dense(3))


def assert_close(found, wanted, atol=1e-5):
    wanted = wanted if isinstance(wanted, np.ndarray) else wanted.asnumpy()
    np.testing.assert_allclose(found.asnumpy(), wanted, atol=atol)


@pytest.mark.parametrize(
    ("graph", "wanted"),
    [
        (S.SoftmaxOutput(SCORES), np.exp(LOGITS) / np.exp(LOGITS).sum(1, keepdims=True)),
        (S.LinearRegressionOutput(SCORES, TRUTH / 255), LOGITS),
        (S.LogisticRegressionOutput(SCORES), 1 / (1 + np.exp(-LOGITS))),
        (S.Group([S.MakeLoss(SCORES - TRUTH), S.BlockGrad(SCORES)]), LOGITS),
        (S.Group([S.SVMOutput(SCORES, TRUTH), S.BlockGrad(TRUTH)]), LOGITS),
        (S.Custom(SCORES, op_type="users_double"), 2 * LOGITS),
    ],
    ids=["softmax", "linear", "logistic", "own loss", "label passed on", "CustomOp"],
)
def test_labels_and_losses_are_dropped(graph, wanted):
    save_as_module(graph)
    assert_close(mxops.load("net")(X), wanted)


def test_the_latest_epoch_is_the_default(tmp_path):
    for epoch in (2, 10, 10_000):
        save_as_module(SCORES * 1, {k: v + (epoch != 10_000) for k, v in PARAMS.items()}, epoch)
    (tmp_path / "net-large-20000.params").touch()
    assert_close(mxops.load(tmp_path / "net")(X), LOGITS)
    assert np.abs(mxops.load("net", 2)(X).asnumpy() - LOGITS).min() > 1


def test_several_inputs_keep_their_order():
    class Reversed(gluon.HybridBlock):
        def hybrid_forward(self, F, first, unused, second):
            return second - 3 * first

    inputs = [S.var("timestep"), S.var("sample_weight")]
    for block in (Reversed(), gluon.SymbolBlock(inputs[1] - 3 * inputs[0], inputs)):
        mxops.save(block, "net")
        assert_close(mxops.load("net")(X, X**2), X**2 - 3 * X)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_net_that_starts_with_an_embedding(dtype):
    net, words = sequence(nn.Embedding(9, 4), nn.Dropout(0.5), nn.Dense(2)), mx.nd.eye(3) * 8
    net.initialize()
    wanted = net(words)
    net.cast(dtype)
    mxops.save(net, "net")
    assert_close(mxops.load("net")(words.astype("int32")), wanted, atol=1e-4)


@pytest.mark.parametrize("saved_in_numpy", [False, True])
@pytest.mark.parametrize("loaded_in_numpy", [False, True])
def test_a_block_in_either_mode(saved_in_numpy, loaded_in_numpy):
    with numpy_mode(saved_in_numpy):
        net = small_net()
        net.initialize(mx.init.Xavier())
        wanted = net(X.as_np_ndarray() if saved_in_numpy else X)
        mxops.save(net, "net", 3)
    with numpy_mode(loaded_in_numpy):
        x = X.as_np_ndarray() if loaded_in_numpy else X
        found = mxops.load("net")(x)
        assert type(found) is type(x)
        assert_close(found, wanted)


def test_mxnet_reads_what_is_saved():
    net = started(small_net())
    packed = mxops.export.to_packed(net, net, {"data": X.shape}, verbose=False)
    for model in (net, packed):
        mxops.save(model, "net", force=True)
        module = mx.mod.Module.load("net", 0, label_names=None)
        module.bind([("data", X.shape)], for_training=False)
        mxops.save(mxops.load("net"), "again", force=True)
        imported = nn.SymbolBlock.imports("again-symbol.json", "data", "again-0000.params")
        for found in (module.predict(X), imported(X), mxops.load("again")(X)):
            assert_close(found, net(X))


def test_a_loaded_net_trains_as_the_original_does():
    net = mxops.nn.quantize(started(sequence(nn.Dense(4), nn.Dense(3))), X, skip=(), verbose=False)
    mxops.save(net, "net")
    loaded = mxops.load("net")
    for each in (net, loaded):
        trainer = gluon.Trainer(each.collect_params(), "sgd", {"learning_rate": 0.01, "wd": 0.5})
        with mx.autograd.record():
            loss = each(X).sum()
        loss.backward()
        trainer.step(1)
    for name, parameter in net.collect_params().items():
        assert_close(loaded.params[name].data(), parameter.data())
    loaded.save_parameters("trained.params")
    mxops.load("net").load_parameters("trained.params")


@pytest.mark.parametrize("casts_inside", [False, True])
def test_float16_runs_on_a_cpu(casts_inside):
    net = started(sequence(nn.Conv2D(8, 3), nn.BatchNorm(), nn.Dense(3)))
    wanted = net(X)
    net.cast("float16")
    data = S.var("data")
    mxops.save((net(data.astype("float16") if casts_inside else data), net), "net")
    for dtype in ("float16", "float32"):
        assert_close(mxops.load("net")(X.astype(dtype)), wanted, atol=0.01)


def test_a_checkpoint_of_bmxnet(tmp_path):
    found = mxops.load(test_bmxnet.write(tmp_path, 32))(mx.nd.array(test_bmxnet.X))
    assert_close(found, test_bmxnet.expected(), atol=0)


@pytest.mark.parametrize("folder", sorted((TESTS / "stored").iterdir()), ids=lambda f: f.name)
def test_the_stored_checkpoints(folder):
    names = S.load(str(folder / "model-symbol.json")).list_outputs()
    with np.load(folder / "expected.npz") as expected:
        found = mxops.load(folder / "model")(mx.nd.array(expected["data"]))
        for name, output in zip(names, found if names[1:] else [found]):
            np.testing.assert_allclose(output.asnumpy(), expected[name], rtol=1e-4, atol=1e-4)


def test_what_cannot_be_loaded_is_named():
    with pytest.raises(FileNotFoundError, match=r"net-symbol\.json"):
        mxops.load("net")
    save_as_module(SCORES, {k: v for k, v in PARAMS.items() if not k.endswith("bias")})
    with pytest.raises(ValueError, match=r"net-0000\.params lacks the parameter '.*bias'"):
        mxops.load("net")


def test_a_damaged_symbol_file_is_named(tmp_path):
    save_as_module(S.Custom(S.identity(SCORES, name="damaged"), op_type="users_double"))
    path = tmp_path / "net-symbol.json"
    path.write_text(path.read_text().replace('"damaged"', "null"))
    with pytest.raises(ValueError, match=r"net-symbol\.json"):
        mxops.load("net")


def test_what_cannot_be_saved_is_named(tmp_path):
    deferred = nn.Dense(3)
    deferred.initialize()
    for model, prefix, error, words in (
        (SCORES, "net", TypeError, r"HybridBlock or \(sym, params\)"),
        ((SCORES, {}), "net", ValueError, "params lacks the parameter"),
        (deferred, "net", ValueError, "call it once first"),
        ((SCORES, PARAMS), "models/", ValueError, "is a folder"),
    ):
        with pytest.raises(error, match=words):
            mxops.save(model, prefix)
    assert not list(tmp_path.iterdir())


def test_no_other_model_is_lost():
    net = started(sequence(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu"), nn.Dense(3)))
    low_bit = mxops.nn.convert(net, 2, 2, skip="last", verbose=False)
    mxops.save(net, "net", 9)
    mxops.save(net, "net", 10)
    mxops.save(mxops.load("net"), "net", 11)
    with pytest.raises(ValueError, match="another graph, which epoch 11 needs"):
        mxops.save(low_bit, "net")
    assert_close(mxops.load("net", 9)(X), net(X))

    packed = mxops.export.to_packed(low_bit, low_bit, {"data": X.shape}, verbose=False)
    for model, prefix in ((net, "best"), (low_bit, "best"), (packed, "small"), (packed, "small")):
        mxops.save(model, prefix)
    with pytest.raises(ValueError, match=r"can still be trained.*force=True"):
        mxops.save(packed, "best")
    assert_close(mxops.load("best")(X), low_bit(X), atol=0)


@pytest.mark.parametrize("units", [1, 1000], ids=["in the symbol", "in the parameters"])
@pytest.mark.parametrize("missing", [1, 300])
def test_a_disk_that_fills_loses_nothing(units, missing, tmp_path):
    def contents():
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    first, second = (nn.Dense(units, in_units=8, prefix="net_") for _ in range(2))
    for net in (first, second):
        net.initialize()
    mxops.save(first, "model")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - missing, limits[1]))
    try:
        with pytest.raises(OSError, match=r"No space left|File too large"):
            mxops.save(second, "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before
