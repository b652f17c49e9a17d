"""Times a row's forward and backward pass beside its peers, once their results agree."""

from __future__ import annotations

import ctypes
import functools
import os
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import mxops

import mxnet as mx
import numpy as np
import torch

import peers
from python_op import through_numpy
from rows import Row
from timing import Runner, Samples, race, ratio, repeating
from topic import Case

DIRECTIONS = ("forward", "backward")
TOLERANCE = {"float16": 2e-2, "float32": 1e-3, "float64": 1e-6}
"""Loose enough for peers that sum naively, relative to the largest value."""

Result = list[Any]
Contender = tuple[Runner, Callable[[], Result]]


def threads() -> int:
    return int(os.environ["OMP_NUM_THREADS"])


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
            target.data_ptr(), source.data_ptr(), len(source), threads(), times, streaming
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


def passes(build: Callable[..., Any], inputs: list[Any]) -> dict[str, Runner]:
    """Of an operator whose output has its first input's shape, by direction."""
    runners = _bound(build, inputs)[0], _backward(build, inputs, inputs[0])[0]
    return dict(zip(DIRECTIONS, runners))


def _direct(call: Callable[[], Any]) -> Contender:
    def results() -> Result:
        result = call()
        return [np.asarray(each) for each in (result if isinstance(result, tuple) else [result])]

    return repeating(call), results


def _tensors(*arrays: Any) -> list[Any]:
    return [torch.from_numpy(array).clone() for array in arrays]


def _agree(found: Any, expected: Any, dtype: str) -> bool:
    if found.shape != expected.shape:
        return False
    wide = np.promote_types(dtype, np.float32)
    found, expected = found.astype(wide, copy=False), expected.astype(wide, copy=False)
    close = np.abs(found - expected) <= TOLERANCE[dtype] * np.abs(expected).max()
    # A value that is within rounding of a tie may land on either level.
    return bool(np.count_nonzero(close) >= 0.999 * close.size)


def _agreeing(row: Row, contenders: dict[str, Contender]) -> dict[str, Runner]:
    """The contenders that give our result."""
    runners = {}
    expected: Result = []
    for name, (runner, results) in contenders.items():
        try:
            runner(1)
            found = results()
        except mx.MXNetError:  # A built-in that lacks this dtype.
            if name == "mxops":
                raise
            continue
        expected = expected or found
        if name == "mxops" or all(_agree(a, b, row.dtype) for a, b in zip(found, expected)):
            runners[name] = runner
    if len(contenders) > 1 and len(runners) == 1:
        raise AssertionError(f"{row.label}: no peer agrees with mxops")
    return runners


def _by_peer(timings: dict[str, Samples]) -> dict[str, Samples]:
    """Each peer's fastest variant, and beside them MXNet's first, which is the usual one."""
    best: dict[str, Samples] = {}
    for name in sorted(timings, key=lambda name: statistics.median(timings[name])):
        best.setdefault(name.partition("/")[0], timings[name])
    usual = [samples for name, samples in timings.items() if name.startswith("MXNet/")]
    return {**best, "MXNet usual": usual[0]} if usual else best


def _forward_contenders(
    builds: dict[str, Any], other: peers.Peers, inputs: list[Any], output: Any, with_numpy: bool
) -> dict[str, Contender]:
    contenders = {name: _bound(build, inputs) for name, build in builds.items()}
    if with_numpy and other.numpy is not None:
        contenders["NumPy"] = _direct(functools.partial(other.numpy, *inputs))
        contenders["Python op"] = _bound(through_numpy(other.numpy, output.shape), inputs)
    if other.torch is not None:
        *tensors, out = _tensors(*inputs, output)
        contenders["PyTorch"] = _direct(functools.partial(other.torch, *tensors, out=out))
    return contenders


def _backward_contenders(
    builds: dict[str, Any], other: peers.Peers, inputs: list[Any], output: Any
) -> dict[str, Contender]:
    # Small enough for the sum over a whole float16 array to fit.
    noise = np.random.default_rng(1).random(output.shape, np.float32)
    gradient = ((noise + 0.5) / 256).astype(output.dtype)
    contenders = {name: _backward(build, inputs, gradient) for name, build in builds.items()}
    if other.torch is not None:
        leaves = [tensor.requires_grad_() for tensor in _tensors(*inputs)]
        recorded, incoming = other.torch(*leaves, out=None), _tensors(gradient)
        contenders["PyTorch"] = _direct(
            lambda: torch.autograd.grad(recorded, leaves, incoming, True)
        )
    return contenders


def measure(
    row: Row, rounds: int, directions: Iterable[str] = DIRECTIONS, with_numpy: bool = False
) -> Iterator[Case]:
    other: peers.Peers = getattr(peers, row.operator)(row.shape, **row.params)
    ours = functools.partial(getattr(mxops, row.operator), **row.params)
    return compare(row, ours, other, rounds, directions, with_numpy)


def compare(
    row: Row,
    ours: Callable[..., Any],
    other: peers.Peers,
    rounds: int,
    directions: Iterable[str] = DIRECTIONS,
    with_numpy: bool = False,
) -> Iterator[Case]:
    builds = {"mxops": ours, **{f"MXNet/{i}": build for i, build in enumerate(other.builtins)}}
    inputs = row.inputs()
    output = ours(*inputs)
    input_bytes = sum(x.nbytes for x in inputs)
    for direction in directions:
        touched = input_bytes + output.nbytes
        if direction == "forward":
            runners = _agreeing(row, _forward_contenders(builds, other, inputs, output, with_numpy))
        else:
            runners = _agreeing(row, _backward_contenders(builds, other, inputs, output))
            touched += input_bytes * other.backward_reads_input
            if other.straight_through:
                runners = {"mxops": runners["mxops"]}
        yield Case(row.case(direction), _by_peer(race(runners | _copies(touched), rounds)))


def against(cases: Iterable[Mapping[str, Samples]], peer: str) -> list[float]:
    """How many times as fast as the peer mxops is, or how many times as slow as the copy."""
    above, below = ("mxops", peer) if peer == "copy" else (peer, "mxops")
    return [ratio(samples[above], samples[below]) for samples in cases if peer in samples]
