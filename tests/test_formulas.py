"""The graphs that a GPU runs: how lean they are, and that they avoid MXNet's GPU faults."""

import json

import mxops
from mxops._core import Spec, registry
from mxops._runtime import backend as backends
from mxops._runtime.graph_pass import graph_pass
from mxops._runtime.passes import Application

import mxnet as mx
import numpy as np
import pytest

import modes
from samples import Sample, each

CONSTANTS = {"_full", "_zeros", "_ones", "_arange", "zeros_like", "ones_like"}


def steps(name, specs, backward=False, **params):
    prop = registry.operators[f"mxops_{name}"](**params)
    graph = graph_pass(Application(prop, prop.input_tensors(specs)), backward=backward).graph
    return [node for node in json.loads(graph.json)["nodes"] if node["op"] != "null"]


@pytest.mark.parametrize(
    ("name", "params", "most"),
    [
        ("clip", {}, 1),
        ("clip", {"a_min": -0.1, "a_max": 6.3}, 1),
        ("clip", {"a_min": None, "a_max": 6}, 1),
        ("tanh", {}, 1),
        ("sign", {}, 4),
        ("pixel_shuffle", {"factor": 2}, 1),
        *(("quantize_activation", {"bits": bits}, 5) for bits in (1, 2, 8)),
        *(
            ("quantize_weight", {"bits": n, "per": per}, 12)
            for n in (1, 2, 8)
            for per in ("tensor", "filter")
        ),
    ],
    ids=str,
)
def test_nodes_per_forward_pass(name, params, most):
    found = [node["op"] for node in steps(name, [Spec((8, 4, 3, 3), "float32")], **params)]
    assert len(found) <= most
    assert not CONSTANTS.intersection(found)


def is_batch_of_matrices(axes):
    """Whether some axes stay in front, and the rest are two runs that change places."""
    rank = len(axes)
    return any(
        axes == [*range(start), *range(cut, rank), *range(start, cut)]
        for start in range(rank)
        for cut in range(start + 1, rank)
    )


@each(lambda table: [*table.cases, *table.large])
def test_no_operator_that_goes_wrong_on_a_gpu(table, case):
    for dtype in table.dtypes:
        specs = [Spec(x.shape, x.dtype.name) for x in Sample.of(table, case, dtype).inputs]
        for node in (
            n for way in (False, True) for n in steps(table.name, specs, way, **case.params)
        ):
            assert node["op"] != "Activation"  # cuDNN's tanh loses the sign of zero.
            if node["op"] == "transpose":
                assert not is_batch_of_matrices(json.loads(f"[{node['attrs']['axes'][1:-1]}]"))
            if node["op"].startswith("elemwise_"):
                # They touch float16 in pairs, and lack int8. Float16 is cast before arithmetic.
                assert dtype in ("float16", "float32")


@pytest.mark.parametrize(("length", "op"), [(49, "Pooling"), (100_000, "mean")])
def test_only_short_maps_are_pooled(length, op):
    assert op in [node["op"] for node in steps("channel_mean", [Spec((2, 3, length), "float32")])]


@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.parametrize("dtype", ["float16", "int8"])
def test_adding_to_a_slice_leaves_its_neighbours(start, dtype, path):
    buffer = mx.nd.ones(8, dtype=dtype)
    x = mx.nd.ones(3, dtype=dtype)
    mx.autograd.mark_variables(x, buffer[start : start + 3], "add")
    with mx.autograd.record():
        y = mxops.clip(x)
    y.backward()
    assert buffer.asnumpy().tolist() == [1 + (start <= i < start + 3) for i in range(8)]


def test_shuffles_of_unaligned_and_of_very_many_rows(path):
    unaligned = mx.nd.arange(9)[1:].reshape(1, 2, 4)
    assert mxops.pixel_shuffle(unaligned, 2).asnumpy().ravel().tolist() == [1, 5, 2, 6, 3, 7, 4, 8]
    x = np.arange(65537 * 4, dtype="float32").reshape(1, 65537, 4)
    found = mxops.pixel_shuffle(modes.to_nd(x), 2, layout="NWC").asnumpy()
    np.testing.assert_array_equal(found, x.reshape(-1, 2, 2).swapaxes(1, 2).reshape(1, -1, 2))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_the_sign_of_zero_and_ties_at_every_magnitude(dtype, path):
    assert np.signbit(mxops.tanh(modes.to_nd(np.array([-0.0], dtype))).asnumpy()).all()
    powers = 2.0 ** np.arange(-2, np.finfo(dtype).nmant + 3)
    x = np.append(powers[:, None] + np.arange(-2, 2.1, 0.25), 0).astype(dtype)
    x = np.concatenate([x, np.nextafter(x, x + 1), -x])
    assert mxops.round(modes.to_nd(x)).asnumpy().tobytes() == np.rint(x).tobytes()


def test_any_float32_survives_as_a_bound():
    random = np.random.default_rng(0)
    bounds = (random.uniform(1, 10, 300) * 10.0 ** random.integers(-12, 22, 300)).astype("float32")
    with backends.using(backends.ND):
        for bound in bounds:
            found = mxops.clip(mx.nd.array([-np.inf, np.inf]), -bound, bound).asnumpy()
            assert found.tolist() == [-bound, bound]
