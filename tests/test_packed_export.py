"""Packed models against the simulated ones that they come from."""

import json
import re

import mxops
from mxops import cli
from mxops._targets.packed import nodes as packed_nodes
from mxops._verify import costs
from mxops.export import to_packed

import mxnet as mx
import numpy as np
import pytest
from mxnet import sym as S  # noqa: N812
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from models import numpy_mode, sequence
from processes import run_code

SHAPE = (2, 32, 7, 6)
LAYER, RESIDUAL, ENCODE = "layer", "residual_layer", "encode"


def learned(x, bits, signed, shape=(1,), axis=None):
    step = S.exp(S.var(mx.name.NameManager.current.get(None, "log_step"), shape=shape)) / 2**bits
    return mxops.fake_quantize(x, step, bits, signed, axis)


def act(x, bits=2):
    return mxops.quantize_activation(x, bits)


def weight(shape, quantize=lambda w: mxops.quantize_weight(w, 2), name=None):
    return quantize(S.var(mx.name.NameManager.current.get(name, "weight"), shape=shape))


def conv(x, channels=32, filters=32, kernel=(3, 3), w=None, groups=1, **attributes):
    w = weight((filters, channels // groups, *kernel)) if w is None else w
    attributes = {"pad": tuple(k // 2 for k in kernel), "num_group": groups, **attributes}
    return S.Convolution(x, w, kernel=kernel, num_filter=filters, **attributes)


def dense(x, inputs, units=10, **attributes):
    return S.FullyConnected(x, weight((units, inputs)), num_hidden=units, **attributes)


def norm(x):
    return S.BatchNorm(x, fix_gamma=False) * 0.1


def pool(x, kind="max", **attributes):
    return S.Pooling(x, pool_type=kind, **{"kernel": (2, 2), "stride": (2, 2), **attributes})


def random_params(graph, shape):
    random = np.random.default_rng(0)
    arguments, _, states = graph.infer_shape(data=shape)
    names = graph.list_arguments() + graph.list_auxiliary_states()
    params = {name: random.normal(size=s) for name, s in zip(names, arguments + states)}
    return {
        name: mx.nd.array(1 + array**2 if name.endswith("var") else array)
        for name, array in params.items()
        if name != "data"
    }


def run(graph, params, x):
    arrays = {**params, "data": mx.nd.array(x, dtype=x.dtype)}
    outputs = mx.nd.CachedOp(graph)(*(arrays[name] for name in graph.list_inputs()))
    return [each.asnumpy() for each in (outputs if isinstance(outputs, list) else [outputs])]


def operators(graph):
    nodes = [node for node in json.loads(graph.tojson())["nodes"] if node["op"] != "null"]
    kinds = (node.get("attrs", {}).get("op_type", node["op"]) for node in nodes)
    return [re.sub("^mxops_(packed_)?", "", kind) for kind in kinds]


def check(graph, shape=SHAPE, other_shape=None, **options):
    """Returns the packed graph's operators. It is run on a batch of another size."""
    params = random_params(graph, shape)
    packed, arrays = to_packed(graph, params, {"data": shape}, **options)
    assert packed.list_outputs() == graph.list_outputs()
    x = np.random.default_rng(1).normal(size=other_shape or (3, *shape[1:])).astype("float32")
    for found, wanted in zip(run(packed, arrays, x), run(graph, params, x)):
        assert wanted.std() > 0
        np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())
    return operators(packed)


@pytest.fixture(autouse=True)
def fresh_names_and_brief_timing(monkeypatch):
    monkeypatch.setattr(costs, "TIMING_SECONDS", 0)
    with mx.name.NameManager():
        yield


WEIGHT_QUANTIZERS = {
    "sign": mxops.sign,
    "dorefa1": lambda w: mxops.quantize_weight(w, 1),
    "dorefa1_per_filter": lambda w: mxops.quantize_weight(w, 1, "filter"),
    "dorefa3_per_filter": lambda w: mxops.quantize_weight(w, 3, "filter"),
    "dorefa8": lambda w: mxops.quantize_weight(w, 8),
    "learned1": lambda w: learned(w, 1, True, (32,), 0),
    "learned2": lambda w: learned(w, 2, True),
    "learned8": lambda w: learned(w, 8, True, (32,), 0),
    "unsigned5": lambda w: learned(w, 5, False),
}
DATA_QUANTIZERS = {
    "sign": mxops.sign,
    "dorefa1": lambda x: act(x, 1),
    "dorefa8": lambda x: act(x, 8),
    "signed1": lambda x: learned(x, 1, True),
    "signed4": lambda x: learned(x, 4, True),
    "unsigned2": lambda x: learned(x, 2, False),
}


@pytest.mark.parametrize("quantize", WEIGHT_QUANTIZERS.values(), ids=list(WEIGHT_QUANTIZERS))
def test_every_pair_of_quantizers(quantize):
    x = S.var("data")
    layers = [conv(q(x), w=weight((32, 32, 3, 3), quantize)) for q in DATA_QUANTIZERS.values()]
    assert check(S.Group(layers)) == [LAYER] * len(layers)


def post_activation(x):
    x = act(norm(conv(act(x))))
    return conv(act(norm(conv(act(norm(conv(x))))) + x))


def own_quantizers(x):
    x = S.relu(norm(conv(act(x))))
    shortcut = conv(act(x, 3), kernel=(1, 1), stride=(2, 2))
    return S.relu(conv(act(S.relu(norm(conv(act(x), stride=(2, 2)))))) + shortcut)


def pre_activation(x):
    x = conv(act(x))
    return conv(act(S.relu(S.BatchNorm(x)))) + x


def also_an_output(x):
    x = norm(conv(act(x)))
    return S.Group([x, conv(act(x)) + x])


def shared(x):
    w = weight((32, 32, 3, 3))
    return conv(act(norm(conv(act(x), w=w))), w=w)


def padded(x, value, mode="constant"):
    return conv(S.pad(x, mode, (0, 0, 0, 0, 1, 1, 2, 2), value), pad=(0, 0))


def fire(x):
    x = act(norm(conv(act(x))))
    return conv(pool(S.concat(act(norm(conv(x))), act(norm(conv(x, kernel=(1, 1)))))), 64)


def dense_block(x):
    x = conv(act(x))
    for channels in (32, 64):
        x = S.concat(x, conv(act(S.relu(S.BatchNorm(x))), channels))
    return x.mean(2)


NETS = {
    "fire": (
        fire,
        [
            LAYER,
            LAYER,
            "quantize_activation",
            LAYER,
            "quantize_activation",
            "Concat",
            "pool",
            LAYER,
        ],
    ),
    "dense_block": (
        dense_block,
        [LAYER, ENCODE, LAYER, "Concat", "transpose", ENCODE, LAYER, "Concat", "mean"],
    ),
    "post_activation": (post_activation, [LAYER, LAYER, RESIDUAL, LAYER]),
    "own_quantizers": (own_quantizers, [LAYER, LAYER, LAYER, RESIDUAL]),
    "pre_activation": (pre_activation, [LAYER, ENCODE, RESIDUAL]),
    "also_an_output": (also_an_output, [LAYER, "transpose", RESIDUAL]),
    "shared": (shared, [LAYER, LAYER]),
    "sum_with_the_input": (lambda x: conv(act(x)) + x, ["transpose", RESIDUAL]),
    "sum_with_itself": (lambda x: (y := conv(act(x))) + y, [LAYER, "elemwise_add"]),
    "broadcast": (
        lambda x: S.broadcast_add(conv(act(x)), x.mean(1, keepdims=True)),
        [LAYER, "mean", "broadcast_add"],
    ),
    "clips": (lambda x: mxops.clip(S.relu(norm(conv(act(x)))).clip(-1, 0.5), 0.1, None), [LAYER]),
    "disjoint_clips": (lambda x: conv(act(x)).clip(-2, -1).clip(1, 2) + x, [LAYER, "elemwise_add"]),
    "dropout": (lambda x: conv(S.Dropout(act(S.Dropout(norm(conv(act(x))))))), [LAYER, LAYER]),
    "two_quantizers": (
        lambda x: conv(act(act(norm(conv(act(x))), 3))),
        [LAYER, "quantize_activation", LAYER],
    ),
    "pool_then_norm": (lambda x: S.BatchNorm(pool(conv(act(x)))), [LAYER, "BatchNorm"]),
    "pool_on_codes": (lambda x: conv(pool(act(norm(conv(act(x)))), pad=(1, 1))), [LAYER, LAYER]),
    "pool_rounding_up": (
        lambda x: conv(act(pool(norm(conv(act(x))), pooling_convention="full"))),
        [LAYER, LAYER],
    ),
    "pool_first": (lambda x: conv(pool(act(x))), ["Pooling", LAYER]),
    "average": (
        lambda x: conv(pool(act(x), "avg", pad=(1, 0))),
        ["quantize_activation", "Pooling", LAYER],
    ),
    "global_average": (
        lambda x: dense(pool(mxops.sign(x), "avg", global_pool=True), 32),
        ["sign", "Pooling", "Flatten", LAYER],
    ),
    "flatten": (
        lambda x: dense(act(norm(dense(pool(act(norm(conv(act(x))))).flatten(), 288, 40))), 40),
        [LAYER, "Flatten", LAYER, LAYER],
    ),
    "implicit_flatten": (
        lambda x: dense(learned(conv(act(x)), 4, True), 32 * 42),
        [LAYER, "Flatten", LAYER],
    ),
    "no_flatten": (
        lambda x: conv(act(S.BatchNorm(dense(act(norm(conv(act(x)))), 6, 32, flatten=False)))),
        [LAYER, LAYER, "transpose", ENCODE, LAYER],
    ),
    "concat": (
        lambda x: conv(S.concat(act(x), act(-x)), 64),
        ["quantize_activation", "_mul_scalar", "quantize_activation", "Concat", LAYER],
    ),
    "groups": (lambda x: conv(act(x), filters=18, groups=2, dilate=(2, 1), stride=(1, 2)), [LAYER]),
    "depthwise": (
        lambda x: conv(act(norm(conv(act(x), filters=40))), 40, 40, (2, 3), groups=40),
        [LAYER, LAYER],
    ),
    "float_input": (
        lambda x: dense(conv(norm(conv(x)) + conv(act(x))), 32 * 42),
        [LAYER, RESIDUAL, LAYER, "Flatten", LAYER],
    ),
    "one_axis": (
        lambda x: conv(act(norm(conv(act(x.reshape((0, 0, -1))), 32, 5, (4,)))), 5, 3, (3,)),
        ["Reshape", LAYER, LAYER],
    ),
    "pad_with_zero": (lambda x: padded(mxops.sign(x), 0), [LAYER]),
    "pad_with_a_level": (lambda x: padded(act(x), 1), [LAYER]),
    "pad_by_reflection": (
        lambda x: padded(act(x), 0, "reflect"),
        ["quantize_activation", "Pad", LAYER],
    ),
}
IN_FLOAT = {
    "not on one set of levels": lambda x: conv(x),
    "input is not on": lambda x: padded(act(x), 0.5),
    "is not on one": lambda x: conv(S.concat(act(x), act(x, 3)), 64),
    "levels of up to 8 bits": lambda x: conv(pool(act(x, 8), "avg")),
    "depthwise": lambda x: conv(x, groups=32),
    "1-D and 2-D": lambda x: conv(act(x.expand_dims(2)), kernel=(1, 3, 3)),
    "transposed": lambda x: S.Deconvolution(
        act(x), weight((32, 4, 2, 2)), kernel=(2, 2), num_filter=4
    ),
    "exceed 32 bits": lambda x: S.FullyConnected(
        act(x.tile((25, 1)), 8), weight((2, 33600), WEIGHT_QUANTIZERS["dorefa8"]), num_hidden=2
    ),
}


@pytest.mark.parametrize(("build", "wanted"), NETS.values(), ids=list(NETS))
def test_what_lies_between_layers(build, wanted):
    assert check(build(S.var("data"))) == wanted


def save(graph, params, prefix):
    states = {name: params[name] for name in graph.list_auxiliary_states()}
    weights = {name: array for name, array in params.items() if name not in states}
    mx.model.save_checkpoint(str(prefix), 0, graph, weights, states)


def command(folder, shape):
    sizes = ",".join(map(str, shape))
    arguments = [f"{folder}/net", f"--input=data:{sizes}", "--to=packed", f"--out={folder}/packed"]
    return cli.main(["export", *arguments])


@pytest.mark.parametrize("reason", IN_FLOAT)
def test_a_layer_that_stays_in_float_is_right_and_small(reason, tmp_path, capsys):
    graph = IN_FLOAT[reason](S.var("data"))
    check(graph)
    params = random_params(graph, SHAPE)
    save(graph, params, tmp_path / "net")
    assert command(tmp_path, SHAPE) == 0
    bits = int(
        re.search(rf"float, from packed (\d)-bit weights: .*{reason}", capsys.readouterr().out)[1]
    )
    stored = mx.nd.load(str(tmp_path / "packed-0000.params")).values()
    assert [a.size for a in stored if a.dtype == np.uint8] == [params["weight0"].size * bits / 8]


def random_graph(random):
    """Every value has 8 channels and one size, so that any may be read by several nodes."""

    def pick(choices):
        return choices[random.integers(len(choices))]

    def quantized(x):
        return pick([*DATA_QUANTIZERS.values(), act, act])(x)

    def layer(x):
        return conv(x, 8, 8, pick([(1, 1), (3, 3)]), groups=pick([1, 1, 2, 8]))

    steps = [
        *[quantized, layer, lambda x: layer(quantized(x)), lambda x: x + pick(values)] * 2,
        lambda x: S.BatchNorm(x, fix_gamma=False),
        lambda x: pool(x, pick(["max", "max", "avg"]), kernel=(3, 3), stride=(1, 1), pad=(1, 1)),
        lambda x: conv(S.concat(x, pick(values)), 16, 8),
        lambda x: dense(x, 4, 4, flatten=False),
        lambda x: dense(pick([x, x.flatten()]), 128, 128).reshape((0, 8, 4, 4)),
        lambda x: x.clip(-0.5, 2),
        S.relu,
        S.tanh,
        S.Dropout,
    ]
    values = [S.var("data")]
    for _ in range(12):
        values.append(pick(steps)(pick([*values[-3:], values[-1], values[-1]])))
    return S.Group([layer(values[-1]), pick(values[1:]).flatten()])


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs_verify(seed):
    """They have too many ties at thresholds for a comparison of their outputs."""
    graph, shape = random_graph(np.random.default_rng(seed)), (2, 8, 4, 4)
    packed, params = to_packed(graph, random_params(graph, shape), {"data": shape})
    assert packed.list_outputs() == graph.list_outputs()
    assert all(array.dtype == np.uint8 for name, array in params.items() if "weight" in name[-6:])


def test_numpy_mode():
    with numpy_mode():
        x = mx.np.array(np.random.default_rng(0).normal(size=(2, 3, 32, 32)), dtype="float32")
        layers = [nn.Conv2D(16, 3), nn.Activation("relu"), nn.Conv2D(8, 3), nn.BatchNorm()]
        net = sequence(*layers, nn.Activation("relu"), nn.MaxPool2D(), nn.Dense(9), nn.Dense(3))
        net.initialize(mx.init.Xavier())
        net(x)
        low = mxops.nn.quantize(net, x, 4, 4, verbose=False)
        packed, params = to_packed(low, low, {"data": x.shape})
        wanted = low(x).asnumpy()
    assert operators(packed) == [LAYER, LAYER, "Flatten", LAYER, LAYER]
    np.testing.assert_allclose(run(packed, params, x.asnumpy())[0], wanted, atol=1e-5)


def test_a_packed_model_packs_again_and_goes_to_no_other_target():
    graph = post_activation(S.var("data"))
    packed, params = to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE})
    assert operators(to_packed(packed, params, {"data": SHAPE})[0]) == operators(packed)
    with pytest.raises(ValueError, match=r"mxops_packed_layer.*only with mxops"):
        mxops.export.to_builtin(packed, {"data": SHAPE})


def test_float64_layers_stay_in_float():
    graph = dense(act(S.var("data")), 12)
    params = {k: v.astype("float64") for k, v in random_params(graph, (2, 12)).items()}
    packed, arrays = to_packed(graph, params, {"data": (2, 12)})
    x = np.random.default_rng(0).random((2, 12))
    np.testing.assert_allclose(run(packed, arrays, x), run(graph, params, x), atol=1e-6)


def test_any_image_size():
    graph = mxops.pixel_shuffle(
        conv(pool(act(norm(post_activation(S.var("data")))), pad=(1, 1))), 2
    )
    check(graph, other_shape=(1, 32, 13, 21), dynamic_axes={"data": (2, 3)})


def test_a_global_average_takes_any_image_size_unasked():
    graph = dense(pool(act(S.var("data"), 1), "avg", global_pool=True), 32)
    check(graph, (2, 32, 4, 4), other_shape=(2, 32, 8, 8))


def test_a_fault_in_the_packing_is_refused_by_name(monkeypatch):
    right = packed_nodes.pack_for
    monkeypatch.setattr(
        packed_nodes, "pack_for", lambda layer, codes: right(layer, codes[..., ::-1])
    )
    graph = conv(mxops.quantize_activation(norm(conv(act(S.var("data")))), 2, name="behind"))
    with pytest.raises(ValueError, match=r"node 'behind'.*differs"):
        to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE})


