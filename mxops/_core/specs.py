"""Shapes and dtypes, as far as they are known."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
UNKNOWN = -1
"""An extent that inference has not found yet, or one that is free in an exported graph."""

FLOATS = ("float16", "float32", "float64")
NUMBERS = (*FLOATS, "int8", "uint8", "int32", "int64")


def dtype_name(dtype: Any) -> str:
    described = np.dtype(dtype)
    # MXNet describes bfloat16 to NumPy as a record with one field of that name.
    return described.names[0] if described.names == ("bfloat16",) else str(described.name)


def may_be_equal(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(m == n or UNKNOWN in (m, n) for m, n in zip(a, b))


class Spec(NamedTuple):
    """What is known of an array. MXNet asks about shapes and about dtypes in separate passes."""

    shape: Shape | None = None
    dtype: str | None = None

    def refined(self, wanted: Spec, name: str) -> Spec:
        """With what `wanted` adds. A contradiction is an error about the array `name`."""
        if self.dtype and wanted.dtype and self.dtype != wanted.dtype:
            raise TypeError(f"{name} must have dtype {wanted.dtype}, got {self.dtype}")
        shape = wanted.shape if self.shape is None else self.shape
        if shape is not None and wanted.shape is not None:
            if not may_be_equal(shape, wanted.shape):
                raise ValueError(f"{name} must have shape {wanted.shape}, got {shape}")
            shape = tuple(map(max, shape, wanted.shape))
        return Spec(shape, self.dtype or wanted.dtype)


def common_shape(specs: Sequence[Spec]) -> Shape | None:
    """What is known of arrays that must all have one shape."""
    shapes = [spec.shape for spec in specs if spec.shape is not None]
    known = [set(extents) - {UNKNOWN} for extents in zip(*shapes)]
    if len({len(shape) for shape in shapes}) > 1 or any(len(extents) > 1 for extents in known):
        raise ValueError(
            f"the inputs must have the same shape, got {' and '.join(map(str, shapes))}"
        )
    return tuple(max(extents, default=UNKNOWN) for extents in known) if shapes else None


def common_dtype(specs: Sequence[Spec]) -> str | None:
    names = list(dict.fromkeys(spec.dtype for spec in specs if spec.dtype))
    if len(names) > 1:
        raise TypeError(f"all arrays must have one dtype, got {' and '.join(names)}")
    return names[0] if names else None
