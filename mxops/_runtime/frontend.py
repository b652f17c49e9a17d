"""Answers the bridge from the operator classes. The bridge caches all answers but `compute`."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import Any, NamedTuple

from mxops._runtime import backend, bridge, noise
from mxops._runtime.protocol import GRADIENT, OUTPUT, UNKNOWN, Launch, Prop, Shape

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP, _STORAGE_TYPE_ID_TO_STR

REQUESTS = ("null", "write", "inplace", "add")


class Contract(NamedTuple):
    arguments: list[str]
    dependencies: list[int]
    compiled: bool
    keeps_shape: bool
    draws_noise: bool


class Plan(NamedTuple):
    item_bytes: int
    input_size: int
    output_size: int
    launches: list[tuple[int, list[int], Launch]]
    """With the kernel's address and the slots that it reads."""


def register(op_type: str, prop_class: type[Prop]) -> None:
    if op_type not in bridge.operators:
        mx.base.check_call(bridge.register(op_type))
    bridge.operators[op_type] = prop_class


@functools.lru_cache(maxsize=256)
def _node(key: bytes) -> tuple[Prop, str]:
    """The operator that a key describes, and the backend that runs it on the CPU."""
    chosen, op_type, *fields = key.decode(errors="replace").split("\0")[:-1]
    prop = bridge.operators[op_type](**dict(zip(fields[::2], fields[1::2])))
    return prop, chosen if prop.has_kernels else backend.ND


def _slots(prop: Prop) -> list[str]:
    return [GRADIENT, *prop.list_arguments(), OUTPUT]


def describe(key: bytes) -> Contract:
    prop, chosen = _node(key)
    if prop.draws_noise:
        noise.ensure_seeded()
    gradient, *inputs, output = range(len(_slots(prop)))
    dependencies = prop.declare_backward_dependency([gradient], inputs, [output])
    return Contract(
        prop.list_arguments(),
        dependencies,
        chosen != backend.ND,
        prop.keeps_shape,
        prop.draws_noise,
    )


def infer_shape(key: bytes, shapes: list[list[int]]) -> tuple[Shape, Shape]:
    inputs, outputs, _ = _node(key)[0].infer_shape(shapes)
    return inputs[0], outputs[0]


def check_types(key: bytes, flags: list[int]) -> None:
    _node(key)[0].infer_type([_DTYPE_MX_TO_NP[flag] for flag in flags])


def check_storage(key: bytes, flag: int) -> None:
    _node(key)[0].infer_storage_type([_STORAGE_TYPE_ID_TO_STR[flag]])


def plan(key: bytes, shape: Shape, type_flag: int, on_cpu: bool) -> Plan:
    prop, chosen = _node(key)
    # Outside NumPy mode, an empty axis arrives as an unknown one.
    output_shape = prop.infer_shape([[max(extent, 0) for extent in shape]])[1][0]
    if UNKNOWN in shape:
        raise ValueError(f"{prop.op_type}: an empty array needs `with mx.np_shape():` around it")
    dtype = np.dtype(_DTYPE_MX_TO_NP[type_flag])
    compiled = on_cpu and chosen != backend.ND
    launches = [
        (
            backend.kernels(chosen).find(launch.kernel, dtype.name),
            [_slots(prop).index(name) for name in launch.reads or ()],
            launch,
        )
        for launch in (prop.launches(shape, dtype.name) if compiled else ())
    ]
    return Plan(dtype.itemsize, math.prod(shape), math.prod(output_shape), launches)


def compute(
    key: bytes, shape: Shape, backward: bool, handles: list[int], flags: list[int], seed: int
) -> None:
    """Pushes the nd formula. The handles become ours."""
    arrays: list[Any] = [mx.nd.NDArray(ctypes.c_void_p(h)) if h else None for h in handles]
    prop = _node(key)[0]
    count = len(prop.list_arguments())
    gradient, inputs, output = arrays[:1], arrays[1 : 1 + count], arrays[1 + count : 2 + count]
    requests = [REQUESTS[flag] for flag in flags]
    sample = gradient[0] if backward else inputs[0]
    operator = prop.create_operator(sample.context, [shape] * count, [sample.dtype] * count)
    # Under the naive engine this runs on the user's thread, which may be recording.
    with mx.autograd.pause(), sample.context:
        if backward:
            operator.seed = seed
            operator.backward(requests, gradient, inputs, output, arrays[2 + count :], [])
        else:
            operator.forward(False, requests, inputs, output, [])
