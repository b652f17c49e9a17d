"""One net in every spelling, through every target: the same values, and the same nodes."""

import functools
import json
from collections import Counter

import mxops
from mxops import cli

import mxnet as mx
import numpy as np
import pytest
from mxnet.symbol import _internal
from mxnet.symbol.numpy import _internal as npi

from deployments import onnx_operators, run_builtin, run_onnx, session
from random_graphs import random_parameters, unfused

S = mx.sym
SHAPE = (2, 8, 8, 8)
X = np.random.default_rng(3).normal(size=SHAPE).astype("float32")
NORM = {"fix_gamma": False, "eps": 1e-3}


def in_numpy(function):
    return lambda *xs, **k: function(*(x.as_np_ndarray() for x in xs), **k).as_nd_ndarray()


def normalized(operator, **options):
    def apply(x, name):
        roles = ("gamma", "beta", "moving_mean", "moving_var")
        return operator(x, *(S.var(f"{name}_{role}") for role in roles), **NORM, **options)

    return apply


def padded(x):
    return S.pad(x, "constant", (0, 0, 0, 0, 1, 1, 1, 1))


SPELLINGS = {
    "relu": {
        "Activation": lambda x: S.Activation(x, "relu"),
        "relu": S.relu,
        "npx.relu": in_numpy(S.npx.relu),
        "maximum": lambda x: S.maximum(x, 0),
        "np.maximum": in_numpy(lambda x: S.np.maximum(x, 0)),
        "open clip": lambda x: x.clip(0, np.inf),
        "our open clip": lambda x: mxops.clip(x, 0, None),
        "behind dropout": lambda x: S.relu(S.Dropout(x)),
    },
    "clip": {
        "clip": lambda x: x.clip(0, 6),
        "np.clip": in_numpy(lambda x: S.np.clip(x, 0, 6)),
        "our clip": lambda x: mxops.clip(x, 0, 6),
        "minimum of relu": lambda x: S.minimum(S.relu(x), 6),
        "maximum of minimum": lambda x: S.maximum(S.minimum(x, 6), 0),
    },
    "concat": {
        "concat": S.concat,
        "negative axis": lambda *xs: S.concat(*xs, dim=-3),
        "np.concatenate": in_numpy(lambda *xs: npi.concatenate(*xs, axis=1)),
    },
    "add": {
        "elemwise_add": _internal._plus,
        "broadcast_add": S.broadcast_add,
        "add_n": S.add_n,
        "np.add": in_numpy(S.np.add),
    },
    "norm": {
        "BatchNorm": normalized(S.BatchNorm),
        "SyncBatchNorm": normalized(S.contrib.SyncBatchNorm, key="any"),
        "BatchNorm_v1": lambda x, name: S.BatchNorm_v1(x, name=name, **NORM),
    },
    "norm_and_relu": {"apart": None, "BatchNormWithReLU": normalized(S.contrib.BatchNormWithReLU)},
    "padding": {"own": None, "Pad before": "before", "Pad after the quantizer": "after"},
}


def net(**chosen):
    parts = {kind: ways[chosen.get(kind, next(iter(ways)))] for kind, ways in SPELLINGS.items()}
    relu, norm, padding = (parts[kind] for kind in ("relu", "norm", "padding"))

    def layer(x, name, channels=8):
        x = padded(x) if padding == "before" else x
        x = mxops.fake_quantize(x, S.full(1, 5 / 255), 8)
        weight = S.var(f"{name}_weight", shape=(8, channels, 3, 3))
        weight = mxops.fake_quantize(weight, S.full(1, 0.04), 4, signed=True)
        x = padded(x) if padding == "after" else x
        pad = (0, 0) if padding else (1, 1)
        return S.Convolution(x, weight, kernel=(3, 3), pad=pad, num_filter=8, name=name)

    first = layer(S.var("data"), "a")
    both = parts["norm_and_relu"] or (lambda x, name: relu(norm(x, name)))
    second = parts["clip"](norm(layer(both(first, "a"), "b"), "b"))
    third = relu(layer(second, "c"))
    fourth = relu(parts["add"](norm(layer(third, "d"), "d"), third))
    return layer(parts["concat"](fourth, third), "e", 16)


PARAMS = random_parameters(net(), data=SHAPE)


