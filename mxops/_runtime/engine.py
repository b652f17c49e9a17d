"""The engine's C interface, as cpp/engine/engine.h declares it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_int64, c_uint64, c_void_p
from typing import Any

from mxops._core import Array, Shape
from mxops._runtime import backend, bridge

import numpy as np

PREFERENCES = ("fastest", "direct", "Winograd2", "Winograd4", "bits", "tiles")
"""Any but the first is a method, to be used wherever it can be."""


class _ProgramArgument(ctypes.Structure):
    _fields_ = (
        ("text", c_char_p),
        ("text_size", c_int64),
        ("input_count", c_int64),
        ("shapes", POINTER(c_int64)),
    )


class StepFacts(ctypes.Structure):
    _fields_ = (
        *((name, c_int64) for name in ("channels", "rows", "columns", "products")),
        *((name, c_int64) for name in ("weight_count", "weight_bits", "weight_offset")),
        ("method", c_char_p),
        ("seconds", c_double),
    )


class _CallArgument(ctypes.Structure):
    _fields_ = (
        ("numbers", c_void_p),
        ("numbers_size", c_int64),
        ("inputs", POINTER(c_void_p)),
        ("output", c_void_p),
        ("threads", c_int64),
        ("preference", c_int64),
    )


@functools.cache
def _library(instruction_set: str) -> ctypes.CDLL:
    library = ctypes.CDLL(str(backend.library_path(instruction_set)))
    library.mxops_engine_digest.restype = c_uint64
    library.mxops_engine_describe.restype = library.mxops_engine_run.restype = c_char_p
    return library


def digest(content: bytes) -> int:
    return int(_library("baseline").mxops_engine_digest(content, c_int64(len(content))))


def _program(text: str, shapes: Sequence[Shape]) -> Any:
    encoded, extents = text.encode(), [extent for shape in shapes for extent in shape]
    listed = (c_int64 * len(extents))(*extents)
    return ctypes.byref(_ProgramArgument(encoded, len(encoded), len(shapes), listed))


def _raise_if(cause: bytes | None) -> None:
    if cause is not None:
        raise ValueError(cause.decode(errors="replace"))


def describe(text: str, shapes: Sequence[Shape]) -> list[StepFacts]:
    """A shape is images, channels, rows and columns. The last step is the output."""
    count = c_int64(len(text) // len("pick"))
    steps = (StepFacts * count.value)()
    describing = _library("baseline").mxops_engine_describe
    _raise_if(describing(_program(text, shapes), steps, ctypes.byref(count)))
    return list(steps[: count.value])


def run(
    text: str,
    numbers: Array,
    inputs: Sequence[Array],
    shapes: Sequence[Shape],
    *,
    preference: str = PREFERENCES[0],
    threads: int | None = None,
) -> tuple[Array, list[StepFacts]]:
    """Outside MXNet, on floats. Gives each image's output flat, and each step's method and time."""
    *_, last = described = describe(text, shapes)
    arrays = [np.ascontiguousarray(x, np.float32).reshape(s) for x, s in zip(inputs, shapes)]
    numbers = np.ascontiguousarray(numbers)
    output = np.empty((shapes[0][0], last.channels * last.rows * last.columns), np.float32)
    call = _CallArgument(
        numbers.ctypes.data,
        numbers.nbytes,
        (c_void_p * len(shapes))(*(array.ctypes.data for array in arrays)),
        output.ctypes.data,
        threads or bridge.kernel_threads(),
        PREFERENCES.index(preference),
    )
    steps = (StepFacts * len(described))()
    running = _library(backend.for_kernels()).mxops_engine_run
    _raise_if(running(_program(text, shapes), ctypes.byref(call), steps))
    return output, list(steps)
