"""Turns data, in the forms that people have it, into the inputs of a net."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

from mxops.nn._trees import count_inputs

import mxnet as mx
import numpy as np
from mxnet import gluon

ARRAYS = (mx.nd.NDArray, np.ndarray)
SAMPLES_PER_BATCH = 32


def batches_of(data: Any, net: gluon.Block) -> Iterable[Any]:
    """An array is cut into batches, so that a whole data set does not go through at once."""
    if isinstance(data, gluon.data.Dataset):
        raise TypeError("data is a Dataset, which has no batches; wrap it in a DataLoader")
    if isinstance(data, (str, bytes, Mapping)) or not isinstance(data, (Iterable, *ARRAYS)):
        raise TypeError(f"data must be an array or an iterable of batches, got {_kind(data)}")
    needed, taken = count_inputs(net)
    if _is_one_batch(data, needed):
        return batches_of(next(iter(data)), net) if taken == 1 else [data]
    if isinstance(data, ARRAYS):
        starts = range(0, len(data), SAMPLES_PER_BATCH)
        return [data[start : start + SAMPLES_PER_BATCH] for start in starts]
    return cast(Iterable[Any], data)


def _is_one_batch(data: Any, inputs: int) -> bool:
    """A tuple is. Arrays in a list are batches, unless they are several inputs, or have labels."""
    if not isinstance(data, (list, tuple)) or not all(isinstance(each, ARRAYS) for each in data):
        return False
    is_mixed = len({each.ndim for each in data}) > 1
    return len(data) > 1 and (isinstance(data, tuple) or inputs > 1 or is_mixed)


def inputs_of(batch: Any, net: gluon.Block, like: Any) -> list[Any]:
    """As many items of the batch as the net takes, on the device of the array `like`."""
    if isinstance(batch, mx.io.DataBatch):
        batch = [*batch.data, *(batch.label or [])]
    items = batch if isinstance(batch, (list, tuple)) else [batch]
    needed, taken = count_inputs(net)
    if len(items) < needed:
        raise ValueError(f"the net takes {needed} inputs, but a batch of data has {len(items)}")
    return [_as_input(item, like) for item in items[:taken]]


def _as_input(item: Any, like: Any) -> Any:
    if item is None:
        return None
    if isinstance(item, (list, tuple)):
        return [_as_input(each, like) for each in item]
    if not isinstance(item, ARRAYS):
        raise TypeError(f"a batch of data must be an array or a tuple of them, got {_kind(item)}")
    if isinstance(item, np.ndarray):
        array = mx.np.array if mx.is_np_array() else mx.nd.array
        item = array(item, dtype=like.dtype if item.dtype.kind == "f" else np.float32)
    elif item.dtype == np.float64:
        item = item.astype(like.dtype, copy=False)
    return item if item.ctx == like.ctx else item.copyto(like.ctx)


def _kind(value: object) -> str:
    return type(value).__name__
