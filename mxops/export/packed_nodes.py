"""Writes the packed nodes of a graph, and their parameters."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from mxops._core import Array, Operator
from mxops.export.graph import CUSTOM, Entry, Graph, Node, make_node, make_variable
from mxops.export.low_bit import LowBitLayer
from mxops.export.model import Model
from mxops.export.packed_fusion import Fused, pooling_of
from mxops.export.packed_layers import Layer, coding_of
from mxops.export.packed_layouts import CONCATENATIONS, arrays_read
from mxops.export.packed_weights import pack_flat, pack_for
from mxops.export.result import Codec
from mxops.export.running import as_ndarray
from mxops.ops.packed import (
    CHANNELS_FIRST,
    CHANNELS_LAST,
    CODES,
    VERSION,
    Coding,
    PackedEncodeProp,
    PackedLayerProp,
    PackedPoolProp,
    PackedResidualLayerProp,
    PackedWeightsProp,
)

import numpy as np


class NodeWriter:
    """A node takes the name of the last one that it stands for, so that it can be verified."""

    def __init__(
        self,
        model: Model,
        fused: Sequence[Fused],
        channels_last: Collection[int],
        in_float: Sequence[LowBitLayer],
    ) -> None:
        self.model, self.names = model, model.graph.names()
        self.fused = {each.output: each for each in fused}
        self.forms = {each.output: CODES for each in fused if each.coding}
        self.forms.update(((index, 0), CHANNELS_LAST) for index in channels_last)
        self.in_float = {each.weight.index: each for each in in_float}
        self.params: dict[str, Any] = {}
        self._moved: dict[int, int] = {}
        self._transposed: dict[Entry, Entry] = {}
        self._weights: dict[tuple[str, bytes], Entry] = {}

    def write(self) -> Graph:
        """The nodes that were replaced stay, with no readers."""

        def replace(copy: Graph, index: int, node: Node) -> Entry:
            if (index, 0) in self.fused:
                entry = self._fused_node(copy, self.fused[index, 0], node["name"])
            elif index in self.in_float:
                entry = self._weights_node(copy, self.in_float[index], node["name"])
            else:
                entry = self._stock_node(copy, index, node)
            self._moved[index] = entry[0]
            return entry

        return self.model.graph.rewrite(replace).pruned()

    def codecs(self) -> dict[str, Codec]:
        return {
            self.model.graph.nodes[entry[0]]["name"]: _codec(
                self.fused[entry].coding if form == CODES else None
            )
            for entry, form in self.forms.items()
        }

    def _stock_node(self, copy: Graph, index: int, node: Node) -> Entry:
        if (index, 0) not in self.forms:
            for place, entry in enumerate(self.model.graph.nodes[index]["inputs"]):
                node["inputs"][place] = self._read_as(copy, entry, CHANNELS_FIRST)
            return copy.add(node)
        for place, entry in enumerate(arrays_read(self.model, index)):
            node["inputs"][place] = self._read_as(copy, entry, CHANNELS_LAST)
        if pooling := pooling_of(node):
            operator = PackedPoolProp(version=VERSION, **pooling)
            return _custom(copy, operator, node["name"], node["inputs"])
        if node["op"] in CONCATENATIONS:
            node["attrs"]["dim"] = str(len(self.model.values[index, 0].shape) - 1)
        return copy.add(node)

    def _fused_node(self, copy: Graph, fused: Fused, name: str) -> Entry:
        if fused.layer is not None:
            return self._layer_node(copy, fused, fused.layer, name)
        data = self._read_as(copy, fused.data, CHANNELS_LAST)
        operator = PackedEncodeProp(version=VERSION, coding=fused.coding)
        return _custom(copy, operator, name, [data, self._store_affine(copy, name, fused)])

    def _layer_node(self, copy: Graph, fused: Fused, layer: Layer, name: str) -> Entry:
        (data, form), weights = self._read(fused.data), layer.weights
        shape = self.model.values[fused.data].example_shape
        if layer.is_dense and len(shape) > len(self.model.values[fused.output].shape):
            data = copy.add(make_node("Flatten", self.names.new(f"{name}_flat"), [data]))
            if form != CHANNELS_FIRST:
                weights = np.moveaxis(weights.reshape(-1, *shape[1:]), 1, -1).reshape(weights.shape)
        settings, residuals = _settings(fused, layer), []
        settings.update(data_form=form, output_form=self.forms.get(fused.output, CHANNELS_FIRST))
        if fused.residual is not None:
            residual, form = self._read(fused.residual)
            if form != CODES:
                residual = self._read_as(copy, fused.residual, CHANNELS_LAST)
            else:
                settings.update(
                    residual_form=CODES, residual_coding=self.fused[fused.residual].coding
                )
            residuals.append(residual)
        operator = (PackedResidualLayerProp if residuals else PackedLayerProp)(**settings)
        stem = self.model.graph.nodes[layer.index]["name"].removesuffix("_fwd")
        stored = self._store_weights(copy, stem, pack_for(operator, weights))
        inputs = [data, stored, self._store_affine(copy, stem, fused), *residuals]
        return _custom(copy, operator, name, inputs)

    def _weights_node(self, copy: Graph, layer: LowBitLayer, name: str) -> Entry:
        coding, scale = coding_of(layer.weight.levels)
        shape, dtype = layer.codes.shape, self.model.values[layer.weight.index, 0].dtype
        operator = PackedWeightsProp(version=VERSION, coding=coding, shape=shape)
        inputs = [
            self._store_weights(copy, name, pack_flat(layer.codes, coding.bits)),
            self._store(copy, f"{name}_scale", np.broadcast_to(scale, shape[0]).astype(np.float32)),
        ]
        if dtype == "float32":
            return _custom(copy, operator, name, inputs)
        single = _custom(copy, operator, self.names.new(f"{name}_single"), inputs)
        return copy.add(make_node("Cast", name, [single], dtype=dtype))

    def _read(self, entry: Entry) -> tuple[Entry, str]:
        return (self._moved[entry[0]], entry[1]), self.forms.get(entry, CHANNELS_FIRST)

    def _read_as(self, copy: Graph, entry: Entry, form: str) -> Entry:
        source, present = self._read(entry)
        if present == form or (rank := len(self.model.values[entry].shape)) == 2:
            return source
        if entry not in self._transposed:
            name = self.names.new(f"{copy.nodes[source[0]]['name']}_{form}")
            axes = (
                (0, *range(2, rank), 1)
                if form == CHANNELS_LAST
                else (0, rank - 1, *range(1, rank - 1))
            )
            self._transposed[entry] = copy.add(
                make_node("transpose", name, [source], axes=str(axes))
            )
        return self._transposed[entry]

    def _store(self, copy: Graph, wish: str, array: Array) -> Entry:
        name = self.names.new(wish)
        self.params[name] = as_ndarray(array)
        return copy.add(make_variable(name, array))

    def _store_affine(self, copy: Graph, stem: str, fused: Fused) -> Entry:
        affine = np.stack([fused.scale, fused.bias]).astype(np.float32)
        return self._store(copy, f"{stem}_affine", affine)

    def _store_weights(self, copy: Graph, stem: str, array: Array) -> Entry:
        """A layer that is used twice is stored once."""
        key = array.dtype.name, array.tobytes()
        if key not in self._weights:
            self._weights[key] = self._store(copy, f"{stem}_packed_weight", array)
        return self._weights[key]


def _settings(fused: Fused, layer: Layer) -> dict[str, Any]:
    filters, channels = layer.weights.shape[:2]
    low, high = (float(bound) if math.isfinite(bound) else None for bound in fused.bounds)
    return {
        "version": VERSION,
        "channels": channels * layer.geometry["groups"],
        "filters": filters,
        **layer.geometry,
        "weight_coding": layer.weight_coding,
        "data_coding": layer.data_coding,
        "low": low,
        "high": high,
        **fused.pooling,
        "output_coding": fused.coding,
    }


def _custom(graph: Graph, operator: Operator, name: str, inputs: Sequence[Entry]) -> Entry:
    attributes: Mapping[str, str] = operator.attributes()
    return graph.add(make_node(CUSTOM, name, inputs, op_type=operator.op_type, **attributes))


def _codec(coding: Coding | None) -> Codec:
    if coding is None:
        return Codec(lambda x: np.moveaxis(x, 1, -1), lambda x: np.moveaxis(x, -1, 1))
    levels = np.array(coding.levels, np.float32) * np.float32(coding.step) / np.float32(coding.gain)
    thresholds = (levels[1:] + levels[:-1]) / 2
    return Codec(
        lambda values: np.searchsorted(thresholds, np.moveaxis(values, 1, -1)).astype(np.uint8),
        lambda codes: levels[np.moveaxis(codes, -1, 1)],
    )
