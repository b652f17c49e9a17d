"""Times a row's forward and backward pass beside its peers, once their results agree."""

from __future__ import annotations

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx
import numpy as np
import torch

import peers
from python_op import through_numpy
from rows import Row
from timing import Runner, Samples, race, repeating

THREADS = int(os.environ["OMP_NUM_THREADS"])
TOLERANCE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}
"""Loose enough for peers that sum naively, relative to the largest value."""

Result = list[Any]
Contender = tuple[Runner, Callable[[], Result]]


@functools.cache
def _copy_function() -> Any:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "copy.so"), Path(__file__).with_name("copy.cpp")
        flags = ["-O2", "-shared", "-fPIC", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        function = ctypes.CDLL(str(library)).threaded_copy
    function.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_int64, *[ctypes.c_int] * 2, ctypes.c_bool]
    return function


def _copies(bytes_touched: int) -> dict[str, Runner]:
    """Copies that read and write this many bytes in all."""
    source, target = (torch.ones(bytes_touched // 2, dtype=torch.uint8) for _ in range(2))

    def copy(streaming: bool, times: int) -> None:
        _copy_function()(
            target.data_ptr(), source.data_ptr(), len(source), THREADS, times, streaming
        )

    return {f"copy/{streaming}": functools.partial(copy, streaming) for streaming in (False, True)}


def _graph(build: Callable[..., Any], inputs: list[Any]) -> Any:
    return build(*(mx.sym.var(f"x{i}") for i in range(len(inputs))))


def _bound(build: Callable[..., Any], inputs: list[Any]) -> Contender:
    arrays = {f"x{i}": mx.nd.array(x, dtype=x.dtype) for i, x in enumerate(inputs)}
    executor = _graph(build, inputs).bind(mx.cpu(), arrays, grad_req="null")
    return repeating(executor.forward, mx.nd.waitall), lambda: [executor.outputs[0].asnumpy()]


def _backward(build: Callable[..., Any], inputs: list[Any], gradient: Any) -> Contender:
    """In a static graph under autograd, because an executor would copy the incoming gradient."""
    *arrays, incoming = (mx.nd.array(x, dtype=x.dtype) for x in (*inputs, gradient))
    for array in arrays:
        array.attach_grad()
    graph = mx.nd.CachedOp(_graph(build, inputs), [("static_alloc", True)])
    with mx.autograd.record():
        output = graph(*arrays)

    def results(graph: Any = graph) -> Result:
        return [array.grad.asnumpy() for array in arrays]

    return repeating(lambda: output.backward(incoming, True), mx.nd.waitall), results


def _direct(call: Callable[[], Any]) -> Contender:
    def results() -> Result:
        result = call()
        return [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]

    return repeating(call), results


def _tensors(*arrays: Any) -> list[Any]:
    return [torch.from_numpy(array).clone() for array in arrays]


def _agreeing(row: Row, contenders: dict[str, Contender]) -> tuple[dict[str, Runner], list[str]]:
    """The contenders that give our result, and the peers that are left with none."""
    runners = {}
    expected: Result = []
    for name, (runner, results) in contenders.items():
        try:
            runner(1)
            found = [array.astype(float) for array in results()]
        except mx.MXNetError:  # A built-in that lacks this dtype.
            if name == "mxops":
                raise
            continue
        expected = expected or found
        # A value that is within rounding of a tie may land on either level.
        wrong = [
            np.mean(~(np.abs(a - b) <= TOLERANCE[row.dtype] * np.abs(b).max()))
            for a, b in zip(found, expected)
        ]
        if max(wrong) <= 1e-3 and all(a.shape == b.shape for a, b in zip(found, expected)):
            runners[name] = runner
    names = [{name.partition("/")[0] for name in group} for group in (contenders, runners)]
    disagreeing = sorted(names[0] - names[1])
    if len(names[0]) > 1 and len(names[1]) == 1:
        raise AssertionError(f"{row.label}: no peer agrees with mxops")
    return runners, disagreeing


def _by_peer(timings: dict[str, Samples]) -> dict[str, Samples]:
    """Each peer's fastest variant, and beside them MXNet's first, which is the usual one."""
    best: dict[str, Samples] = {}
    for name in sorted(timings, key=lambda name: statistics.median(timings[name])):
        best.setdefault(name.partition("/")[0], timings[name])
    usual = [samples for name, samples in timings.items() if name.startswith("MXNet/")]
    return {**best, "MXNet usual": usual[0]} if usual else best


def measure(row: Row, rounds: int) -> dict[str, Any]:
    other: peers.Peers = getattr(peers, row.operator)(row.shape, **row.params)
    ours = functools.partial(getattr(mxops, row.operator), **row.params)
    random = np.random.default_rng(0)
    count = 2 if row.operator == "cross" else 1
    inputs = [random.standard_normal(row.shape, np.float32).astype(row.dtype) for _ in range(count)]
    output = ours(*inputs)
    # Small enough for the sum over a whole float16 array to fit.
    gradient = ((random.random(output.shape, np.float32) + 0.5) / 256).astype(row.dtype)

    builds: dict[str, Any] = {
        "mxops": ours,
        **{f"MXNet/{i}": build for i, build in enumerate(other.builtins)},
    }
    forward = {name: _bound(build, inputs) for name, build in builds.items()}
    backward = {name: _backward(build, inputs, gradient) for name, build in builds.items()}
    if other.numpy is not None:
        forward["NumPy"] = _direct(functools.partial(other.numpy, *inputs))
        forward["Python op"] = _bound(through_numpy(other.numpy, output.shape), inputs)
    if other.torch is not None:
        *tensors, out, incoming = _tensors(*inputs, output, gradient)
        forward["PyTorch"] = _direct(functools.partial(other.torch, *tensors, out=out))
        leaves = [tensor.requires_grad_() for tensor in _tensors(*inputs)]
        recorded = other.torch(*leaves, out=None)
        backward["PyTorch"] = _direct(lambda: torch.autograd.grad(recorded, leaves, incoming, True))

    input_bytes = sum(x.nbytes for x in inputs)
    touched = {
        "forward": input_bytes + output.nbytes,
        "backward": output.nbytes + input_bytes * (1 + other.backward_reads_input),
    }
    result: dict[str, Any] = {"label": row.label, "operator": row.operator}
    for direction, contenders in (("forward", forward), ("backward", backward)):
        runners, result[f"{direction} disagreeing"] = _agreeing(row, contenders)
        result[direction] = _by_peer(race({**runners, **_copies(touched[direction])}, rounds))
    return result
