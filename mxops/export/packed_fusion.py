"""Folds what lies between packed layers into them, and hands on codes where it can."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mxops._core import Array
from mxops.export.attributes import attributes_of
from mxops.export.batch_norm import affine_of
from mxops.export.graph import CUSTOM, OUTSIDE, Entry, Node, operator_of
from mxops.export.model import Model
from mxops.export.packed_layers import Layer
from mxops.ops.clip import ClipProp
from mxops.ops.packed import UNSIGNED, Coding, pooling_stays_inside

import numpy as np

SUMS = ("elemwise_add", "broadcast_add", "_npi_add")
PRODUCTS_WITH_NUMBER = ("_mul_scalar", "_npi_multiply_scalar")
SUMS_WITH_NUMBER = ("_plus_scalar", "_npi_add_scalar")
KEEP_LAYOUT = ("Concat", "Pooling", *SUMS)
"""After one of these, a BatchNorm is probably still between packed nodes."""
UNBOUNDED = (-math.inf, math.inf)
RELU = (0, math.inf)


@dataclass
class Fused:
    """One node of the result. It is a layer, or else only encodes its data."""

    layer: Layer | None
    data: Entry
    nodes: list[int]
    """Those that it stands for. It gives the value of the last."""
    scale: Array
    bias: Array
    residual: Entry | None = None
    bounds: tuple[float, float] = UNBOUNDED
    pooling: dict[str, Any] = field(default_factory=dict)
    coding: Coding | None = None
    """Of its output, if that is codes."""

    @property
    def output(self) -> Entry:
        return self.nodes[-1], 0

    @property
    def quantizes_data(self) -> bool:
        return self.layer is not None and self.layer.data_coding is not None


def fuse(model: Model, layers: Sequence[Layer], codings: Mapping[int, Coding]) -> list[Fused]:
    fusion = _Fusion(model, layers, codings)
    for each in fusion.fused:
        fusion.absorb_arithmetic(each)
    for each in fusion.fused:
        fusion.absorb_pooling_and_quantizer(each)
    fusion.absorb_input_quantizers()
    return fusion.fused


class _Fusion:
    def __init__(
        self, model: Model, layers: Sequence[Layer], codings: Mapping[int, Coding]
    ) -> None:
        self.model, self.codings, self.nodes = model, codings, model.graph.nodes
        self.readers = model.graph.readers()
        self.fused: list[Fused] = []
        self.owners: dict[int, Fused] = {}
        for layer in layers:
            self._add(
                Fused(layer, layer.data, [*layer.prelude, layer.index], layer.scale, layer.bias)
            )

    def _add(self, fused: Fused) -> None:
        self.fused.append(fused)
        self.owners.update(dict.fromkeys(fused.nodes, fused))

    def _absorb(self, fused: Fused, index: int) -> None:
        fused.nodes.append(index)
        self.owners[index] = fused

    def _next(self, entry: Entry) -> int | None:
        """The entry's only reader, unless a packed node has it already."""
        first, *others = self.readers[entry]
        return None if others or first == OUTSIDE or first in self.owners else first

    def absorb_arithmetic(self, fused: Fused) -> None:
        while (index := self._next(fused.output)) and (affine := self._affine(fused, index)):
            gain, shift = affine
            fused.scale, fused.bias = fused.scale * gain, fused.bias * gain + shift
            self._absorb(fused, index)
        if index and self.nodes[index]["op"] in SUMS and is_ordinary(self.model, fused):
            (other,) = (entry for entry in self.nodes[index]["inputs"] if entry != fused.output)
            if self.model.values[other] == self.model.values[fused.output]:
                fused.residual = other
                self._absorb(fused, index)

    def _affine(self, fused: Fused, index: int) -> tuple[Array | float, Array | float] | None:
        node = self.nodes[index]
        if node["op"] in PRODUCTS_WITH_NUMBER:
            return attributes_of(node)["scalar"], 0
        if node["op"] in SUMS_WITH_NUMBER:
            return 1, attributes_of(node)["scalar"]
        return affine_of(self.model, index) if is_ordinary(self.model, fused) else None

    def absorb_pooling_and_quantizer(self, fused: Fused) -> None:
        """Clipping, max pooling and a quantizer all keep order, so pooling may come anywhere."""
        while index := self._next(fused.output):
            if bounds := bounds_of(self.nodes[index]):
                low, high = np.clip(fused.bounds, *bounds)
                fused.bounds = low, high
            elif not fused.pooling and (pooling := self._pooling(fused, index)):
                fused.pooling = pooling
            else:
                break
            self._absorb(fused, index)
        if index not in self.codings:
            return
        assert index is not None
        after = None if fused.pooling else self._next((index, 0))
        pooling = self._pooling(fused, after) if after else None
        last = after if after and pooling else index
        if is_ordinary(self.model, fused) and self._all_take((last, 0), as_codes=True):
            fused.coding = self.codings[index]
            fused.pooling = pooling or fused.pooling
            for each in dict.fromkeys((index, last)):
                self._absorb(fused, each)

    def _pooling(self, fused: Fused, index: int) -> dict[str, Any] | None:
        return pooling_of(self.nodes[index]) if fused.layer and not fused.layer.is_dense else None

    def _all_take(self, entry: Entry, *, as_codes: bool) -> bool:
        """Whether all readers are packed nodes that can read the entry."""
        owners = [self.owners.get(index) for index in self.readers[entry]]
        return all(
            owner is not None
            and entry in (owner.data, owner.residual)
            and (not as_codes or is_ordinary(self.model, owner))
            and (not as_codes or entry != owner.data or owner.quantizes_data)
            for owner in owners
        )

    def absorb_input_quantizers(self) -> None:
        """A layer applies its own, unless a BatchNorm between two packed nodes joins it."""
        for index, coding in self.codings.items():
            if index in self.owners or not self._all_take((index, 0), as_codes=False):
                continue
            if encoder := self._encoder(index, coding):
                self._add(encoder)
                continue
            readers = [self.owners[reader] for reader in self.readers[index, 0]]
            if all(r.quantizes_data and r.residual != (index, 0) for r in readers):
                self.owners[index] = readers[0]
                source = self.nodes[index]["inputs"][0]
                self.readers[source].remove(index)
                self.readers[source] += self.readers[index, 0]
                for reader in readers:
                    reader.data = source

    def _encoder(self, index: int, coding: Coding) -> Fused | None:
        nodes, (source, _) = [index], self.nodes[index]["inputs"][0]
        if coding.kind == UNSIGNED and bounds_of(self.nodes[source]) == RELU:
            nodes, (source, _) = [source, index], self.nodes[source]["inputs"][0]
        nodes = [source, *nodes]
        affine = affine_of(self.model, source)
        if affine is None or source in self.owners:
            return None
        data = self.nodes[source]["inputs"][0]
        if data[0] not in self.owners and self.nodes[data[0]]["op"] not in KEEP_LAYOUT:
            return None
        encoder = Fused(None, data, nodes, *affine, coding=coding)
        is_chain = [self._next((each, 0)) for each in nodes[:-1]] == nodes[1:]
        return encoder if is_chain and self._all_take((index, 0), as_codes=True) else None