def small_resnet(version):
    block = {1: vision.BasicBlockV1, 2: vision.BasicBlockV2}[version]
    net = getattr(vision, f"ResNetV{version}")(block, [2, 1], [32, 32, 64], classes=10)
    mx.random.seed(0)
    net.initialize(mx.init.Xavier(magnitude=6))
    x = mx.nd.random.normal(shape=(2, 3, 32, 32))
    net(x)
    return net, x


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("method", ["convert", "quantize"])
def test_the_command_packs_a_resnet_that_loads_in_a_new_process(version, method, tmp_path, capsys):
    net, x = small_resnet(version)
    data = [x] if method == "quantize" else []
    net = getattr(mxops.nn, method)(net, *data, 2, 2, ("first", "last"), verbose=False)
    net.hybridize()
    mx.nd.save(str(tmp_path / "expected"), [x, net(x)])
    net.export(str(tmp_path / "net"))
    assert command(tmp_path, (1, 3, 32, 32)) == 0

    printed = capsys.readouterr().out
    assert len(re.findall(r"conv\d+_fwd +packed, W2A2", printed)) == 7
    assert len(re.findall(r"(conv|dense)0_fwd +float", printed)) == 2
    assert re.search(
        r"Size: [\d,]+ bytes.* before, [\d,]+ after\nTime: .* before, .* after", printed
    )
    before, after = (
        (tmp_path / f"{name}-0000.params").stat().st_size for name in ("net", "packed")
    )
    assert after < before / 6
    assert operators(S.load(str(tmp_path / "packed-symbol.json"))).count("Convolution") == 0
    code = """
        import mxops, mxnet as mx, numpy as np
        x, y = mx.nd.load("expected")
        block = mx.gluon.SymbolBlock.imports("packed-symbol.json", "data", "packed-0000.params")
        module = mx.mod.Module.load("packed", 0, label_names=None)
        module.bind([("data", x.shape)], for_training=False)
        for found in (block(x), module.predict(x)):
            np.testing.assert_allclose(found.asnumpy(), y.asnumpy(), atol=1e-4)
    """
    run_code(code, cwd=tmp_path)
