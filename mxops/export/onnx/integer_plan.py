"""Decides what ONNX holds and computes as integers.

ONNX Runtime runs a convolution on integers if its input and weights are dequantized codes, and its
output goes to another quantizer with at most a ReLU between. A dense layer needs only the first.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from mxops._core import Array
from mxops.export.attributes import attributes_of
from mxops.export.batch_norm import affine_of
from mxops.export.folding import constant_nodes, constant_values, fold_constants
from mxops.export.graph import OUTSIDE, Entry, Graph, Node, make_variable
from mxops.export.low_bit import (
    LAYERS,
    Levels,
    LowBitLayer,
    find_layers,
    find_quantizers,
    keeps_levels,
    origin_of_levels,
)
from mxops.export.model import Model
from mxops.export.onnx.integer_weights import IntegerWeights
from mxops.export.running import as_ndarray

import numpy as np

BIAS_PRECISION = 0.01
"""An integer convolution rounds its bias. This is the most, in steps of the quantizer after it."""


@dataclass
class IntegerPlan:
    """All by name."""

    weights: dict[str, IntegerWeights] = field(default_factory=dict)
    quantizers: dict[str, Levels] = field(default_factory=dict)
    """The nodes that become QuantizeLinear."""
    carriers: set[str] = field(default_factory=set)
    """The nodes that work on the codes of one."""
    kernels: set[str] = field(default_factory=set)
    """The layers that run on integers."""
    shielded: set[str] = field(default_factory=set)
    """Layers between two quantizers that cannot. ONNX Runtime would round their weights."""
    slack: dict[str, float] = field(default_factory=dict)
    """What the rounding of a bias may do to a node."""
    can_saturate: bool = False
    """Whether one of the convolutions can. As uint8 their weights would lose the speed of VNNI."""


def plan_integers(model: Model) -> tuple[Model, IntegerPlan]:
    """Also folds the model's constants, and each low-bit layer's BatchNorm."""
    return _Planner(model).run()


class _Planner:
    def __init__(self, model: Model) -> None:
        self.model, self.graph, self.plan = model, model.graph, IntegerPlan()
        self.readers, self.names = self.graph.readers(), self.graph.names()
        self.constant = constant_nodes(self.graph, model.params)
        self.params = dict(model.params)
        self.layers = [layer for layer in find_layers(model) if layer.index not in self.constant]
        self.quantizers: dict[int, Levels] = {}

    def run(self) -> tuple[Model, IntegerPlan]:
        nodes = self.graph.nodes
        self._plan_quantizers()
        biases = {layer.index: nodes[layer.index]["inputs"][2:] for layer in self.layers}
        entries = [e for found in biases.values() for e in found if e[0] in self.constant]
        known = dict(zip(entries, constant_values(self.graph, self.params, entries)))
        rebuilt, merged = {}, {}
        for layer in self.layers:
            found = biases[layer.index]
            bias = known.get(found[0]) if found else np.zeros(1)
            last, arrays = self._plan_layer(layer, bias, has_bias=bool(found))
            rebuilt[layer.index] = nodes[last]["name"], arrays
            merged[last] = layer.index

        tables = self._plan_other_weights()

        def rebuild(copy: Graph, index: int, node: Node) -> Entry | None:
            if index in tables:
                return copy.add(tables[index])
            if index in rebuilt:
                node["name"], variables = rebuilt[index]
                node["inputs"][1 : 1 + len(variables)] = map(copy.add, variables)
                node["attrs"]["no_bias"] = str(len(node["inputs"]) == 2)
            return node["inputs"][0] if merged.get(index, index) != index else None

        graph, params = fold_constants(self.graph.rewrite(rebuild), self.params)
        self._shield(graph, params)
        return self.model.replace(graph, params), self.plan

    def _plan_quantizers(self) -> None:
        for layer in self.layers:
            is_float32 = self.model.values[layer.index, 0].dtype == "float32"
            if layer.input and layer.input.levels.zero % 1 == 0 and is_float32:
                self.quantizers[layer.input.index] = layer.input.levels
        for index, node in enumerate(self.graph.nodes):
            if index in self.quantizers:
                self.plan.quantizers[node["name"]] = self.quantizers[index]
            elif origin_of_levels(self.graph, (index, 0))[0] in self.quantizers:
                self.plan.carriers.add(node["name"])

    def _plan_other_weights(self) -> dict[int, Node]:
        """Variables in place of the quantizers that feed no layer, such as an embedding's."""
        loose = self.constant.intersection(self.graph.custom_nodes())
        loose -= {layer.weight.index for layer in self.layers} | {i for i, _ in self.graph.heads}
        found = [q for i, q in find_quantizers(self.model).items() if i in loose] if loose else []
        arrays = constant_values(self.graph, self.params, [(each.index, 0) for each in found])
        variables = {}
        for quantizer, values in zip(found, arrays):
            is_read = not self.constant.issuperset(self.readers[quantizer.index, 0])
            if is_read and values.ndim and np.isfinite(values).all():
                name = self.names.new(f"{self.graph.nodes[quantizer.index]['name']}_weight")
                codes = quantizer.levels.encode(values)
                self.plan.weights[name] = IntegerWeights.of(
                    quantizer.levels, codes, np.ones(len(codes))
                )
                self.params[name] = as_ndarray(values)
                variables[quantizer.index] = make_variable(name, values)
        return variables

    def _plan_layer(
        self, layer: LowBitLayer, bias: Array | None, has_bias: bool
    ) -> tuple[int, list[Node]]:
        """The last node that the layer now stands for, and its new weights and perhaps bias.

        `bias` is None if it is not known before the graph runs.
        """
        op, output = self.graph.nodes[layer.index]["op"], self.model.values[layer.index, 0]
        last, gain = layer.index, np.ones(len(layer.codes))
        has_filters_on_axis_1 = op == "Convolution" or len(output.shape) == 2
        reader = self._sole_reader(layer.index)
        affine = affine_of(self.model, reader) if reader and has_filters_on_axis_1 else None
        if reader and affine and bias is not None and np.isfinite(affine).all():
            last, gain, has_bias = reader, affine[0], True
            bias = bias * gain + affine[1]
        name = self.graph.nodes[last]["name"]

        weights = IntegerWeights.of(layer.weight.levels, layer.codes, gain)
        if layer.input and layer.input.index in self.quantizers and weights.codes.dtype == np.int8:
            if op == "FullyConnected":
                self.plan.kernels.add(name)
            elif op == "Convolution" and bias is not None:
                weights = self._plan_convolution(
                    last, weights, bias, float(layer.input.levels.scale)
                )

        arrays = {self.names.new(f"{name}_weight"): weights.values()}
        self.plan.weights.update(dict.fromkeys(arrays, weights))
        if has_bias and bias is not None:
            arrays[self.names.new(f"{name}_bias")] = bias
        self.params.update(
            (k, as_ndarray(array.astype(output.dtype))) for k, array in arrays.items()
        )
        return last, [make_variable(key, self.params[key]) for key in arrays]

    def _plan_convolution(
        self, last: int, weights: IntegerWeights, bias: Array, input_scale: float
    ) -> IntegerWeights:
        chain = self._chain_to_quantizer(last)
        if not chain or not np.isfinite(bias).all():
            return weights
        refined = weights.refined_for(bias / input_scale)
        slack = float(np.abs(refined.scale * (bias != 0)).max()) * input_scale / 2
        if slack > BIAS_PRECISION * self.quantizers[chain[-1]].scale:
            return weights
        self.plan.kernels.add(self.graph.nodes[last]["name"])
        self.plan.slack.update((self.graph.nodes[index]["name"], slack) for index in chain)
        self.plan.can_saturate |= refined.can_saturate
        return refined

    def _sole_reader(self, index: int) -> int | None:
        readers = self.readers[index, 0]
        return readers[0] if len(readers) == 1 and readers[0] != OUTSIDE else None

    def _chain_to_quantizer(self, index: int) -> list[int]:
        """From the node to a quantizer, through nodes that ONNX Runtime sees through. Or empty."""
        chain, low, high = [index], -np.inf, np.inf
        while chain[-1] not in self.quantizers:
            reader = self._sole_reader(chain[-1])
            if reader is None:
                return []
            node = self.graph.nodes[reader]
            if node["op"] == "clip":
                low, high = attributes_of(node)["a_min"], attributes_of(node)["a_max"]
            elif node["op"] == "relu" or node["attrs"].get("act_type") == "relu":
                low = 0
            elif reader not in self.quantizers and not keeps_levels(node):
                return []
            chain.append(reader)
        least, greatest = self.quantizers[chain[-1]].decode(np.array([0, 255]))
        return chain if low <= least and greatest <= high else []

    def _shield(self, graph: Graph, params: dict[str, object]) -> None:
        constant = constant_nodes(graph, params)
        leads_to_quantizer: set[int] = set()
        for index in reversed(range(len(graph.nodes))):
            node = graph.nodes[index]
            sources = [source for source, _ in node["inputs"] if source not in constant]
            if node["op"] in LAYERS and index in leads_to_quantizer:
                self.plan.shielded.add(node["name"])
            elif node["name"] in self.plan.quantizers or (
                index in leads_to_quantizer and len(sources) == 1
            ):
                leads_to_quantizer.update(sources)
        self.plan.shielded -= self.plan.kernels
