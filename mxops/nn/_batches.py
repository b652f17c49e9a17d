"""Turns data, in the forms that people have it, into batches of a net's inputs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mxops.nn._trees import ARRAYS, count_inputs, input_names, map_arrays

import mxnet as mx
from mxnet import gluon


def is_whole(data: Any, net: gluon.Block) -> bool:
    """Whether `data` is arrays with all the samples, as against batches."""
    if isinstance(data, gluon.data.Dataset):
        raise TypeError("data is a Dataset, which has no batches; wrap it in a DataLoader")
    if isinstance(data, (str, bytes)) or not isinstance(data, (Iterable, *ARRAYS)):
        raise TypeError(f"data must be an array or an iterable of batches, got {_kind(data)}")
    if not isinstance(data, (list, tuple)):
        return isinstance(data, (Mapping, *ARRAYS))
    if len(data) < 2 or not all(isinstance(each, ARRAYS) for each in data):
        return False
    needed, taken = count_inputs(net)
    if needed > 1 or len({each.ndim for each in data}) > 1:
        return True
    if isinstance(data, list) or taken > 1:
        return isinstance(data, tuple)
    if len(data) == 2 and data[0].shape == data[1].shape:
        raise ValueError(
            "data is a tuple of two arrays of one shape, which may be two batches, or samples and "
            "their targets; pass a list of batches, or the samples alone"
        )
    return len(data) == 2 and len(data[0]) == len(data[1])


def batches_of(data: Any, net: gluon.Block) -> Iterator[tuple[list[Any], int]]:
    """The net's inputs, and how many of their last rows are only padding."""
    if not isinstance(data, mx.io.DataIter):
        for batch in [data] if is_whole(data, net) else data:
            padding = batch.pad if isinstance(batch, mx.io.DataBatch) else 0
            yield _inputs_of(batch, net, batch), padding or 0
        return
    data.reset()
    for batch in data:
        yield _inputs_of(batch, net, data), batch.pad or 0
    data.reset()


def _inputs_of(batch: Any, net: gluon.Block, describer: Any) -> list[Any]:
    needed, taken = count_inputs(net)
    if isinstance(batch, mx.io.DataBatch):
        items = _of_data_batch(batch, describer, input_names(net), needed)
    elif isinstance(batch, Mapping):
        items = _by_name(batch, input_names(net), needed)
    else:
        items = list(batch) if isinstance(batch, (list, tuple)) else [batch]
    if len(items) < needed:
        raise ValueError(f"the net takes {needed} inputs, but a batch of data has {len(items)}")
    return list(map_arrays(_on_the_host, items[:taken], others=_refuse))


def _by_name(batch: Mapping[str, Any], names: Sequence[str], needed: int) -> list[Any]:
    if len(batch) == 1 == needed and not batch.keys() & names:
        return list(batch.values())
    if missing := [name for name in names[:needed] if name not in batch]:
        has = ", ".join(map(str, batch)) or "none"
        raise ValueError(f"data has no array for the input {missing[0]!r}; its names are {has}")
    return _without_last_gaps([batch.get(name) for name in names])


def _of_data_batch(batch: Any, describer: Any, names: Sequence[str], needed: int) -> list[Any]:
    """By name as far as the net knows the names. Labels go only to inputs that must be given."""
    items: list[Any] = [None] * max(len(names), len(batch.data))
    for arrays, kind, room in ((batch.data, "data", len(items)), (batch.label, "label", needed)):
        described = [each[0] for each in getattr(describer, f"provide_{kind}", None) or ()]
        unnamed = []
        for place, array in enumerate(arrays or ()):
            if place < len(described) and described[place] in names[:room]:
                items[names.index(described[place])] = array
            else:
                unnamed.append(array)
        for place, array in zip([i for i, x in enumerate(items[:room]) if x is None], unnamed):
            items[place] = array
    return _without_last_gaps(items)


def _without_last_gaps(items: list[Any]) -> list[Any]:
    while items and items[-1] is None:
        items.pop()
    return items


def _on_the_host(array: Any) -> Any:
    """As a NumPy array, unless it is sparse."""
    is_dense = isinstance(array, mx.nd.NDArray) and array.as_nd_ndarray().stype == "default"
    return array.asnumpy() if is_dense else array


def _refuse(item: object) -> None:
    if item is not None:
        raise TypeError(f"a batch of data must be an array or a tuple of them, got {_kind(item)}")


def _kind(value: object) -> str:
    return type(value).__name__
