"""Answers the bridge from the operator classes. The bridge caches all answers."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple, Optional

from mxops._core import OUTPUT, UNKNOWN, Operator, Spec, registry
from mxops._core.specs import dtype_name
from mxops._runtime import backend, bridge, compiler, noise
from mxops._runtime.graph_pass import graph_pass
from mxops._runtime.kernel_pass import kernel_pass
from mxops._runtime.passes import Application, Layout, Pass

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_MX_TO_NP, _STORAGE_TYPE_ID_TO_STR

HostSpec = tuple[Optional[list[int]], int]
"""A shape, and MXNet's number for a dtype."""

DTYPES = {flag: dtype_name(dtype) for flag, dtype in _DTYPE_MX_TO_NP.items() if flag >= 0}
FLAGS: dict[str | None, int] = {None: -1, **{name: flag for flag, name in DTYPES.items()}}


class Contract(NamedTuple):
    arguments: list[str]
    dependencies: list[int]
    compiled: bool
    draws_noise: bool
    observes: bool


class Plan(NamedTuple):
    layouts: list[Layout]
    compiled: bool
    forward: Pass
    backward: Pass


def register(op_type: str) -> None:
    mx.base.check_call(bridge.register(op_type))
    backend.select(backend.current())  # The class may have replaced another.


@functools.lru_cache(maxsize=256)
def _node(key: bytes) -> tuple[Operator, str]:
    """The operator that a key describes, and the backend that runs it on the CPU."""
    setting, op_type, *fields = key.decode(errors="replace").split("\0")[:-1]
    chosen, generation = setting.split()
    prop = registry.as_of(int(generation), op_type)(**dict(zip(fields[::2], fields[1::2])))
    if not prop.has_formula and chosen == backend.ND:
        chosen = backend.instruction_sets()[-1]
    if not prop.has_kernels or chosen == backend.ND:
        return prop, backend.ND
    # The engine must be told how a node runs before any dtype is known.
    source = prop.kernel_source("float32")
    return prop, chosen if source is None or compiler.can_build(source, chosen) else backend.ND


def _spec(known: HostSpec) -> Spec:
    shape, flag = known
    return Spec(None if shape is None else tuple(shape), DTYPES.get(flag))


def describe(key: bytes) -> Contract:
    prop, chosen = _node(key)
    if prop.draws_noise:
        noise.ensure_seeded()
    gradient, *inputs, output = range(len(prop.arguments) + 2)
    return Contract(
        prop.list_arguments(),
        prop.declare_backward_dependency([gradient], inputs, [output]),
        chosen != backend.ND,
        prop.draws_noise,
        prop.observes,
    )


def infer(key: bytes, known: list[HostSpec]) -> list[tuple[object, int]]:
    prop = _node(key)[0]
    *inputs, output = map(_spec, known)
    inputs, result = prop.complete(inputs, output)
    if result.shape == () and not mx.is_np_shape():
        result = result._replace(shape=(1,))
    with prop.naming_errors():
        output = output.refined(result, f"the {OUTPUT}")
    return [(spec.shape, FLAGS[spec.dtype]) for spec in (*inputs, output)]


def check_storage(key: bytes, flag: int) -> None:
    _node(key)[0].infer_storage_type([_STORAGE_TYPE_ID_TO_STR[flag]])


def plan(key: bytes, known: list[HostSpec], on_cpu: bool) -> Plan:
    prop, chosen = _node(key)
    specs = [_spec(each) for each in known]
    # Outside NumPy mode, an empty axis arrives as an unknown one.
    prop.complete([Spec(tuple(max(n, 0) for n in s.shape or ()), s.dtype) for s in specs])
    if any(UNKNOWN in (spec.shape or ()) for spec in specs):
        raise ValueError(f"{prop.op_type}: an empty array needs `with mx.np_shape():` around it")
    node = Application(prop, prop.input_tensors(specs))
    compiled = on_cpu and chosen != backend.ND
    make_pass = functools.partial(kernel_pass, chosen) if compiled else graph_pass
    if prop.for_inference_only:
        backward = Pass(refusal=f"{prop.op_type}: it is for inference, and has no gradient")
    else:
        backward = make_pass(node, backward=True)
    layouts = [
        Layout(FLAGS[x.dtype], x.shape, size, size * np.dtype(x.dtype).itemsize)
        for x in node.slots
        for size in [int(np.prod(x.shape))]
    ]
    return Plan(layouts, compiled, make_pass(node, backward=False), backward)


def observe(key: bytes, backward: bool, handle: int) -> None:
    """The handle becomes ours."""
    array = mx.nd.NDArray(ctypes.c_void_p(handle))
    with mx.np_shape(True):
        values = array.asnumpy()
    _node(key)[0].observe("backward" if backward else "forward", values)
