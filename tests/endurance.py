"""Scenarios that tend to hang or crash a process. Those that are named run in turn."""

import ctypes
import gc
import hashlib
import importlib
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import mxops

import mxnet as mx
import numpy as np
import pytest

import modes
from samples import TABLES, Sample
from user_operators import double

LARGE = np.random.default_rng(0).normal(size=(64, 4096)).astype("float32")
GENERATION = 512  # As in cpp/host/memo.h.
SMALLEST_BLOCK = 32  # Of malloc, in bytes.


def every_operator(seed=0):
    for table in TABLES:
        Sample.of(table, table.cases[0], seed=seed).check(modes.function)
    for x in (LARGE, mx.nd.array(LARGE)):
        found = mxops.clip(x)
        assert np.array_equal(found if x is LARGE else found.asnumpy(), LARGE.clip(0, 1))


def pending_work():
    x = mx.nd.array(LARGE)
    for _ in range(30):
        x = mxops.clip(double(x))
    return x


def threads():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(every_operator, range(12)))


def fork():
    every_operator()
    for _ in range(3):
        x = pending_work()
        child = os.fork()
        if child == 0:
            status = 1
            try:
                every_operator()
                status = 0
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert x.max().asscalar() == 1


def fork_as_an_operator_is_deleted():
    """On one core, the thread that ran an operator is often the last to let go of it."""
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for _ in range(50):
        double(mx.nd.ones(1))
        if (child := os.fork()) == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0


def squash(row):
    return mxops.tanh(row), mxops.clip(mx.nd.array(row))


def data_loader():
    every_operator()
    pending_work()
    rows = np.tile(LARGE[:8], 16)
    dataset = mx.gluon.data.SimpleDataset(rows).transform(squash)
    batches = list(mx.gluon.data.DataLoader(dataset, 4, num_workers=2))
    squashed, clipped = (np.concatenate([x.asnumpy() for x in column]) for column in zip(*batches))
    np.testing.assert_allclose(squashed, np.tanh(rows), rtol=1e-6)
    np.testing.assert_array_equal(clipped, rows.clip(0, 1))


def exit_with_work_pending():
    globals()["kept_until_exit"] = mxops.debug(pending_work(), "last")


def deep_chains():
    net = mx.gluon.nn.HybridSequential()
    net.add(*(mxops.nn.Clip(-i, 200 - i) for i in range(200)))
    x = mx.nd.array([-1, 0.5, 2])
    x.attach_grad()
    for mode in ({"active": False}, {}, {"static_alloc": True, "static_shape": True}):
        net.hybridize(**mode)
        with mx.autograd.record():
            y = net(x)
        y.backward()
        assert (y.asnumpy().tolist(), x.grad.asnumpy().tolist()) == ([0, 0.5, 1], [0, 1, 0])


def import_twice():
    graph = mxops.tanh(mx.sym.var("x"))
    importlib.reload(mxops)
    for name in [name for name in sys.modules if name.partition(".")[0] == "mxops"]:
        del sys.modules[name]
    again = importlib.import_module("mxops")
    assert again.round(mx.nd.array([2.5])).asscalar() == 2
    assert graph.eval(x=mx.nd.zeros(1))[0].asscalar() == 0
    every_operator()


def beside_a_users_operators():
    every_operator()
    x = mx.sym.var("x")
    executor = mxops.round(double(mxops.clip(double(x)))).simple_bind(mx.cpu(), x=(3,))
    for _ in range(10):
        (y,) = executor.forward(True, x=np.array([-1, 0.3, 2]))
        assert y.asnumpy().tolist() == [0, 1, 2]
        executor.backward(mx.nd.ones(3))
        assert executor.grad_arrays[0].asnumpy().tolist() == [0, 4, 0]
        with pytest.raises(mx.MXNetError):
            mxops.tanh(mx.nd.Custom(mxops.tanh(mx.nd.ones(3)), op_type="users_failing")).asnumpy()
    every_operator()


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 4),
        ("hblkhd", ctypes.c_size_t),
        ("between", ctypes.c_size_t * 2),
        ("uordblks", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def allocated_bytes():
    """With PYTHONMALLOC=malloc, Python's objects are among them."""
    mx.nd.waitall()
    gc.collect()
    sys._clear_type_cache()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    info = mallinfo2()
    return info.uordblks + info.hblkhd


def a_generation_of_calls(buffer, first):
    """Each valid call adds an entry to each of the bridge's caches, so they end as they began."""
    reductions = list(itertools.product(range(-3, 3), (False, True), (False, True)))
    for call in range(first, first + GENERATION):
        x = buffer[: (1 + call % 251) * (1 + call % 241)].reshape((1, 1 + call % 251, -1))
        if call - first < len(reductions):
            axis, keepdims, broadcast = reductions[call - first]
            x.attach_grad()
            with mx.autograd.record():
                y = mxops.amax(x, axis, keepdims=keepdims, broadcast=broadcast)
            y.backward()
            with pytest.raises(ValueError, match="factor"):
                mxops.upsample(x, -call)
        else:
            mxops.clip(x, None, call).wait_to_read()


def flat_memory():
    buffer = mx.nd.ones(2**16)
    # A burst makes MXNet start its threads for Python operators before the count begins.
    mx.nd.add_n(*(mxops.clip(buffer) for _ in range(8))).wait_to_read()
    readings = []
    for generation in range(5):
        # Bounds of five digits make keys of one length.
        a_generation_of_calls(buffer, 10_000 + generation * GENERATION)
        readings.append(allocated_bytes())
    # Two generations fill the caches. A leak shows in each after them, a new thread in only one.
    per_call = np.diff(readings[1:]) / GENERATION
    assert np.median(per_call) < SMALLEST_BLOCK / 2, f"bytes kept per call: {per_call}"


def digest():
    mx.random.seed(0)
    hashed = hashlib.sha256()
    for table in TABLES:
        for case in table.large if table.name != "debug" else ():
            for dtype in ("float32", "float64"):
                output, gradients = modes.function(Sample.of(table, case, dtype))
                hashed.update(b"".join(array.tobytes() for array in (output, *gradients)))
    print(mxops._runtime.bridge.kernel_threads(), hashed.hexdigest())


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
