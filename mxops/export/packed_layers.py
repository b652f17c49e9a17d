"""Decides which layers run on the packed kernels, and reads them as the operator needs them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from mxops._core import UNKNOWN, Array
from mxops.export.attributes import attributes_of
from mxops.export.folding import constant_nodes, constant_values
from mxops.export.graph import Entry
from mxops.export.low_bit import Levels, LowBitLayer, Quantizer, origin_of_levels
from mxops.export.model import Model
from mxops.ops.packed import MAX_BITS, ODD, SIGNED, UNSIGNED, Coding, sums_fit
from mxops.ops.quantize import QuantizeActivationProp

import numpy as np

FLOAT_INPUT = f"its input is not on one set of levels of up to {MAX_BITS} bits"
MOST_IMAGE_CHANNELS = 4
LEAST_FLOAT_FILTERS = 16


class UnpackableError(Exception):
    """Says why a layer stays in float."""


@dataclasses.dataclass(frozen=True)
class Layer:
    index: int
    data: Entry
    """Before any padding or flattening that the node does itself."""
    prelude: tuple[int, ...]
    """Those nodes."""
    data_coding: Coding | None
    weights: Array
    """Codes, or floats if there is no coding."""
    weight_coding: Coding | None
    scale: Array
    """For each filter, what a unit of its sum is worth."""
    bias: Array
    geometry: Mapping[str, Any]
    """The operator's parameters for its windows."""

    @property
    def is_dense(self) -> bool:
        return "kernel" not in self.geometry


def coding_of(levels: Levels) -> tuple[Coding, Array]:
    """The integer levels, and what one is worth."""
    if levels.zero % 1:
        return Coding(levels.bits, ODD), levels.scale / 2
    return Coding(levels.bits, SIGNED if levels.zero else UNSIGNED), levels.scale


def activation_codings(model: Model, quantizers: Mapping[int, Quantizer]) -> dict[int, Coding]:
    """Those of the quantizers that the kernels can apply with the very same arithmetic."""
    constant, codings = constant_nodes(model.graph, model.params), {}
    for index, each in quantizers.items():
        coding, step = coding_of(each.levels)
        is_single = model.values[index, 0].dtype == "float32"
        if index in constant or step.ndim or not is_single or (coding.is_odd and coding.bits > 1):
            continue
        if isinstance(each.operator, QuantizeActivationProp):
            codings[index] = dataclasses.replace(coding, gain=each.operator.steps)
        else:
            codings[index] = dataclasses.replace(coding, step=float(step))
    return codings


