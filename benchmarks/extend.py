"""Mish as a user would define it, beside the ways to get it from MXNet and PyTorch."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import mxops

import numpy as np
import torch
from mxnet import sym

import calls
import contest
from peers import Peers
from rows import Row
from timing import race, ratio
from topic import TWO_THREADS, WARM_HEAP, Case, Results, Table, duration, number, span

TITLE = "Your own operator"
PROCESSES = [TWO_THREADS | WARM_HEAP]

ROW = Row("mish")
PICTURES = (32, 256, 256, 3)
GAINS = {"equal": PICTURES, "per channel": (3,), "per pixel": (*PICTURES[:3], 1)}
FIRST_USE = """
import time, mxops, mxnet as mx
x = mx.nd.ones(256)
mxops.tanh(x).wait_to_read()
start = time.perf_counter()
mxops.extend.elementwise("bench_mish")(lambda x: x * x.softplus().tanh())(x).wait_to_read()
print(time.perf_counter() - start)
"""


@mxops.extend.elementwise("bench_mish")
def mish(x: Any) -> Any:
    return x * x.softplus().tanh()


@mxops.extend.elementwise("bench_scaled")
def scaled(x: Any, gain: Any) -> Any:
    """So cheap that it hides none of the cost of broadcasting."""
    return x * gain


def _broadcasts() -> Iterator[Case]:
    passes = {
        name: contest.passes(scaled, [np.ones(each, np.float32) for each in (PICTURES, shape)])
        for name, shape in GAINS.items()
    }
    for direction in contest.DIRECTIONS:
        runners = {name: each[direction] for name, each in passes.items()}
        yield Case(f"broadcast {direction}", race(runners, 9))


def _by_sigmoid(x: Any) -> Any:
    square = sym.square(sym.Activation(-x, act_type="sigmoid"))
    return x * (1 - square) / (1 + square)


def _in_torch(x: Any, out: Any) -> Any:
    return torch.nn.functional.mish(x) if out is None else torch.ops.aten.mish.out(x, out=out)


PEERS = Peers(
    [
        lambda x: x * sym.Activation(x, act_type="softrelu").tanh(),
        lambda x: x * sym.Activation(sym.Activation(x, act_type="softrelu"), act_type="tanh"),
        _by_sigmoid,
    ],
    None,
    _in_torch,
    backward_reads_input=True,
)


def _seconds_to_first_result(cache: str) -> float:
    variables = {**os.environ, "XDG_CACHE_HOME": cache}
    return float(subprocess.check_output([sys.executable, "-c", FIRST_USE], env=variables))


def measure() -> Iterator[Case]:
    yield from contest.compare(ROW, mish, PEERS, rounds=15)
    yield from _broadcasts()
    yield Case("chain", race({"mish": calls.chain(mish), "tanh": calls.chain(mxops.tanh)}, 21))
    starts: dict[str, list[float]] = {"compiling": [], "cached": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for samples in starts.values():
                samples.append(_seconds_to_first_result(cache))
    yield Case("first use", starts)


def table(results: Results) -> Table:
    rows = []
    for direction in contest.DIRECTIONS:
        samples = results[ROW.case(direction)]
        ratios = [contest.against([samples], peer) for peer in ("copy", "PyTorch", "MXNet")]
        rows.append([f"Mish {direction}", duration(samples["mxops"]), *map(span, ratios)])
    chain, start = results["chain"], results["first use"]
    broadcasts = [
        ratio(samples[name], samples["equal"])
        for samples in (results[f"broadcast {direction}"] for direction in contest.DIRECTIONS)
        for name in GAINS
        if name != "equal"
    ]
    note = (
        "A product that broadcasts per channel or per pixel, with 3 channels last, takes "
        f"{span(broadcasts)} times as long as one of equal shapes. "
        f"A node on 256 elements takes {number(ratio(chain['mish'], chain['tanh']))} times as long "
        f"as one of `mxops.tanh`. From the definition to the first result takes "
        f"{duration(start['compiling'])}, and in a later process {duration(start['cached'])}."
    )
    return Table(["", "Time", "Copies", "PyTorch", "MXNet, fastest"], rows, note)
