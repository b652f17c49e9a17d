"""Writes the packed nodes of a graph, and their parameters."""

from __future__ import annotations

import math
from typing import Any

from mxops._core import Array, Operator
from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.kinds import Concat, Pool
from mxops._passes.layers import Layer
from mxops._targets.packed.layouts import arrays_read, with_channels_last
from mxops._targets.packed.plan import PackedNode, PackedPlan, coding_of
from mxops._targets.packed.weights import pack_flat, pack_for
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


def write_nodes(graph: Graph, plan: PackedPlan) -> None:
    _Writer(graph, plan).run()


class _Writer:
    def __init__(self, graph: Graph, plan: PackedPlan) -> None:
        self.graph, self.unpacked = graph, dict.fromkeys(plan.unpacked)
        self.packed = {each.output.producer: each for each in plan.nodes}
        for node, each in self.packed.items():
            node.rewire(each.inputs)
        self.forms = dict.fromkeys(with_channels_last(graph, self.packed), CHANNELS_LAST)
        self.codings = {
            each.output: each.output_coding for each in plan.nodes if each.output_coding
        }
        self.forms |= dict.fromkeys(self.codings, CODES)
        self._transposed: dict[Value, Value] = {}
        self._weights: dict[tuple[str, bytes], Value] = {}

    def run(self) -> None:
        for node in self.graph:
            packed = self.packed.get(node)
            if packed is None:
                self._stock_node(node)
            elif isinstance(packed.work, Layer):
                self._layer_node(node, packed, packed.work)
            else:
                data, affine = self._read_as(packed.data, CHANNELS_LAST), packed.work
                stored = self._store_affine(
                    node.name, affine.gain, affine.shift, packed.data.shape[1]
                )
                _become(
                    node,
                    PackedEncodeProp(version=VERSION, coding=packed.output_coding),
                    data,
                    stored,
                )
        for weight in self.unpacked:
            self._weights_node(weight)
        for value in self.forms:
            value.recode(lambda x: np.moveaxis(x, 1, -1), lambda x: np.moveaxis(x, -1, 1))
            if coding := self.codings.get(value):
                _recode_as_codes(value, coding)

    def _stock_node(self, node: Node) -> None:
        if node.output not in self.forms:
            node.rewire([self._read_as(value, CHANNELS_FIRST) for value in node.inputs])
            return
        arrays = [self._read_as(value, CHANNELS_LAST) for value in arrays_read(node)]
        node.rewire([*arrays, *node.inputs[len(arrays) :]])
        if pool := Pool.of(node):
            _become(node, PackedPoolProp(version=VERSION, **_pooling(pool)), *arrays)
        elif Concat.of(node):
            node.set(dim=len(node.output.shape) - 1)

    def _layer_node(self, node: Node, packed: PackedNode, layer: Layer) -> None:
        weights, grid = np.asarray(layer.linear.weight.constant), layer.linear.weight.grid
        settings, scale = _settings(packed, layer), layer.gain
        if grid and layer.is_low_bit:
            weights, settings["weight_coding"] = grid.encode(weights), coding_of(grid)
            scale = scale * grid.spacing / coding_of(grid).levels.step
        if coding := packed.data_coding:
            scale = scale * coding.step / coding.gain

        data = packed.data if packed.is_ordinary else self._read_as(packed.data, CHANNELS_FIRST)
        settings.update(data_form=self._form(data), output_form=self._form(node.output))
        if layer.linear.is_dense and len(data.shape) != len(node.output.shape):
            if self._form(data) != CHANNELS_FIRST:
                by_place = weights.reshape(-1, *data.shapes[0][1:])
                weights = np.moveaxis(by_place, 1, -1).reshape(weights.shape)
            data = self.graph.add("Flatten", f"{node.name}_flat", data)
        residuals = packed.inputs[1:]
        if layer.residual in self.codings:
            settings.update(residual_form=CODES, residual_coding=self.codings[layer.residual])
        else:
            residuals = [self._read_as(value, CHANNELS_LAST) for value in residuals]

        operator = (PackedResidualLayerProp if residuals else PackedLayerProp)(**settings)
        stem = layer.node.name.removesuffix("_fwd")
        stored = self._store_weights(stem, pack_for(operator, weights))
        affine = self._store_affine(stem, scale, np.asarray(layer.bias), len(weights))
        _become(node, operator, data, stored, affine, *residuals)

    def _weights_node(self, weight: Value) -> None:
        grid, name = weight.grid, weight.name.removesuffix("_folded")
        assert grid is not None
        codes, coding = grid.encode(np.asarray(weight.constant)), coding_of(grid)
        codes = codes.swapaxes(0, grid.axis or 0)  # The operator has a scale per slice of axis 0.
        scale = np.broadcast_to(grid.spacing / coding.levels.step, len(codes)).astype(np.float32)
        unpacked = self.graph.add(CUSTOM, f"{name}_unpacked")
        _become(
            unpacked.producer,
            PackedWeightsProp(version=VERSION, coding=coding, shape=codes.shape),
            self._store_weights(name, pack_flat(codes, coding.bits)),
            self.graph.add_parameter(f"{name}_scale", scale),
        )
        if grid.axis:
            unpacked = self.graph.add("SwapAxis", f"{name}_swapped", unpacked, dim2=grid.axis)
        if weight.dtype != "float32":
            unpacked = self.graph.add("Cast", f"{name}_cast", unpacked, dtype=weight.dtype)
        self.graph.replace(weight, unpacked.typed_like(weight))

    def _form(self, value: Value) -> str:
        return self.forms.get(value, CHANNELS_FIRST)

    def _read_as(self, value: Value, form: str) -> Value:
        if self._form(value) == form or (rank := len(value.shape)) == 2:
            return value
        if value not in self._transposed:
            axes = (
                (*range(2, rank), 1) if form == CHANNELS_LAST else (rank - 1, *range(1, rank - 1))
            )
            moved = self.graph.add("transpose", f"{value.name}_{form}", value, axes=(0, *axes))
            self._transposed[value] = moved.typed_like(value)
        return self._transposed[value]

    def _store_affine(self, stem: str, scale: Array, bias: Array, channels: int) -> Value:
        affine = np.stack([np.broadcast_to(each, channels) for each in (scale, bias)])
        return self.graph.add_parameter(f"{stem}_affine", affine.astype(np.float32))

    def _store_weights(self, stem: str, array: Array) -> Value:
        """A layer that is used twice is stored once."""
        key = array.dtype.name, array.tobytes()
        if key not in self._weights:
            self._weights[key] = self.graph.add_parameter(f"{stem}_packed_weight", array)
        return self._weights[key]