class LayerReader:
    def __init__(self, model: Model, codings: Mapping[int, Coding]) -> None:
        self.model, self.codings, self.nodes = model, codings, model.graph.nodes
        self.readers = model.graph.readers()
        self.constant = constant_nodes(model.graph, model.params)

    def low_bit(self, found: LowBitLayer) -> Layer:
        geometry = self._geometry(found.index)
        data, prelude = self._prelude(found.index, geometry)
        data_coding = self._coding_at(data)
        coding, scale = coding_of(found.weight.levels)
        filters, channels = found.codes.shape[:2]
        if data_coding is None:
            if channels == 1 < geometry["groups"] == filters:
                raise UnpackableError(f"it is depthwise, and {FLOAT_INPUT}")
        elif sums_fit(found.codes[0].size, coding, data_coding):
            scale = scale * data_coding.step / data_coding.gain
        else:
            raise UnpackableError("its sums could exceed 32 bits")
        scale = np.broadcast_to(scale, filters)
        bias = self._bias(found.index, filters)
        return Layer(
            found.index, data, prelude, data_coding, found.codes, coding, scale, bias, geometry
        )

    def first_convolution(self, index: int) -> Layer:
        """One in float on an image. Our kernel hands its output on without a change of layout."""
        node = self.nodes[index]
        if node["op"] != "Convolution" or node["inputs"][1][0] not in self.constant:
            raise UnpackableError
        filters, channels = self.model.values[node["inputs"][1]].example_shape[:2]
        geometry = self._geometry(index)
        if (
            channels > MOST_IMAGE_CHANNELS
            or filters < LEAST_FLOAT_FILTERS
            or geometry["groups"] > 1
        ):
            raise UnpackableError
        (weights,) = constant_values(self.model.graph, self.model.params, node["inputs"][1:2])
        scale, bias = np.ones(filters), self._bias(index, filters)
        return Layer(index, node["inputs"][0], (), None, weights, None, scale, bias, geometry)

    def _geometry(self, index: int) -> dict[str, Any]:
        node = self.nodes[index]
        attributes = attributes_of(node)
        if node["op"] == "Deconvolution":
            raise UnpackableError("there is no kernel for transposed convolutions")
        if (dtype := self.model.values[index, 0].dtype) != "float32":
            raise UnpackableError(f"it computes in {dtype}")
        if node["op"] == "FullyConnected":
            return {"groups": 1}
        if attributes["layout"] not in (None, "NCW", "NCHW") or len(attributes["kernel"]) > 2:
            raise UnpackableError("the kernels take 1-D and 2-D convolutions, channels first")
        windows = {key: attributes[key] for key in ("kernel", "stride", "dilate", "pad")}
        return {**windows, "groups": attributes["num_group"]}

    def _bias(self, index: int, filters: int) -> Array:
        entries = self.nodes[index]["inputs"][2:]
        if not all(source in self.constant for source, _ in entries):
            raise UnpackableError("its bias is computed from the input")
        found = constant_values(self.model.graph, self.model.params, entries)
        return found[0].astype(float).reshape(filters) if found else np.zeros(filters)

    def _prelude(self, index: int, geometry: dict[str, Any]) -> tuple[Entry, tuple[int, ...]]:
        """Takes over a Flatten, or a Pad with a level, which then goes into `geometry`."""
        data: Entry = self.nodes[index]["inputs"][0]
        before = self.nodes[data[0]]
        if self.readers[data] != [index]:
            return data, ()
        if before["op"] == "Flatten" and attributes_of(self.nodes[index]).get("flatten"):
            return before["inputs"][0], (data[0],)
        if before["op"] == "Pad" and geometry.get("pad") == (0, 0):
            widths = attributes_of(before)["pad_width"]
            level = self._padding_level(data[0])
            if level is not None and widths[::2] == widths[1::2]:
                geometry.update(pad=widths[4::2], padding_level=level)
                return before["inputs"][0], (data[0],)
        return data, ()

    def _padding_level(self, index: int) -> int | None:
        attributes = attributes_of(self.nodes[index])
        coding = self._coding_at(self.nodes[index]["inputs"][0])
        if coding is None or attributes["mode"] != "constant":
            return None
        level = attributes["constant_value"] * coding.gain / coding.step
        return int(level) if level == 0 or level in coding.levels else None

    def _coding_at(self, entry: Entry) -> Coding | None:
        """A quantizer that leaves the entry's values as they are."""
        index, _ = origin_of_levels(self.model.graph, entry)
        node = self.nodes[index]
        if node["op"] == "Concat":
            codings = set(map(self._coding_at, node["inputs"]))
            return codings.pop() if len(codings) == 1 else None
        if node["op"] in ("Pad", "expand_dims", "squeeze"):
            coding = self._coding_at(node["inputs"][0])
            if coding and node["op"] == "Pad" and attributes_of(node)["mode"] == "constant":
                return coding if self._padding_level(index) in coding.levels else None
            return coding
        if node["op"] == "Pooling":
            return self._coding_of_average(index)
        return self.codings.get(index)

    def _coding_of_average(self, index: int) -> Coding | None:
        """The mean of n values lies on levels that are n times finer."""
        source = self.nodes[index]["inputs"][0]
        attributes, coding = attributes_of(self.nodes[index]), self._coding_at(source)
        window = attributes["kernel"]
        if attributes["global_pool"]:
            window = self.model.values[source].shape[2:]
        elif attributes["pooling_convention"] != "valid" or (
            any(attributes["pad"]) and attributes["count_include_pad"] is False
        ):
            return None
        is_plain = attributes["pool_type"] == "avg" and attributes["layout"] in (
            None,
            "NCW",
            "NCHW",
        )
        if coding is None or not is_plain or UNKNOWN in window:
            return None
        count = math.prod(window)
        least, most = count * coding.levels[0], count * coding.levels[-1]
        bits = max(most, -least - 1).bit_length() + (least < 0)
        if bits > MAX_BITS:
            return None
        return Coding(bits, SIGNED if least < 0 else UNSIGNED, coding.step, coding.gain * count)
