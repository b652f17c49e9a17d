"""Moves constant factors out of a graph of stock operators, and into its layers' parameters.

A quantizer divides by its step, rounds, and multiplies again, and MXNet takes as long over each of
those as over a small layer. Where the values on both sides count in steps, the rounding is all that
is left. So a value gets a gain: the new graph computes the original's value times that.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Container
from typing import Any

from mxops.export.attributes import attributes_of
from mxops.export.folding import fold_constants
from mxops.export.graph import Entry, Graph, Node, make_node
from mxops.export.low_bit import LAYERS, keeps_levels
from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.result import Codec

POWERS = {"_mul_scalar": 1, "_div_scalar": -1, "broadcast_mul": 1, "broadcast_div": -1}
PROPORTIONAL = ("relu", "Pooling", "Concat", "elemwise_add")
"""They take inputs of any one gain, and pass it on."""
BOUNDS = ("a_min", "a_max")
LARGEST_GAIN = 2.0**24
"""So that no value or parameter comes near the ends of float32."""


def rescale(model: Model, original_names: Container[str]) -> MXNetExport:
    """The model is folded, and so is the result. Its codecs state the gains."""
    # One size is enough here, and lowering has already checked the others.
    return _Rescaling(dataclasses.replace(model, dynamic_axes={}), original_names).run()


class _Rescaling:
    def __init__(self, model: Model, original_names: Container[str]) -> None:
        self.model, self.graph, self.original_names = model, model.graph, original_names
        self.names, self.readers = self.graph.names(), self.graph.readers()
        found = {index: self._factor(index) for index in range(len(self.graph.nodes))}
        self.factors = {index: factor for index, factor in found.items() if factor}
        self.gains = self._choose_gains()

    def run(self) -> MXNetExport:
        graph, params = fold_constants(self.graph.rewrite(self._rebuild), self.model.params)
        codecs = {self.graph.nodes[i]["name"]: _codec(gain) for (i, _), gain in self.gains.items()}
        return MXNetExport(graph, params, codecs)

    def _parameter(self, entry: Entry) -> Any:
        return self.model.params.get(self.graph.nodes[entry[0]]["name"])

    def _factor(self, index: int) -> float | None:
        """By what the node multiplies its first input, if that is all that it does."""
        node, value = self.graph.nodes[index], self.model.values.get((index, 0))
        if node["op"] not in POWERS or value is None or value.dtype not in ("float32", "float64"):
            return None
        if node["op"].endswith("scalar"):
            number = attributes_of(node)["scalar"]
        else:
            source, array = node["inputs"][0], self._parameter(node["inputs"][1])
            if array is None or array.size != 1 or self.model.values.get(source) != value:
                return None
            number = array.asnumpy().item()
        is_moderate = 1 / LARGEST_GAIN <= number <= LARGEST_GAIN
        return float(number ** POWERS[node["op"]]) if is_moderate else None

    def _takes_any_gains(self, index: int) -> bool:
        """Whether the node can make up for gains of its first input and of its output."""
        node = self.graph.nodes[index]
        if node["op"] not in (*LAYERS, "BatchNorm"):
            return index in self.factors
        # Shared parameters would be stored once for each use.
        return not attributes_of(node).get("output_mean_var") and all(
            self._parameter(entry) is not None and self.readers[entry] == [index]
            for entry in node["inputs"][1:]
        )

    def _choose_gains(self) -> dict[Entry, float]:
        """Those other than 1. Each cancels a factor whose other side has to stay as it is."""
        links: dict[Entry, list[Entry]] = defaultdict(list)
        needed_as_is = [*self.graph.heads, *(entry for entry in self.graph.entries() if entry[1])]
        for index, node in enumerate(self.graph.nodes):
            passed = _passed_on(node)
            for entry in passed:
                links[entry].append((index, 0))
                links[index, 0].append(entry)
            if passed or self._takes_any_gains(index):
                needed_as_is += node["inputs"][len(passed) or 1 :]
            else:
                needed_as_is += [*node["inputs"], (index, 0)]

        gains: dict[Entry, float] = {}

        def spread(gain: float, *entries: Entry) -> None:
            waiting = list(entries)
            while waiting:
                if (entry := waiting.pop()) not in gains:
                    gains[entry] = gain
                    waiting += links[entry]

        spread(1, *needed_as_is)
        fixed = set(gains)
        for index, factor in self.factors.items():
            source = self.graph.nodes[index]["inputs"][0]
            if (index, 0) in fixed:
                spread(factor, source)
            elif source in fixed:
                spread(1 / factor, (index, 0))
        return {entry: gain for entry, gain in gains.items() if gain != 1}

    def _rebuild(self, copy: Graph, index: int, node: Node) -> Entry | None:
        if not node["inputs"]:
            return None
        before = self.gains.get(self.graph.nodes[index]["inputs"][0], 1)
        after = self.gains.get((index, 0), 1)
        if before == after == 1:
            return None
        if index in self.factors:
            return self._what_is_left(copy, index, node, self.factors[index] * after / before)
        if node["op"] == "clip":
            bounds = attributes_of(node)
            node["attrs"].update((key, repr(bounds[key] * after)) for key in BOUNDS)
        elif node["op"] in LAYERS:
            self._multiply_parameters(copy, node, after / before, after)
        elif node["op"] == "BatchNorm":
            if attributes_of(node)["fix_gamma"]:
                name = self.names.new(f"{node['name']}_unit_gamma")
                node["inputs"][1] = copy.add(make_node("ones_like", name, node["inputs"][1:2]))
                node["attrs"]["fix_gamma"] = "False"
            self._multiply_parameters(copy, node, after / before, after, before)
        return None

    def _multiply_parameters(self, copy: Graph, node: Node, *factors: float) -> None:
        for place, (entry, factor) in enumerate(zip(node["inputs"][1:], factors), 1):
            if factor != 1:
                name = self.names.new(f"{copy.nodes[entry[0]]['name']}_rescaled")
                node["inputs"][place] = copy.add(_product(name, entry, factor))

    def _what_is_left(self, copy: Graph, index: int, node: Node, factor: float) -> Entry:
        source: Entry = node["inputs"][0]
        if (index, 0) in self.graph.heads or not math.isclose(factor, 1):
            return copy.add(_product(node["name"], source, factor))
        # The verifier knows a quantizer by the name of its formula's last node.
        if copy.nodes[source[0]]["name"] not in self.original_names:
            copy.nodes[source[0]]["name"] = node["name"]
        return source


def _product(name: str, entry: Entry, factor: float) -> Node:
    return make_node("_mul_scalar", name, [entry], scalar=repr(factor))


def _passed_on(node: Node) -> list[Entry]:
    """The leading inputs whose gain is the output's."""
    inputs: list[Entry] = node["inputs"]
    if node["op"] == "clip":
        sizes = (abs(attributes_of(node)[key]) for key in BOUNDS)
        is_safe = all(size in (0, math.inf) or 1e-20 < size < 1e20 for size in sizes)
        return inputs if is_safe else []
    if node["op"] in PROPORTIONAL or node["attrs"].get("act_type") == "relu":
        return inputs
    return inputs[:1] if keeps_levels(node) else []


def _codec(gain: float) -> Codec:
    return Codec(lambda values: values * gain, lambda values: values / gain)
