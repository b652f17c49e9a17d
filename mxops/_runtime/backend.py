"""Chooses what runs on the CPU: the kernels of one instruction set, or the nd formulas."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mxops._core import registry
from mxops._runtime import bridge, compiler_flags, quota

import mxnet as mx

ND = "nd"
INSTRUCTION_SETS = tuple(compiler_flags.INSTRUCTION_SETS)

_current = ND


def library_path(name: str) -> Path:
    return Path(__file__).with_name("lib") / f"{name}.abi3.so"


@functools.cache
def kernels(instruction_set: str) -> bridge.KernelLibrary:
    """No library beyond the chosen one gets loaded, so none of its code can run by accident."""
    return bridge.KernelLibrary(library_path(instruction_set))


def general_set(instruction_set: str) -> str:
    """The one in which the operators' kernels run."""
    return compiler_flags.EXTENDED.get(instruction_set, instruction_set)


def find_kernel(instruction_set: str, name: str, dtype: str) -> tuple[int, str, str]:
    """From the first library that has it, going back from the chosen one."""
    earlier = INSTRUCTION_SETS[: INSTRUCTION_SETS.index(general_set(instruction_set)) + 1]
    plainest, *others = dict.fromkeys(
        (*filter(general_sets().__contains__, earlier), instruction_set)
    )
    for library in reversed(others):
        with suppress(LookupError):
            return kernels(library).find(name, dtype)
    return kernels(plainest).find(name, dtype)


@functools.cache
def instruction_sets() -> list[str]:
    """Those that this processor can run, and that the compiler knew. The best is last."""
    return [s for s in INSTRUCTION_SETS if bridge.cpu_supports(s) and library_path(s).exists()]


def general_sets() -> list[str]:
    """Those of them that differ in more than the engine."""
    return [name for name in instruction_sets() if general_set(name) == name]


def usable_gpus() -> list[mx.Context]:
    try:
        return [mx.gpu()] if mx.context.num_gpus() else []
    except mx.MXNetError:  # A CUDA build without a working driver.
        return []


def current() -> str:
    return _current


def for_kernels() -> str:
    """The instruction set of what has no formula."""
    return instruction_sets()[-1] if _current == ND else _current


def select(name: str) -> None:
    global _current
    _current = name
    bridge.select_setting(f"{name} {len(registry.replaced)}")


@contextmanager
def using(name: str) -> Iterator[None]:
    """Nodes that are created inside run on this backend for as long as they live."""
    before = current()
    select(name)
    try:
        yield
    finally:
        select(before)


def _setting(variable: str, choices: list[str]) -> str:
    value = os.environ.get(variable, "").strip().lower() or choices[-1]
    if value not in choices:
        raise ImportError(f"{variable} is {value!r}, but here it can be {' or '.join(choices)}.")
    return value


def configure() -> None:
    instruction_set = _setting("MXOPS_ISA", instruction_sets())
    select(ND if _setting("MXOPS_BACKEND", [ND, "kernels"]) == ND else instruction_set)
    limit = os.environ.get(quota.THREAD_LIMIT, "").strip()
    bridge.follow_host_threads(int(limit) if limit.isdecimal() and int(limit) else 2**16)