def nodes_of(symbol):
    """With all that a packed node has absorbed."""
    found = Counter()
    for node in json.loads(symbol.tojson())["nodes"]:
        if node["op"] != "null":
            found[node["op"], str(node["attrs"]) if node["op"] == "Custom" else ""] += 1
    return found


@functools.cache
def exported(folder, target, **chosen):
    """The output, and the nodes that are left once the runtime has merged what it can."""
    prefix = folder / "-".join([target, *chosen, *chosen.values()])
    mxops.save((net(**chosen), PARAMS), prefix)
    out, flags = f"{prefix}-out", [f"--{flag}" for flag in target.split()[1:]]
    flags += ["--to", target.split()[0], "--out", out, "--input=data:2,8,8,8"]
    # The values are compared here.
    assert cli.main(["export", str(prefix), "--no-verify", *flags]) == 0
    if target == "onnx":
        session(out, optimized=f"{out}.merged")
        return run_onnx(out, data=X)[0], Counter(onnx_operators(f"{out}.merged"))
    if target == "builtin":
        symbol, params = S.load(out), PARAMS
    else:
        symbol, arguments, states = mx.model.load_checkpoint(out, 0)
        params = arguments | states
    (found,) = (unfused if target == "packed" else run_builtin)(symbol, data=X, **params)
    return found, nodes_of(symbol)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spellings")


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(mxops._verify.costs, "TIMING_SECONDS", 0)


@pytest.mark.parametrize(
    ("kind", "way"), [(kind, way) for kind, ways in SPELLINGS.items() for way in list(ways)[1:]]
)
def test_a_spelling_changes_nothing(kind, way, folder):
    (wanted,) = unfused(net(**{kind: way}), data=X, **PARAMS)
    for target in ("builtin", "builtin fold", "onnx", "packed"):
        found, nodes = exported(folder, target, **{kind: way})
        plain, plain_nodes = exported(folder, target)
        assert nodes == plain_nodes, target
        np.testing.assert_array_equal(found, plain, target)
        # A few values flip at thresholds, each by a 255th of the range.
        assert np.abs(found - wanted).mean() < 0.01 * wanted.std(), target


def test_what_the_plain_spelling_fuses(folder):
    packed = Counter(op for op, _ in exported(folder, "packed")[1].elements())
    assert packed == {"Custom": 1}
    assert exported(folder, "onnx")[1]["QLinearConv"] == 2


@pytest.mark.parametrize("padding", ["Pad before", "Pad after the quantizer"])
def test_folded_padding_is_verified_at_any_size(padding, tmp_path):
    arguments = net(padding=padding, concat="np.concatenate"), PARAMS, {"data": SHAPE}
    mxops.export.to_packed(*arguments, dynamic_axes={"data": (2, 3)})
    mxops.export.to_onnx(*arguments, tmp_path / "model.onnx", dynamic_axes={"data": (2, 3)})


def test_padding_is_not_folded_where_onednn_would_get_it_wrong():
    data = S.pad(S.var("data"), "constant", (0, 0, 0, 0, 4, 4, 4, 4))
    graph = S.Convolution(data, kernel=(5, 5), stride=(3, 1), dilate=(2, 2), num_filter=64)
    x = np.resize(X, (2, 1, 10, 7))
    params = random_parameters(graph, data=x.shape)
    found = run_builtin(mxops.export.to_builtin(graph, {"data": x.shape}), data=x, **params)
    np.testing.assert_allclose(found, unfused(graph, data=x, **params), atol=1e-5)


@pytest.mark.parametrize(
    "before",
    [
        lambda x: mxops.sign(padded(x)),
        lambda x: S.pad(x, "constant", (0, 0, 0, 0, 1, 1, 1, 1), 1),
        lambda x: S.pad(x, "reflect", (0, 0, 0, 0, 1, 1, 1, 1)),
        lambda x: S.pad(x, "constant", (0, 0, 0, 0, 0, 1, 0, 1)),
    ],
    ids=["zero becomes one", "ones", "reflected", "uneven"],
)
def test_other_padding_stays(before):
    graph = S.Convolution(before(S.var("data")), kernel=(3, 3), num_filter=2)
    params = random_parameters(graph, data=SHAPE)
    found = run_builtin(mxops.export.to_builtin(graph, {"data": SHAPE}), data=X, **params)
    np.testing.assert_allclose(found, unfused(graph, data=X, **params), atol=1e-5)
