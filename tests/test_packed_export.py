"""Packed models against the simulated ones that they come from."""

import re

import mxops
from mxops import cli
from mxops._targets.packed.rules import layers
from mxops._verify import costs
from mxops.export import to_packed
from mxops.nn._summarizing import measure

import mxnet as mx
import numpy as np
import pytest
from mxnet import sym as S  # noqa: N812
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from models import numpy_mode, sequence
from packed_runs import operators, run
from processes import run_code

SHAPE = (2, 32, 7, 6)
PROGRAM = "program"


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
    assert check(S.Group(layers)) == [PROGRAM] * len(layers)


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


def gated(x):
    x = norm(conv(act(x)))
    squeezed = S.relu(dense(act(x.mean((2, 3))), 32, 8))
    return conv(
        act(S.broadcast_mul(x, S.sigmoid(dense(act(squeezed), 8, 32)).reshape((0, 32, 1, 1))))
    )


def shuffled_by_hand(x):
    x = S.relu(norm(conv(act(x)))).reshape((0, -4, -1, 4, 0, 0)).reshape((0, 0, -4, 2, 2, 0, 0))
    return conv(act(x.transpose((0, 1, 4, 2, 5, 3)).reshape((0, 0, -3, -3))), 8)


def halves(x):
    left, right = S.split(norm(conv(act(x))), 2)
    return S.concat(conv(act(right), 16), left)


def first(x):
    return norm(conv(act(x)))


ONE_PROGRAM = {
    "fire": fire,
    "post_activation": post_activation,
    "own_quantizers": own_quantizers,
    "pre_activation": pre_activation,
    "shared": shared,
    "gated": gated,
    "shuffled_by_hand": shuffled_by_hand,
    "halves": halves,
    "channel_shuffle": lambda x: halves(
        first(x).reshape((0, -4, 2, -1, -2)).swapaxes(1, 2).reshape((0, -3, -2))
    ),
    "depth_to_space": lambda x: S.depth_to_space(first(x), 2),
    "shuffled_sum": lambda x: mxops.pixel_shuffle(first(x) + x, 2),
    "sum_with_the_input": lambda x: conv(act(x)) + x,
    "sum_with_itself": lambda x: (y := conv(act(x))) + y,
    "swish": lambda x: (y := first(x)) * S.sigmoid(y),
    "hard_swish": lambda x: (y := first(x)) * (y + 3).clip(0, 6) / 6,
    "tanh": lambda x: S.tanh(first(x)) + mxops.tanh(x * 1e-3) - S.abs(1 - x),
    "function_of_codes": lambda x: S.Activation(learned(first(x), 5, True), "softrelu"),
    "clips": lambda x: mxops.clip(S.relu(first(x)).clip(-1, 0.5), 0.1, None),
    "disjoint_clips": lambda x: conv(act(x)).clip(-2, -1).clip(1, 2) + x,
    "dropout": lambda x: conv(S.Dropout(act(S.Dropout(first(x))))),
    "two_quantizers": lambda x: conv(act(act(first(x), 3))),
    "pool_then_norm": lambda x: S.BatchNorm(pool(conv(act(x)))),
    "pool_after_a_falling_function": lambda x: pool(S.BatchNorm(S.relu(first(x)), fix_gamma=False)),
    "pool_on_codes": lambda x: conv(pool(act(first(x)), pad=(1, 1))),
    "pool_rounding_up": lambda x: conv(act(pool(first(x), pooling_convention="full"))),
    "pool_first": lambda x: conv(pool(act(x))),
    "average": lambda x: conv(pool(act(x), "avg", pad=(1, 0))),
    "average_rounding_up": lambda x: pool(first(x), "avg", pooling_convention="full"),
    "padded_average_rounding_up": lambda x: pool(
        act(first(x)),
        "avg",
        kernel=(3, 3),
        pad=(1, 1),
        pooling_convention="full",
        count_include_pad=False,
    ),
    "global_average": lambda x: dense(pool(mxops.sign(x), "avg", global_pool=True), 32),
    "flatten": lambda x: dense(act(norm(dense(pool(act(first(x))).flatten(), 288, 40))), 40),
    "implicit_flatten": lambda x: dense(learned(conv(act(x)), 4, True), 32 * 42),
    "last_axis": lambda x: (
        dense(act(dense(act(x), 6, 9, flatten=False) / 4), 9, 6, flatten=False) + x
    ),
    "concat": lambda x: conv(S.concat(act(x), act(-x)), 64),
    "groups": lambda x: conv(act(x), filters=18, groups=2, dilate=(2, 1), stride=(1, 2)),
    "depthwise": lambda x: conv(act(norm(conv(act(x), filters=40))), 40, 40, (2, 3), groups=40),
    "transposed": lambda x: S.Deconvolution(
        act(x), weight((32, 4, 2, 2)), kernel=(2, 2), num_filter=4
    ),
    "dilated_transposed": lambda x: S.Deconvolution(
        act(x), weight((32, 2, 3, 2)), kernel=(3, 2), dilate=(2, 1), num_filter=4, num_group=2
    ),
    "float_input": lambda x: dense(conv(norm(conv(x)) + conv(act(x))), 32 * 42),
    "float_weights": lambda x: conv(first(x), w=weight((32, 32, 3, 3), lambda w: w)),
    "pad_with_zero": lambda x: padded(mxops.sign(x), 0),
    "pad_with_a_level": lambda x: padded(act(x), 1),
    "pad_by_reflection": lambda x: padded(act(x), 0, "reflect"),
}
CUT = {
    "dense_block": (dense_block, [PROGRAM, "mean"]),
    "also_an_output": (also_an_output, [PROGRAM, PROGRAM]),
    "broadcast": (lambda x: S.broadcast_add(first(x), x.mean(1, keepdims=True)), ["mean", PROGRAM]),
    "in_the_middle": (
        lambda x: conv(act(S.softmax(y := first(x), axis=1))) + y,
        [PROGRAM, "softmax", PROGRAM],
    ),
    "no_flatten": (
        lambda x: conv(act(S.BatchNorm(dense(act(first(x)), 6, 32, flatten=False)))),
        [PROGRAM] * 3,
    ),
    "one_axis": (
        lambda x: conv(act(norm(conv(act(x.reshape((0, 0, -1))), 32, 5, (4,)))), 5, 3, (3,)),
        ["Reshape", PROGRAM],
    ),
    "many_inputs": (
        lambda x: S.concat(first(x), *(S.sin(x) for _ in range(15))),
        [PROGRAM, *["sin"] * 15, "Concat"],
    ),
}
IN_FLOAT = {
    "not on one set of levels": lambda x: conv(x),
    "input is not on": lambda x: padded(act(x), 0.5),
    "is not on one": lambda x: conv(S.concat(act(x), act(x, 3)), 64),
    "levels of up to 8 bits": lambda x: conv(pool(act(x, 8), "avg")),
    "one set": lambda x: conv(x, groups=32),
    "exceed 32 bits": lambda x: S.FullyConnected(
        act(x.tile((25, 1)), 8), weight((2, 33600), WEIGHT_QUANTIZERS["dorefa8"]), num_hidden=2
    ),
}


