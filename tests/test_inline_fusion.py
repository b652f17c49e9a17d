"""What a GPU can fuse of `inline`'s graphs, both ways. Each other node is a launch of its own."""

import json
import re
from collections import Counter

import mxops
from mxops import extend
from mxops.nn import LearnedQuantizer
from mxops.nn._learned import ChannelQuantizer
from mxops.testing import check_operator

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.model_zoo import vision

# Of those in MXNet's src/operator/fusion/fused_op-inl.h, the ones that our formulas may use.
FUSABLE = {
    *("clip", "Cast", "exp", "tanh", "sigmoid", "abs", "floor", "round", "sign", "negative"),
    *("elemwise_add", "elemwise_sub", "elemwise_mul", "elemwise_div", "add_n", "zeros_like"),
    *("_plus_scalar", "_minus_scalar", "_rminus_scalar", "_mul_scalar", "_div_scalar"),
    *("Reshape", "_copy", "_identity_with_attr_like_rhs", "broadcast_like"),
    *(f"_backward_{op}" for op in ("clip", "cast", "tanh", "sigmoid", "sub", "mul", "div")),
    *(f"_backward_{op}" for op in ("mul_scalar", "div_scalar", "reshape")),
}
MAPS = (2, 4, 3, 3)
STEP_GRADIENT = {"_broadcast_backward": 1}


def nodes_of(symbol):
    return json.loads(symbol.tojson())["nodes"]


def inlined(f, dtype="float32", *, as_weights=False):
    x = mx.sym.var("x", dtype=dtype, shape=MAPS if as_weights else None)
    return mxops.inline(f(x), {} if as_weights else {"x": MAPS})


def unfusable(graph, grad_req="write"):
    """Forward and backward."""
    executor = graph.simple_bind(mx.cpu(), grad_req, x=MAPS)
    return Counter(op for op in re.findall(r"Op:(\w+)", executor.debug_str()) if op not in FUSABLE)


def assert_broadcasts_once_and_first(graph):
    """A `broadcast_like` fuses only with what follows it."""
    nodes = nodes_of(graph)
    (spreading,) = (node for node in nodes if node["op"] == "broadcast_like")
    assert nodes[spreading["inputs"][1][0]]["name"] in ("x", "x_as_float32", "x_as_float16")


@pytest.mark.parametrize(
    "block",
    [
        mxops.nn.Tanh(),
        mxops.nn.Clip(0, 0.1),
        mxops.nn.Round(),
        mxops.nn.Sign(),
        mxops.nn.QActivation(4),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_pointwise_operators_fuse(block, dtype):
    assert not unfusable(inlined(block, dtype))


@pytest.mark.parametrize(
    ("levels", "count"),
    [
        ({"bits": 4}, 9),
        ({"bits": 1}, 9),
        ({"bits": 4, "zero_point": 3}, 9),
        ({"bits": 8, "signed": True, "axis": 0}, 9),
        ({"bits": 1, "signed": True, "axis": 0}, 15),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_learned_quantizer_fuses_but_for_the_sum_of_its_steps_gradient(levels, count, dtype):
    block = LearnedQuantizer(**levels)
    block.cast(dtype)
    graph = inlined(block, dtype, as_weights="axis" in levels)
    assert unfusable(graph) == STEP_GRADIENT
    assert_broadcasts_once_and_first(graph)
    if dtype == "float32":
        own = (node for node in nodes_of(graph) if node["name"].startswith(block.prefix))
        assert sum(node["op"] != "null" for node in own) == count


def test_zero_points_per_channel_fuse():
    lows = mx.gluon.Parameter("own_lows", "null", (1, 4, 1, 1))
    graph = inlined(ChannelQuantizer(4, lows, "own_"))
    gradients = {name: "null" if name == lows.name else "write" for name in graph.list_inputs()}
    assert unfusable(graph, gradients) == STEP_GRADIENT
    own = (node for node in nodes_of(graph) if node["name"].startswith("own_"))
    assert sum(node["op"] != "null" for node in own) == 12


@pytest.mark.parametrize(("bits", "count"), [(1, 2), (2, 10)])
def test_dorefas_weights(bits, count):
    graph = inlined(mxops.nn.QuantizeWeight(bits), as_weights=True)
    assert sum(unfusable(graph).values()) == count


@extend.elementwise("tests_fusing_swish")
def swish(x, beta):
    return x * (beta * x).sigmoid()


@extend.elementwise("tests_fusing_levels")
def own_quantizer(x, log_step):
    step = log_step.exp().positive()
    clipped = (x / step).clip(-8, 7)
    return extend.straight_through(clipped.round(), clipped) * step


@pytest.mark.parametrize("operator", [swish, own_quantizer])
def test_a_users_formula_with_a_parameter_per_channel(operator):
    graph = inlined(lambda x: operator(x, mx.sym.var("parameter", shape=(4, 1, 1))))
    assert unfusable(graph) == STEP_GRADIENT
    assert_broadcasts_once_and_first(graph)


def test_a_users_quantizer_is_right():
    def levels(x, log_step):
        u = x / np.exp(log_step)
        return u, np.rint(u.clip(-8, 7)), (u >= -8) & (u <= 7)

    def gradient(g, x, log_step):
        u, level, inside = levels(x, log_step)
        return g * inside, (g * (level - u * inside)).sum(0) * np.exp(log_step)

    x, log_step = np.arange(-30, 30).reshape(20, 3) * 0.33 + 0.02, np.float64([0, 0, 0])
    check_operator(
        own_quantizer, lambda x, s: levels(x, s)[1] * np.exp(s), x, log_step, gradient=gradient
    )


def test_a_resnet_keeps_no_custom_node_and_its_activations_fuse():
    net = vision.resnet18_v1()
    net.initialize()
    net = mxops.nn.convert(net, 2, 2, verbose=False)
    quantizers = [
        node["name"]
        for node in nodes_of(net(mx.sym.var("x")))
        if node.get("attrs", {}).get("op_type") == "mxops_quantize_activation"
    ]
    nodes = nodes_of(mxops.inline(net, mx.nd.ones((1, 3, 32, 32)))(mx.sym.var("x")))
    assert "Custom" not in {node["op"] for node in nodes}
    own = [node["op"] for node in nodes if node["name"].split("_step")[0] in quantizers]
    assert len(quantizers) == 17
    assert len(own) == 6 * 17
    assert set(own) <= FUSABLE
