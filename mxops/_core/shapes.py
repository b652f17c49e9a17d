"""Arithmetic on shapes that may hold unknown extents."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from mxops._core.specs import UNKNOWN, Shape

MAX_RANK = 32
MAX_SIZE = 2**31 - 2
"""MXNet's wheels index with 32 bits."""


def product(extents: Iterable[int]) -> int:
    known = list(extents)
    return UNKNOWN if UNKNOWN in known else math.prod(known)


def replace(shape: Shape, axes: Iterable[int], extent: int) -> Shape:
    chosen = set(axes)
    return tuple(extent if axis in chosen else old for axis, old in enumerate(shape))


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(extent for axis, extent in enumerate(shape) if axis not in axes)


def broadcast_shape(*shapes: Shape) -> Shape:
    """As in NumPy. An UNKNOWN extent is taken to be what the others need."""
    rank = max(map(len, shapes))
    axes = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes))
    longer = [set(extents) - {1} for extents in axes]
    if any(len(extents - {UNKNOWN}) > 1 for extents in longer):
        raise ValueError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(max(extents, default=1) for extents in longer)


def check_rank(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise ValueError(f"the input may have at most {MAX_RANK} axes, got {len(shape)}")


def check_size(output: Shape) -> None:
    if math.prod(extent for extent in output if extent > 0) > MAX_SIZE:
        raise ValueError(
            f"the output of shape {output} is too large: MXNet holds fewer than 2^31 - 1 elements"
        )


def resolve_axes(axes: Sequence[int] | None, shape: Shape) -> tuple[int, ...]:
    """Sorted and non-negative. None is all of them."""
    rank = len(shape)
    if axes is None:
        return tuple(range(rank))
    for axis in axes:
        if not -rank <= axis < rank:
            accepted = f"from {-rank} to {rank - 1}" if rank else "None"
            raise ValueError(f"axis must be {accepted} for shape {shape}, got {axis}")
    resolved = sorted({axis % rank for axis in axes})
    if len(resolved) < len(axes):
        raise ValueError(f"axis must name each axis once, got {tuple(axes)} for shape {shape}")
    return tuple(resolved)


def channel_axis(layout: str | None, shape: Shape) -> int:
    """For an input that has a batch axis, a channel axis and at least one spatial axis."""
    if layout is not None and len(layout) != len(shape):
        raise ValueError(f"layout {layout} needs an input of rank {len(layout)}, got shape {shape}")
    if len(shape) < 3:
        raise ValueError(
            f"the input must have rank 3 or more (batch, channel, spatial axes), got shape {shape}"
        )
    return 1 if layout is None else layout.index("C")


def spatial_axes(layout: str | None, shape: Shape) -> tuple[int, ...]:
    channel = channel_axis(layout, shape)
    return tuple(axis for axis in range(1, len(shape)) if axis != channel)
