"""A loaded program runs without MXNet's engine. Nothing else about the call may differ."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import mxops

import mxnet as mx
import numpy as np
import pytest
from mxnet import sym as S  # noqa: N812

from packed_runs import run
from processes import run_code
from test_engine import SHAPE, images, layers, pack

NET = layers()


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("packed") / "net"
    mxops.save(pack(*NET), path)
    return path


@pytest.fixture
def block(prefix):
    return mxops.load(prefix)


def assert_right(block, x):
    np.testing.assert_array_equal(block(x).asnumpy(), *run(*NET, x.asnumpy()))


def has_used_mxnets_graph(block):
    return block._cached_op is not None


def test_any_batch_and_a_copy_run_at_once(block):
    for each in (block, copy.deepcopy(block)):
        for count in (2, 1, 5):
            assert_right(each, mx.nd.array(images(count)))
        assert not has_used_mxnets_graph(each)


def test_it_waits_for_an_input_that_is_a_view_or_in_a_blocked_layout(block):
    x, mixing = mx.nd.array(images(64)), mx.nd.eye(64).reshape((64, 64, 1, 1))
    assert_right(block, mx.nd.Convolution(x, mixing, kernel=(1, 1), num_filter=64, no_bias=True))
    assert_right(block, (x + 1)[3:5])
    assert not has_used_mxnets_graph(block)


def test_the_failure_of_an_input_is_raised(block):
    with pytest.raises(mx.MXNetError, match="scale parameter"):
        block(mx.nd.random.normal(0, -1, SHAPE)).wait_to_read()


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (np.ones((2, 63, 5, 5), "float32"), "must have 64 channels, got 63"),
        (np.ones((2, 64, 5), "float32"), "must have rank 4"),
        (np.ones(SHAPE, "float64"), "float32"),
    ],
)
def test_a_wrong_input_is_refused(block, x, words):
    with pytest.raises(mx.MXNetError, match=words):
        block(mx.nd.array(x, dtype=x.dtype)).wait_to_read()
    assert_right(block, mx.nd.array(images()))


def test_a_backward_pass_is_refused(block):
    x = mx.nd.array(images())
    x.attach_grad()
    with mx.autograd.record():
        output = block(x)
    with pytest.raises(mx.MXNetError, match="for inference"):  # noqa: PT012
        output.backward()
        x.grad.wait_to_read()


def test_other_threads_take_mxnets_way(block):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(assert_right, block, mx.nd.array(images())).result()
    assert has_used_mxnets_graph(block)


def test_a_hook_on_operators_is_called(block):
    names = []
    block.register_op_hook(lambda name, operator, array: names.append(operator))
    assert_right(block, mx.nd.array(images()))
    assert names == [b"Custom"]


@pytest.mark.parametrize("names", [("scale", "data"), ("data", "scale")])
def test_inputs_keep_their_order(names, tmp_path):
    graph, params = NET
    arrays = {"data": images(), "scale": np.full(SHAPE, 4, "float32")}
    graph, shapes = S.var("scale") * graph - S.var("scale"), dict.fromkeys(names, SHAPE)
    mxops.save(mxops.export.to_packed(graph, params, shapes, verbose=False), tmp_path / "net")
    stored = json.loads((path := tmp_path / "net-symbol.json").read_text())
    stored["attrs"]["mxops_inputs"] = ["str", "\n".join(names)]
    path.write_text(json.dumps(stored))
    block = mxops.load(tmp_path / "net")
    found = block(*(mx.nd.array(arrays[name]) for name in names))
    np.testing.assert_array_equal(found.asnumpy(), 4 * run(*NET, images())[0] - 4)
    assert not has_used_mxnets_graph(block)


def test_the_profiler_has_its_row(prefix, tmp_path):
    code = f"""
        import mxops, mxnet as mx
        block = mxops.load({str(prefix)!r})
        mx.profiler.set_config(profile_all=True, aggregate_stats=True)
        for state in ("stop", "run", "run", "stop"):
            mx.profiler.set_state(state)
            block(mx.nd.ones({SHAPE})).wait_to_read()
        print(mx.profiler.dumps(format="json"))
    """
    tables = json.loads(run_code(code, cwd=tmp_path).stdout)["Time"]
    assert tables["operator"]["mxops_program"]["Count"] == 2
