"""Finds the quantizers of a graph, and the layers whose weights they quantize."""

from __future__ import annotations

from dataclasses import dataclass

from mxops._core import Array, Operator
from mxops.export.attributes import attributes_of
from mxops.export.folding import constant_nodes, constant_values
from mxops.export.graph import CUSTOM, Entry, Graph, Node, operator_of
from mxops.export.model import Model
from mxops.ops.debug import DebugProp
from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeActivationProp,
    QuantizeGradientProp,
    QuantizeWeightProp,
    SignProp,
)

import numpy as np

MAX_BITS = 8
LAYERS = ("Convolution", "Deconvolution", "FullyConnected")
IDENTITIES = ("_copy", "BlockGrad", "_identity_with_attr_like_rhs")
FAKE_QUANTIZE = "mxops_fake_quantize"


@dataclass(frozen=True)
class Levels:
    """``value = scale * (code - zero)``, for the codes from 0 to ``2**bits - 1``."""

    bits: int
    scale: Array
    """In float64: a scalar, or one for each slice of axis 0."""
    zero: float
    """Whole, or a half."""

    def encode(self, values: Array) -> Array:
        scale = self._scale_for(values)
        codes = np.rint(values / np.where(scale == 0, 1, scale) + self.zero)
        return np.asarray(np.nan_to_num(codes).clip(0, 2**self.bits - 1), np.uint8)

    def decode(self, codes: Array) -> Array:
        return np.asarray(self._scale_for(codes) * (codes.astype(float) - self.zero))

    def _scale_for(self, array: Array) -> Array:
        return self.scale.reshape(self.scale.shape + (1,) * (array.ndim - self.scale.ndim))


@dataclass(frozen=True)
class Quantizer:
    index: int
    operator: Operator
    levels: Levels


@dataclass(frozen=True)
class LowBitLayer:
    index: int
    weight: Quantizer
    codes: Array
    """The weights, as uint8."""
    input: Quantizer | None
    """It has one scale."""
    between: tuple[int, ...]
    """The nodes from the input's quantizer to the layer, all of which keep its levels."""


def find_quantizers(model: Model) -> dict[int, Quantizer]:
    """Those of 8 bits or fewer whose levels are known before the graph runs."""
    graph = model.graph
    constant = constant_nodes(graph, model.params)
    operators = graph.custom_nodes()
    sources = {i: _source_of_scale(graph, i, operator) for i, operator in operators.items()}
    entries = list({entry for entry in sources.values() if entry and entry[0] in constant})
    arrays = dict(zip(entries, constant_values(graph, model.params, entries)))
    quantizers = {}
    for index, operator in operators.items():
        source = sources[index]
        if getattr(operator, "bits", 1) > MAX_BITS or (source and source not in arrays):
            continue
        rank = len(model.values[index, 0].shape)
        levels = _levels(operator, arrays[source].astype(float) if source else np.empty(0), rank)
        if levels and np.isfinite(levels.scale).all():
            quantizers[index] = Quantizer(index, operator, levels)
    return quantizers


def find_layers(model: Model) -> list[LowBitLayer]:
    """In the graph's order. Folding hides the quantizers, so this must come first."""
    graph = model.graph
    quantizers, constant = find_quantizers(model), constant_nodes(graph, model.params)
    weights = {}
    for index, node in enumerate(graph.nodes):
        if node["op"] in LAYERS:
            source, _ = node["inputs"][1]
            while is_identity(graph.nodes[source]):
                source, _ = graph.nodes[source]["inputs"][0]
            if source in quantizers and source in constant:
                weights[index] = quantizers[source]
    arrays = constant_values(graph, model.params, [(each.index, 0) for each in weights.values()])
    layers = []
    for (index, weight), values in zip(weights.items(), arrays):
        if np.isfinite(values).all():
            source, between = origin_of_levels(graph, graph.nodes[index]["inputs"][0])
            data = quantizers.get(source)
            if data is None or data.levels.scale.ndim:
                data, between = None, ()
            layers.append(LowBitLayer(index, weight, weight.levels.encode(values), data, between))
    return layers


def origin_of_levels(graph: Graph, entry: Entry) -> tuple[int, tuple[int, ...]]:
    """The node whose values the entry only picks or moves, and the nodes that do so, in order."""
    index, between = entry[0], []
    while keeps_levels(graph.nodes[index]):
        between.append(index)
        index, _ = graph.nodes[index]["inputs"][0]
    return index, tuple(reversed(between))


def is_identity(node: Node) -> bool:
    """At inference, for its first input."""
    if node["op"] == CUSTOM:
        operator = operator_of(node)
        if isinstance(operator, (QuantizeActivationProp, QuantizeWeightProp)):
            return operator.bits == FULL_PRECISION
        return isinstance(operator, (DebugProp, QuantizeGradientProp))
    if node["op"] == "Dropout":
        return bool(attributes_of(node)["mode"] != "always")
    return node["op"] in IDENTITIES


def keeps_levels(node: Node) -> bool:
    if node["op"] == "Pooling":
        return bool(attributes_of(node)["pool_type"] == "max")
    return node["op"] in ("Flatten", "Reshape") or is_identity(node)


def _source_of_scale(graph: Graph, index: int, operator: Operator) -> Entry | None:
    if operator.op_type == FAKE_QUANTIZE:
        step: Entry = graph.nodes[index]["inputs"][1]
        return step
    return (index, 0) if isinstance(operator, QuantizeWeightProp) and operator.bits == 1 else None


def _levels(operator: Operator, source: Array, rank: int) -> Levels | None:
    if isinstance(operator, SignProp):
        return Levels(1, np.array(2.0), 0.5)
    if isinstance(operator, QuantizeActivationProp):
        return Levels(operator.bits, np.array(1 / operator.steps), 0)
    if isinstance(operator, QuantizeWeightProp):
        if operator.bits > 1:
            return Levels(operator.bits, np.array(2 / operator.steps), operator.steps / 2)
        magnitudes = np.abs(source.reshape(len(source), -1)[:, 0])
        return Levels(1, np.array(2 * magnitudes[... if operator.per == "filter" else 0]), 0.5)
    if operator.op_type != FAKE_QUANTIZE or not (source > 0).all():
        return None
    bits, signed, axis = (getattr(operator, name) for name in ("bits", "signed", "axis"))
    if source.size > 1 and axis % rank != 0:
        return None
    step = source.reshape(-1 if source.size > 1 else ())
    if signed and bits == 1:
        return Levels(1, np.array(2 * step), 0.5)
    return Levels(bits, step, 2 ** (bits - 1) if signed else 0)