def is_ordinary(model: Model, fused: Fused) -> bool:
    """Its channels are on axis 1, unlike those of a dense layer that does not flatten."""
    rank = len(model.values[fused.output].shape)
    return rank == 2 or fused.layer is None or not fused.layer.is_dense


def pooling_of(node: Node) -> dict[str, Any] | None:
    """The parameters for a max pooling that our kernel can do."""
    if node["op"] != "Pooling":
        return None
    given = attributes_of(node)
    kernel, stride, pad = (given[key] for key in ("kernel", "stride", "pad"))
    ceil = given["pooling_convention"] == "full"
    if (
        given["pool_type"] != "max"
        or given["global_pool"]
        or given["layout"] not in (None, "NCW", "NCHW")
        or given["pooling_convention"] == "same"
        or not pooling_stays_inside(kernel, stride, pad, ceil)
    ):
        return None
    return {"pool_kernel": kernel, "pool_stride": stride, "pool_pad": pad, "pool_ceil": ceil}


def bounds_of(node: Node) -> tuple[float, float] | None:
    """Of a ReLU or a clip."""
    if node["op"] == CUSTOM and isinstance(operator := operator_of(node), ClipProp):
        low, high = operator.a_min, operator.a_max
    elif node["op"] == "clip":
        low, high = (attributes_of(node)[key] for key in ("a_min", "a_max"))
    elif node["op"] == "Activation":
        return RELU if attributes_of(node)["act_type"] == "relu" else None
    else:
        return RELU if node["op"] in ("relu", "_npx_relu") else None
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return (low, high) if low <= high else None
