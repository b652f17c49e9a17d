"""Chooses the floats that pass with their channels last, as the packed kernels like them.

A stock operator between two packed nodes would cost two changes of layout. Those that don't care
where the channels are, or can be told, therefore work with the channels last too.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from mxops.export.attributes import attributes_of
from mxops.export.graph import OUTSIDE, Entry
from mxops.export.model import Model
from mxops.export.packed_fusion import Fused, bounds_of, is_ordinary, pooling_of

POINTWISE = ("Activation", "sigmoid", "tanh", "_mul_scalar", "_plus_scalar", "_div_scalar")
POINTWISE_OF_SEVERAL = ("elemwise_add", "elemwise_mul", "elemwise_sub", "add_n")
CONCATENATIONS = ("Concat", "_npi_concatenate")


def arrays_read(model: Model, index: int) -> list[Entry]:
    """The inputs of such an operator that have a layout, unlike a quantizer's step."""
    node = model.graph.nodes[index]
    takes_several = node["op"] in POINTWISE_OF_SEVERAL + CONCATENATIONS
    return list(node["inputs"] if takes_several else node["inputs"][:1])


def with_channels_last(
    model: Model, fused: Sequence[Fused], quantizers: Collection[int]
) -> set[int]:
    """The nodes, packed or not, whose output is then floats with the channels last."""
    packed = {each.output[0]: each for each in fused}
    ordinary = {index for index, each in packed.items() if is_ordinary(model, each)}
    readers = _readers(model, packed)
    able = {index for index in ordinary if not packed[index].coding}
    for index in sorted(readers.keys() - packed.keys()):
        follows = any(source in able for source, _ in arrays_read(model, index))
        if follows and (index in quantizers or _takes_any_layout(model, index)):
            able.add(index)

    chosen: set[int] = set()
    for index in sorted(able, reverse=True):
        gains = [reader in ordinary or reader in chosen for reader in readers[index]]
        # A packed node can write either layout at no cost. After another, a transposition follows.
        if all(gains) if index in packed else any(gains) and OUTSIDE not in readers[index]:
            chosen.add(index)
    return chosen


def _readers(model: Model, packed: dict[int, Fused]) -> dict[int, list[int]]:
    """Once the packed nodes have replaced those that they stand for."""
    readers = defaultdict(list)
    for index, _ in model.graph.heads:
        readers[index].append(OUTSIDE)
    for index in reversed(range(len(model.graph.nodes))):
        if index in readers:
            each = packed.get(index)
            inputs = (each.data, each.residual) if each else model.graph.nodes[index]["inputs"]
            for source, _ in filter(None, inputs):
                readers[source].append(index)
    return readers


def _takes_any_layout(model: Model, index: int) -> bool:
    node = model.graph.nodes[index]
    if node["op"] in CONCATENATIONS:
        return bool(attributes_of(node)["dim"] == 1)
    if node["op"] == "LeakyReLU":
        return attributes_of(node)["act_type"] in ("leaky", "elu", "selu", "gelu")
    is_pointwise = node["op"] in POINTWISE + POINTWISE_OF_SEVERAL or bounds_of(node)
    return bool(is_pointwise or pooling_of(node))
