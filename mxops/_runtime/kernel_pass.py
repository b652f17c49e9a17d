"""Plans a pass as calls of C++ kernels."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import re
import struct
from typing import Any

from mxops._core import GRADIENT, Launch, Operator, elementwise
from mxops._runtime import backend, compiler
from mxops._runtime.passes import Application, BoundLaunch, Pass


def kernel_pass(instruction_set: str, node: Application, *, backward: bool) -> Pass:
    return Pass([bind(each, instruction_set, node) for each in launches(node, backward=backward)])


def launches(node: Application, *, backward: bool) -> list[Launch]:
    def trivial(kernel: str, target: str, *reads: str, **arguments: float) -> Launch:
        x = node.slots[node.slot_to_write(target)]
        launch = elementwise(kernel, x.shape, **arguments)
        return dataclasses.replace(launch, reads=reads, writes=[target], dtype=x.dtype)

    fills = node.fills(backward=backward)
    filling = [trivial("fill", name, value=value) for name, value in fills.items()]
    if node.is_empty:
        return filling
    if backward and node.prop.straight_through:
        return [trivial("copy", node.prop.arguments[0], GRADIENT), *filling]
    return [*node.prop.launches(node.inputs, backward=backward), *filling]


def bind(launch: Launch, instruction_set: str, node: Application) -> BoundLaunch:
    address, declaration, kinds = _find(launch, instruction_set, node.prop)
    names = re.findall(r"(\w+)\s*(?:,|$)", declaration)
    if set(names) != set(launch.arguments):
        raise TypeError(
            f"the kernel {launch.kernel} takes {', '.join(names)}, "
            f"but its launch gives {', '.join(launch.arguments)}"
        )
    words = []
    for name, kind in zip(names, kinds):
        try:
            words += _words(launch.arguments[name], kind)
        except (TypeError, struct.error) as error:
            raise TypeError(f"the argument {name} of the kernel {launch.kernel}: {error}") from None
    reads = [node.slot_to_read(name) for name in launch.reads or ()]
    writes = [node.slot_to_write(name) for name in launch.writes or ()]
    return BoundLaunch(address, reads, writes, words, launch.scratch, launch.elementwise)


def _find(launch: Launch, instruction_set: str, prop: Operator) -> tuple[int, str, str]:
    """In the operator's own library, if it has one, and then in ours."""
    assert launch.dtype is not None
    source = prop.kernel_source(launch.dtype)
    if source is not None:
        with prop.naming_errors(), contextlib.suppress(LookupError):
            return compiler.library(source, instruction_set).find(launch.kernel, launch.dtype)
    return backend.find_kernel(instruction_set, launch.kernel, launch.dtype)


def _words(value: Any, kind: str) -> list[int]:
    """As take_argument in cpp/kernels/registry.h reads them."""
    if kind == "r":
        return list(struct.unpack("q", struct.pack("d", value)))
    return list(map(operator.index, [value] if kind == "i" else [len(value), *value]))