@pytest.mark.parametrize("build", ONE_PROGRAM.values(), ids=list(ONE_PROGRAM))
def test_what_lies_between_layers_stays_in_the_program(build):
    assert check(build(S.var("data"))) == [PROGRAM]


@pytest.mark.parametrize(("build", "wanted"), CUT.values(), ids=list(CUT))
def test_anything_else_lies_between_programs(build, wanted):
    assert check(build(S.var("data"))) == wanted


def test_a_run_with_too_many_inputs_becomes_two_programs():
    x = data = S.var("data")
    for _ in range(17):
        x = conv(act(x), 2, 2) + S.sin(data)
    assert [op for op in check(x, (2, 2, 3, 3), verify=False) if op != "sin"] == [PROGRAM] * 2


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
    printed = capsys.readouterr().out
    bits = int(re.search(rf" ms +float +\w+ \(W(\d), in float: .*{reason}", printed)[1])
    (stored,) = mx.nd.load(str(tmp_path / "packed-0000.params")).values()
    assert 0 < stored.size - params["weight0"].size * bits / 8 < 400


def test_a_vector_without_a_batch_stays_outside():
    assert "FullyConnected" in check(dense(act(S.var("data")), 3, flatten=False), (3,))


def test_a_layer_outside_is_named_and_its_weights_are_packed(capsys):
    graph = conv(act(S.var("data").expand_dims(2)), kernel=(1, 3, 3), name="deep")
    assert "Convolution" in check(graph)
    assert (
        "Outside the engine: deep (Convolution): the engine takes 1-D and 2-D"
        in capsys.readouterr().out
    )
    _, arrays = to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE})
    assert sum(array.asnumpy().nbytes for array in arrays.values()) < 32 * 32 * 9 / 4 + 400


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_embedding_is_packed(axis, dtype):
    steps = (1,) if axis is None else ((500, 70)[axis],)
    table = weight((500, 70), lambda w: learned(w, 3, True, steps, axis))
    graph = S.Embedding(S.var("data", dtype=dtype), table, input_dim=500, output_dim=70)
    params = random_params(graph, (2, 5))
    packed, arrays = to_packed(graph, params, {"data": (2, 5)})
    assert sum(array.asnumpy().nbytes for array in arrays.values()) < 500 * (70 * 3 / 8 + 5)
    rows = np.random.default_rng(0).integers(0, 500, (3, 9)).astype(dtype)
    np.testing.assert_allclose(run(packed, arrays, rows), run(graph, params, rows), rtol=1e-6)


