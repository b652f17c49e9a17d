"""Programs: their results by every method, and what they do with damage, threads and forks."""

from concurrent.futures import ThreadPoolExecutor

import mxops
from mxops._runtime import backend as backends
from mxops._runtime import engine
from mxops._runtime.assembly import NumberPool

import mxnet as mx
import numpy as np
import pytest
from mxnet import sym as S  # noqa: N812

from engine_graphs import STACKS, RandomNet
from packed_runs import program_of, run
from processes import run_code

SHAPE = (2, 64, 12, 10)


def layers(seed=0, bits=(4, 6), count=2, size=1.0, adds=False):
    """With steps that are powers of two, so that the simulated net is exact."""
    random, x, step = np.random.default_rng(seed), S.var("data"), S.var("step", shape=(1,))
    params = {"step": mx.nd.array([size / 4])}
    for name in (f"weight{place}" for place in range(count)):
        params[name] = mx.nd.array(random.uniform(-1, 1, (64, 64, 3, 3)) * 2 ** (bits[0] - 3))
        weight = mxops.fake_quantize(S.var(name, shape=(64, 64, 3, 3)), step, bits[0], True)
        data = mxops.fake_quantize(x, step, bits[1], True)
        y = S.Convolution(data, weight, kernel=(3, 3), pad=(1, 1), num_filter=64, no_bias=True) / 16
        x = x + y if adds else y
    return x, params


def pack(graph, params):
    return mxops.export.to_packed(graph, params, {"data": SHAPE}, verify=False, verbose=False)


def images(count=2):
    return np.random.default_rng(1).normal(size=(count, *SHAPE[1:])).astype("float32")


def by_every_method(program, x, wanted):
    """Returns the methods that ran."""
    used = set()
    for first, instruction_set in enumerate(backends.instruction_sets()):
        for place, preference in enumerate(engine.PREFERENCES, first):
            with backends.using(instruction_set):
                options = {"preference": preference, "threads": 1 + place % 3}
                found, steps = engine.run(*program, [x], [x.shape], **options)
            np.testing.assert_array_equal(
                found.reshape(wanted.shape), wanted, f"{instruction_set} {options}"
            )
            used.update(step.method.decode() for step in steps)
    return used


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_give_the_simulated_bits(seed):
    net = RandomNet(seed)
    x = net.inputs(3)
    program = program_of(*net.packed(verify=seed % 10 == 0))
    by_every_method(program, x, *run(net.symbol, net.params, x))


@pytest.mark.parametrize("stack", STACKS.values(), ids=STACKS)
def test_stacks_of_unusual_sizes(stack):
    program = program_of(*stack.packed())
    for x in map(stack.inputs, (1, 5)):
        by_every_method(program, x, *run(stack.symbol, stack.params, x))


def test_one_slice_of_channels_and_pixels():
    (graph, params), x = layers(), images()
    program = program_of(*pack(S.slice(graph, (None, 1, 1, None), (None, -1, None, -2)), params))
    by_every_method(program, x, run(graph, params, x)[0][:, 1:-1, 1:, :-2])


@pytest.mark.parametrize(
    ("bits", "method"),
    [((4, 6), "Winograd2"), ((8, 8), "Winograd4"), ((1, 1), "bits"), ((8, 8), "tiles")],
)
def test_each_method_runs_where_it_can(bits, method):
    net, x = layers(bits=bits), images()
    used = by_every_method(program_of(*pack(*net)), x, *run(*net, x))
    needs = {"bits": "avx2", "tiles": "amx"}.get(method, "baseline")
    assert (method in used) == (needs in backends.instruction_sets())


@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("bits", [(4, 6), (5, 6), (5, 4), (7, 8), (8, 7)])
def test_the_largest_levels_neither_saturate_nor_overflow(bits, sign):
    graph, params = layers(bits=bits, count=1)
    params["weight0"][:] = sign * 1e3
    x = np.concatenate([np.full((1, *SHAPE[1:]), 1e3, "float32"), 1e3 * images(1)])
    by_every_method(program_of(*pack(graph, params)), x, *run(graph, params, x))


