"""What `builtin` does to spare a quantizer's scalar operators, and that the values stay."""

import json
from collections import Counter

import mxops
from mxops._graph.model import model_of
from mxops._passes import rescale
from mxops._targets.builtin import export_folded
from mxops._verify import verify
from mxops.export import to_builtin

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.model_zoo import vision

from deployments import run_builtin
from random_graphs import SHAPE, UNARY, convolution, random_graph, random_parameters, unfused

S = mx.sym
DATA = S.var("data")
X = np.random.default_rng(1).normal(size=SHAPE).astype("float32")
FACTORS = {"_mul_scalar", "_div_scalar", "broadcast_mul", "broadcast_div"}


def learned(x, bits=3, signed=True):
    return mxops.fake_quantize(x, S.exp(S.var(f"{x.name}_step", shape=(1,))) / 7, bits, signed)


SCALING = [
    lambda x: mxops.quantize_activation(x, 2),
    lambda x: mxops.quantize_activation(x, 3),
    learned,
    lambda x: learned(x, 4, False),
    lambda x: x * 0.3,
    lambda x: x / -2,
]


def operators(graph):
    return Counter(node["op"] for node in json.loads(graph.tojson())["nodes"])


def folded(graph, params=None, x=X):
    """Verified, and compared as a whole too: on these few values, none lies at a threshold."""
    params = params or random_parameters(graph, data=x.shape)
    model = model_of(graph, params, {"data": x.shape})
    export = export_folded(model)
    verify(model, export)
    assert export.graph.symbol().list_outputs() == graph.list_outputs()
    found = run_builtin(export.graph.symbol(), data=x, **export.graph.parameters())
    for one, wanted in zip(found, unfused(graph, data=x, **model.parameters())):
        np.testing.assert_allclose(one, wanted, rtol=1e-4, atol=1e-4)
    return export.graph


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs(seed):
    folded(random_graph(seed, 12, [*UNARY, *SCALING, *SCALING]))


def test_only_the_rounding_is_left_of_a_residual_nets_quantizers():
    mx.random.seed(0)
    net, x = vision.ResNetV1(vision.BasicBlockV1, [1, 1], [8, 8, 16]), X[:, :3]
    net.initialize(mx.init.Xavier(magnitude=9))
    net(mx.nd.array(x))
    low_bit = mxops.nn.convert(net, 2, 2, verbose=False)
    left = operators(folded(low_bit(DATA), low_bit, x).symbol())
    assert left["_plus_scalar"] == left["_minus_scalar"] == 5
    assert FACTORS.isdisjoint(left)


@pytest.mark.parametrize("fix_gamma", [True, False])
def test_a_learned_step_goes_into_the_layers_on_both_sides(fix_gamma):
    before = S.relu(S.BatchNorm(convolution(DATA), fix_gamma=fix_gamma))
    graph = S.FullyConnected(S.BatchNorm(learned(before)).flatten(), num_hidden=3)
    assert FACTORS.isdisjoint(operators(folded(graph).symbol()))


def test_an_output_keeps_its_name_and_its_scale():
    layer = convolution(DATA)
    folded(layer * 255)
    folded(S.Group([learned(layer), convolution(learned(layer, 2))]))


def test_shared_weights_are_stored_once():
    graph, shared = DATA, {"weight": S.var("weight"), "no_bias": True}
    for bits in (2, 3, 4):
        graph = convolution(mxops.quantize_activation(graph, bits), **shared)
    assert list(folded(graph).parameters()) == ["weight"]


@pytest.mark.parametrize("top", [3e38, np.inf])
def test_a_bound_at_the_end_of_float32(top):
    folded(S.tanh(convolution(DATA).clip(0, top) * 100))


def test_a_wrong_gain_is_refused(monkeypatch):
    monkeypatch.setattr(rescale, "keeps_levels", lambda node: node.op == "tanh")
    graph = convolution(mxops.quantize_activation(S.tanh(convolution(DATA), name="bent"), 2))
    with pytest.raises(ValueError, match="node 'bent'"):
        folded(graph)


@pytest.mark.parametrize("quantizer", [mxops.sign, lambda x: mxops.quantize_activation(x, 2)])
def test_max_pooling_comes_before_its_quantizer(quantizer):
    levels, window = quantizer(DATA), {"kernel": (3, 3), "stride": (2, 2), "pad": (1, 1)}
    pooled = S.Pooling(levels, **window)
    for graph, is_swapped in (
        (pooled, True),
        (S.Pooling(levels, pool_type="avg", **window), False),
        (S.Group([levels, pooled]), False),
    ):
        plain = to_builtin(graph, {"data": SHAPE})
        assert plain.list_outputs() == graph.list_outputs()
        assert (json.loads(plain.tojson())["nodes"][-1]["op"] != "Pooling") == is_swapped
        for found, wanted in zip(run_builtin(plain, data=X), unfused(graph, data=X)):
            np.testing.assert_array_equal(found, wanted)