def _settings(packed: PackedNode, layer: Layer) -> dict[str, Any]:
    given, (filters, channels) = layer.node.settings, layer.linear.weight.shape[:2]
    windows = {k: v for k, v in given.items() if k in ("kernel", "stride", "dilate", "pad")}
    if (pad := packed.pad) and (coding := packed.data_coding):
        level = round((pad.value or 0) * coding.gain / coding.step)
        windows.update(pad=pad.widths, padding_level=level)
    bounds = layer.clip.low, layer.clip.high
    return {
        "version": VERSION,
        "channels": channels * given.get("num_group", 1),
        "filters": filters,
        "groups": given.get("num_group", 1),
        **windows,
        "weight_coding": None,
        "data_coding": packed.data_coding,
        **{key: bound for key, bound in zip(("low", "high"), bounds) if math.isfinite(bound)},
        **(_pooling(layer.pool) if layer.pool else {}),
        "output_coding": packed.output_coding,
    }


def _pooling(pool: Pool) -> dict[str, Any]:
    window = {"pool_kernel": pool.kernel, "pool_stride": pool.stride, "pool_pad": pool.pad}
    return {**window, "pool_ceil": pool.rounds_up}


def _become(node: Node, operator: Operator, *inputs: Value) -> None:
    node.become(CUSTOM, *inputs, op_type=operator.op_type, **operator.attributes())


def _recode_as_codes(value: Value, coding: Coding) -> None:
    levels = np.array(coding.levels, np.float32) * np.float32(coding.step) / np.float32(coding.gain)
    thresholds = (levels[1:] + levels[:-1]) / 2
    value.recode(lambda x: np.searchsorted(thresholds, x).astype(np.uint8), levels.__getitem__)