@pytest.mark.parametrize(
    ("channels", "zeros", "fits"), [(114, 0, True), (115, 0, False), (115, 1, True)]
)
def test_large_tiles_run_only_where_no_sum_can_overflow(channels, zeros, fits):
    shape, step = (1, channels, 8, 8), S.var("step", shape=(1,))
    levels = np.full((2, channels, 3, 3), -128)
    levels[:, :zeros] = 0
    weight = mxops.fake_quantize(S.var("weight", shape=levels.shape), step, 8, True)
    data = mxops.fake_quantize(S.var("data"), step, 8, False)
    graph = S.Convolution(data, weight, kernel=(3, 3), num_filter=2, no_bias=True)
    params = {"weight": mx.nd.array(levels), "step": mx.nd.ones(1)}
    packed = mxops.export.to_packed(graph, params, {"data": shape}, verify=False, verbose=False)
    wanted = np.full((1, 2, 6, 6), 255 * levels[0].sum())
    used = by_every_method(program_of(*packed), np.full(shape, 255, "float32"), wanted)
    assert ("Winograd4" in used) == fits


def test_rows_that_are_pooled_as_they_are_made_reach_other_readers_too():
    graph, params = layers(count=2, adds=True)
    pooled = S.Pooling(-graph, kernel=(2, 2), stride=(2, 2), pool_type="max")
    graph = S.UpSampling(pooled, scale=2, sample_type="nearest") + graph
    x = np.round(np.random.default_rng(0).normal(size=(1, 64, 44, 20)) * 16).astype("float32") / 16
    packed = mxops.export.to_packed(graph, params, {"data": x.shape}, verify=False, verbose=False)
    by_every_method(program_of(*packed), x, *run(graph, params, x))


def test_a_running_sum_takes_each_term_once():
    net, x = layers(count=3, adds=True), np.round(images() * 16) / 16
    by_every_method(program_of(*pack(*net)), x, *run(*net, x))


def test_float_layers_and_functions_round_alike_everywhere():
    x, weight = S.var("data"), mxops.sign(S.var("weight", shape=(20, 64, 3, 3)))
    x = S.Convolution(x, weight, kernel=(3, 3), num_filter=20, no_bias=True) * 0.3 + 0.1
    net = S.sigmoid(x) * S.tanh(x / 7), {"weight": mx.nd.random.normal(shape=(20, 64, 3, 3))}
    (found,) = run(*(packed := pack(*net)), images())
    np.testing.assert_allclose(found, *run(*net, images()), atol=1e-5)
    by_every_method(program_of(*packed), images(), found)


def test_a_large_batch_goes_through_in_groups():
    net, x = layers(), images(131)
    np.testing.assert_array_equal(run(*pack(*net), x), run(*net, x))


def test_an_empty_batch():
    with mx.np_shape():
        assert run(*pack(*layers()), images(0))[0].shape == (0, *SHAPE[1:])


def test_a_nan_spoils_its_own_sample_and_infinity_takes_a_level():
    net, x = layers(), images(3)
    x[1, 5, 2, 3], x[2, 0, 0, :2] = np.nan, (np.inf, -np.inf)
    (found,) = run(*pack(*net), x)
    assert np.isnan(found[1]).all()
    np.testing.assert_array_equal(found[::2], *run(*net, x[::2]))


@pytest.mark.parametrize("mode", [{}, {"static_alloc": True, "static_shape": True}], ids=str)
def test_other_parameters_take_effect_at_the_next_call(mode, tmp_path):
    nets = [layers(0), layers(1, size=0.5)]
    for place, net in enumerate(nets):
        mxops.save(pack(*net), tmp_path / str(place))
    block = mxops.load(tmp_path / "0")
    block.hybridize(**mode)
    for place in (0, 1, 0):
        block.load_parameters(str(tmp_path / f"{place}-0000.params"))
        np.testing.assert_array_equal(
            block(mx.nd.array(images())).asnumpy(), *run(*nets[place], images())
        )


def test_the_parameters_of_another_graph_are_refused():
    (graph, ours), (_, others) = pack(*layers(bits=(4, 6))), pack(*layers(bits=(4, 5)))
    assert ours["packed_numbers"].shape == others["packed_numbers"].shape
    with pytest.raises(mx.MXNetError, match="belong to another graph"):
        run(graph, others, images())


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (0, "holds no packed model"),
        (8, "damaged"),
        (24, "another graph"),
        (-1, "damaged"),
        (5000, "damaged"),
    ],
)
def test_damaged_numbers_are_refused(place, words):
    graph, params = pack(*layers(seed=100 + place))
    numbers = params["packed_numbers"].asnumpy()
    numbers[place] ^= 4
    with pytest.raises(mx.MXNetError, match=f"mxops_program: .*{words}"):
        run(graph, {"packed_numbers": mx.nd.array(numbers, dtype="uint8")}, images())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("; output 2 planes", "", "it ends in step"),
        ("convolve 0", "convolve 2", "a tensor that earlier steps have written"),
        ("encode 1 0", "encode 1 7", "a channel of the tensor"),
        ("3 1 1 1 1 3", "3 1 1 1 1 three", "it has 'three'.*a kernel"),
        (" 4 -8 1", " 4 -7 1", "another graph, or this graph is damaged"),
        ('"(4, 4)"', '"(4, 2)"', "don't give an output of the model's rank"),
        ('"version": "2"', '"version": "3"', "version 3 of the packed layout.*reads version 2"),
    ],
)
def test_a_damaged_graph_is_refused(old, new, words):
    graph, params = pack(*layers())
    assert old in graph.tojson()
    with pytest.raises(mx.MXNetError, match=words):
        run(S.load_json(graph.tojson().replace(old, new)), params, images())