def test_tied_weights_are_stored_once_also_across_programs():
    x, w = S.var("data"), weight((32, 32, 3, 3), WEIGHT_QUANTIZERS["learned8"])
    for call in range(9):
        x = conv(act(S.sin(x) if call == 4 else x), w=w, no_bias=True) / 8
    packed, arrays = to_packed(x, random_params(x, SHAPE), {"data": SHAPE})
    assert operators(packed).count(PROGRAM) == 2
    assert sum(array.size for array in arrays.values()) < 1.3 * 32 * 32 * 9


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
    assert not any("weight" in name for name in params)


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
    assert operators(packed) == [PROGRAM]
    np.testing.assert_allclose(run(packed, params, x.asnumpy())[0], wanted, atol=1e-5)


def test_numpy_spellings_stay_in_the_program():
    x, np_ = first(S.var("data")).as_np_ndarray(), S.np
    gate = S.npx.sigmoid(x.mean((2, 3), keepdims=True))
    y = (1 - np_.tanh(np_.negative(x)) + np_.abs(x)) * gate
    assert check(y.max((2, 3)).as_nd_ndarray()) == [PROGRAM]


def test_a_packed_model_packs_again_and_goes_to_no_other_target():
    graph = post_activation(S.var("data"))
    packed, params = to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE})
    assert operators(to_packed(packed, params, {"data": SHAPE})[0]) == operators(packed)
    with pytest.raises(ValueError, match=r"mxops_program.*only with mxops"):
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


def test_a_size_that_would_mean_something_else_is_refused():
    x = first(S.var("data"))
    graph = dense(act(x.reshape((-1, 32 * 42))), 32 * 42)
    packed, arrays = to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE})
    with pytest.raises(mx.MXNetError, match="32 channels of 14x6 don't flatten to the 1344 values"):
        run(packed, arrays, np.ones((2, 32, 14, 6), "float32"))


def test_summary_counts_what_it_did_before_packing(tmp_path):
    net, x = small_resnet(1)
    low = mxops.nn.convert(net, 2, 2, verbose=False)
    mxops.save(
        to_packed(low, low, {"data": x.shape}, verify=False, verbose=False), tmp_path / "small"
    )
    before, after = measure(low, x), measure(mxops.load(tmp_path / "small"), x)
    assert sum(row.macs for row in after) == sum(row.macs for row in before) > 0
    weights = net.collect_params(".*weight").values()
    assert sum(row.parameters for row in after) == sum(each.data().size for each in weights)
    (stored,) = mx.nd.load(str(tmp_path / "small-0000.params")).values()
    assert sum(row.packed_bytes for row in after) == stored.size


def test_summary_counts_by_the_samples_of_the_model_not_those_of_a_program(tmp_path):
    graph = dense(act(S.var("data").reshape((-1, 7, 6))), 6, flatten=False)
    packed = to_packed(graph, random_params(graph, SHAPE), {"data": SHAPE}, verbose=False)
    mxops.save(packed, tmp_path / "small")
    rows = measure(mxops.load(tmp_path / "small"), mx.nd.ones(SHAPE))
    assert [(row.output, row.macs) for row in rows if row.macs] == [("(64, 7, 10)", 32 * 42 * 10)]


def test_a_fault_in_the_packing_is_refused_by_name(monkeypatch):
    right = layers._by_filter
    monkeypatch.setattr(layers, "_by_filter", lambda *given: right(*given)[:, ::-1])
    graph = conv(act(norm(conv(act(S.var("data")), name="flipped"))))
    with pytest.raises(ValueError, match=r"node 'flipped'.*differs"):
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
    assert len(re.findall(r" ms +(direct|Winograd[24]|tiles) +\w+conv\d+ \(W2A2\)", printed)) == 7
    assert len(re.findall(r"float +\w+(conv|dense)0 \(float\)", printed)) == 2
    assert re.search(
        r"Size: [\d,]+ bytes.* before, [\d,]+ after\nTime: .* before, .* after", printed
    )
    before, after = (
        (tmp_path / f"{name}-0000.params").stat().st_size for name in ("net", "packed")
    )
    assert after < before / 6
    assert operators(S.load(str(tmp_path / "packed-symbol.json"))) == [PROGRAM]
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
