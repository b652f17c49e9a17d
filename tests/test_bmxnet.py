"""Checkpoints of BMXNet 1, written here as it and its converter write them."""

import json

import mxops
from mxops import cli
from mxops.compat import load_bmxnet

import mxnet as mx
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

RANDOM = np.random.default_rng(0)
X = np.round(RANDOM.normal(size=(3, 64, 4, 4))).astype("float32")
PARAMS = {
    "arg:conv_weight": RANDOM.normal(size=(32, 64, 3, 3)),
    "arg:conv_bias": RANDOM.normal(size=32),
    "arg:norm_gamma": RANDOM.normal(size=32),
    "arg:norm_beta": RANDOM.normal(size=32),
    "aux:norm_moving_mean": 288 + RANDOM.normal(size=32),
    "aux:norm_moving_var": np.full(32, 100 - 1e-3),
    "arg:dense_weight": RANDOM.normal(size=(5, 128)),
}


def expected():
    """A layer pads with zeros, takes signs, and counts those that agree."""
    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (1, 1)])
    seen = sliding_window_view(padded >= 0, (3, 3), (2, 3))[:, None, :, ::2, ::2]
    signs = (PARAMS["arg:conv_weight"] >= 0)[:, :, None, None]
    bias, gamma, beta, mean = (array[:, None, None] for array in list(PARAMS.values())[1:5])
    y = ((seen == signs).sum((2, 5, 6)) + bias - mean) / 10 * gamma + beta
    return ((y.reshape(3, 1, -1) >= 0) == (PARAMS["arg:dense_weight"] >= 0)).sum(2)


def words(bits, dtype):
    return np.packbits(bits.ravel() >= 0, bitorder="little").view(dtype)


def write(folder, word_bits=None, dtype="float32", **changes):
    layer = {"act_bit": "1", **({"binarized_weights_only": "True"} if word_bits else {})}
    window = {"kernel": "(3, 3)", "pad": "(1, 1)", "stride": "(2, 2)", "num_filter": "32"}
    names = ["data", *(name[4:] for name in PARAMS)]
    nodes = [{"op": "null", "name": name, "inputs": []} for name in names]
    for op, name, inputs, attributes in [
        ("QActivation", "passes", [0], {"act_bit": "1", "backward_only": "True"}),
        ("QConvolution", "conv", [8, 1, 2], {**layer, **window, "no_bias": "False"}),
        ("BatchNorm", "norm", [9, 3, 4, 5, 6], {"fix_gamma": "False"}),
        ("QActivation", "signs", [10], {}),
        ("QFullyConnected", "dense", [11, 7], {**layer, "num_hidden": "5"}),
    ]:
        attributes = {**attributes, **changes.get(name, {})}
        node = {"op": attributes.pop("op", op), "name": name, "attr": attributes}
        nodes.append({**node, "inputs": [[index, 0, 0] for index in inputs]})
    saved = {"nodes": nodes, "arg_nodes": list(range(8)), "heads": [[12, 0, 0]]}
    saved["attrs"] = {"mxnet_version": ["int", 903]}
    (folder / "old-symbol.json").write_text(json.dumps(saved))
    params = {name: array.astype("float32") for name, array in PARAMS.items()}
    if word_bits:
        by_word = params["arg:dense_weight"].reshape(5, -1, word_bits).swapaxes(0, 1)
        params["arg:dense_weight"] = words(by_word, dtype)
        params["arg:conv_weight"] = words(params["arg:conv_weight"], dtype).reshape(32, -1, 3, 3)
    arrays = {name: mx.nd.array(array, dtype=array.dtype) for name, array in params.items()}
    mx.nd.save(str(folder / "old-0007.params"), arrays)
    return folder / "old"


def predict(symbol, weights, states):
    model = mx.mod.Module(symbol, label_names=None)
    model.bind([("data", X.shape)], for_training=False)
    model.set_params(weights, states)
    return model.predict(mx.nd.array(X)).asnumpy()


@pytest.mark.parametrize(
    ("written", "dtype", "given"),
    [
        (None, "float32", None),
        (32, "float32", 32),
        (32, "int32", 32),
        (32, "float32", None),
        (64, "float64", 64),
        (64, "float64", None),
    ],
)
def test_values(written, dtype, given, tmp_path):
    loaded = load_bmxnet(write(tmp_path, written, dtype), 7, given)
    np.testing.assert_array_equal(predict(*loaded), expected())


@pytest.mark.parametrize("target", [["builtin", "--fold"], ["packed"]], ids=str)
def test_the_command_takes_them(target, tmp_path):
    arguments = [write(tmp_path, 32), "--epoch=7", "--input=data:1,64,4,4", "--word-bits=32"]
    assert not cli.main(["export", *map(str, arguments), f"--out={tmp_path}/new", "--to", *target])
    exported = mx.model.load_checkpoint(f"{tmp_path}/new", 0)
    np.testing.assert_array_equal(predict(*exported), expected())


def test_packed_they_are_one_program(tmp_path):
    symbol, weights, states = load_bmxnet(write(tmp_path), 7)
    packed, _ = mxops.export.to_packed(symbol, weights | states, {"data": X.shape})
    ops = [node["op"] for node in json.loads(packed.tojson())["nodes"] if node["op"] != "null"]
    assert ops == ["Custom"]


@pytest.mark.parametrize(
    ("words", "arguments", "word_bits"),
    [
        ("in 32-bit words", {"word_bits": 32}, 64),
        ("word_bits is 16", {"word_bits": 32}, 16),
        ("in 64-bit words", {"word_bits": 64, "dtype": "float64"}, 32),
        ("'conv'.*act_bit=2", {"conv": {"act_bit": "2"}}, None),
        ("'dense'.*weight_bit=4", {"dense": {"weight_bit": "4"}}, None),
        ("'signs'.*act_bit=4", {"signs": {"act_bit": "4"}}, None),
        ("'conv'.*scaling_mode=forward", {"conv": {"scaling_mode": "forward"}}, None),
        ("QConvolution_v1", {"conv": {"op": "QConvolution_v1"}}, None),
        ("det_sign", {"signs": {"op": "det_sign"}}, None),
        ("'conv'.*do not fit", {"word_bits": 32, "conv": {"num_filter": "7"}}, 32),
        ("'conv'.*kernel is missing or damaged", {"word_bits": 32, "conv": {"kernel": "0"}}, 32),
    ],
)
def test_anything_else_is_refused_by_name(words, arguments, word_bits, tmp_path):
    with pytest.raises(ValueError, match=words):
        load_bmxnet(write(tmp_path, **arguments), 7, word_bits)