def test_a_well_sealed_program_still_reads_only_its_own_numbers():
    pool, text = (
        NumberPool(1),
        "floats 1; input 0 1 planes, scale 32 1 30 1, store 0 0; output 0 planes",
    )
    with pytest.raises(ValueError, match="reads beyond its parameter"):
        engine.run(text, pool.sealed([text]), [np.ones(1)], [(1, 1, 1, 1)])


@pytest.mark.parametrize(
    ("shape", "words"),
    [((2, 63, 5, 5), "must have 64 channels, got 63"), ((2, 64, 5), "must have rank 4")],
)
def test_an_input_that_does_not_fit_is_refused(shape, words):
    with pytest.raises(mx.MXNetError, match=words):
        run(*pack(*layers()), np.ones(shape, "float32"))


def test_a_backward_pass_is_refused():
    graph, params = pack(*layers())
    x = mx.nd.array(images())
    x.attach_grad()
    with mx.autograd.record():
        output = mx.nd.CachedOp(graph)(x, *params.values())
    with pytest.raises(mx.MXNetError, match="for inference"):  # noqa: PT012
        output.backward()
        x.grad.wait_to_read()


def test_threads_share_a_model():
    net, x = layers(seed=2), images(8)
    program, (wanted,) = program_of(*pack(*net)), run(*net, x)

    def call(count):
        return engine.run(*program, [x[:count]], [x[:count].shape], threads=2)[0]

    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(call, [1, 1, 1, 1, *range(1, 9)] * 3):
            np.testing.assert_array_equal(found.ravel(), wanted[: len(found)].ravel())


def test_a_forked_child_runs_a_model_that_its_parent_has_run():
    code = """
        import mxops, multiprocessing, numpy as np
        from test_engine import images, layers, pack, run
        net = layers()
        packed, wanted = pack(*net), run(*net, images(3))
        run(*packed, images())

        def call(count):
            return run(*packed, images(count))[0]

        with multiprocessing.get_context("fork").Pool(1) as pool:
            for found in pool.map(call, [2, 3]):
                np.testing.assert_array_equal(found, wanted[0][: len(found)])
    """
    run_code(code, OMP_NUM_THREADS="2")


def padded(x, weights):
    wide = S.pad(x, "constant", (0, 0, 0, 0, 1, 1, 1, 1), 0.5)
    return S.Convolution(wide, weights((4, 64, 3, 3)), kernel=(3, 3), num_filter=4, no_bias=True)


def along_rows(x, weights):
    return S.FullyConnected(x, weights((4, SHAPE[3])), num_hidden=4, no_bias=True, flatten=False)


def flattened(x, weights):
    return S.FullyConnected(x, weights((4, np.prod(SHAPE[1:]))), num_hidden=4, no_bias=True)


@pytest.mark.parametrize("layer", [padded, along_rows, flattened])
def test_a_layer_that_needs_one_zero_point_after_many(layer):
    random, step = np.random.default_rng(0), S.var("step", shape=(1,))
    params = {"step": mx.nd.array([0.25]), "lows": -mx.nd.arange(64).reshape((1, 64, 1, 1)) % -8}

    def weights(shape):
        params["weight"] = mx.nd.array(random.uniform(-2, 2, shape))
        return mxops.fake_quantize(S.var("weight", shape=shape), step, 4, True)

    graph = layer(mxops.fake_quantize_channels(S.var("data"), step, S.var("lows"), 3), weights)
    found, wanted = (
        symbol.eval(mx.cpu(), data=mx.nd.array(images()), **arrays)[0].asnumpy()
        for symbol, arrays in (pack(graph, params), (graph, params))
    )
    np.testing.assert_array_equal(found, wanted)
