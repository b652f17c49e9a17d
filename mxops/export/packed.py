"""Export to a graph whose low-bit layers run on integer kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mxops.export.folding import fold_constants
from mxops.export.fusion import guard_fusions
from mxops.export.graph import OUTSIDE, VARIABLE, Entry, Graph, Node, make_variable
from mxops.export.low_bit import LAYERS, LowBitLayer, find_layers, find_quantizers, is_identity
from mxops.export.model import Model
from mxops.export.mxnet_export import MXNetExport
from mxops.export.packed_fusion import fuse
from mxops.export.packed_layers import (
    FLOAT_INPUT,
    Layer,
    LayerReader,
    UnpackableError,
    activation_codings,
)
from mxops.export.packed_layouts import with_channels_last
from mxops.export.packed_nodes import NodeWriter
from mxops.export.sizes import Axes
from mxops.export.verification import verify as verify_export
from mxops.ops.packed import MAX_BITS, Coding

import mxnet as mx


def to_packed(
    sym: mx.sym.Symbol,
    params: Any,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Axes | None = None,
    verify: bool = True,
) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """Returns a graph for inference on the CPU, with integer kernels, and its parameters by name.

    Low-bit weights are stored at their bit width. The graph loads wherever mxops is imported, and
    takes any batch size. Raises ValueError if it differs from `sym` by more than rounding.
    """
    model = Model.of(sym, params, input_shapes, dtypes, dynamic_axes)
    export = export_packed(model)
    if verify:
        verify_export(model, export)
    return export.symbol(), dict(export.params)


def export_packed(model: Model) -> MXNetExport:
    model = _without_identities(model)
    model = _with_shared_quantizers(model, activation_codings(model, find_quantizers(model)))
    codings = activation_codings(model, find_quantizers(model))
    layers, in_float, fates = _sort_layers(model, codings)
    fused = fuse(model, layers, codings)
    writer = NodeWriter(model, fused, with_channels_last(model, fused, codings), in_float)
    # The packed parameters are left out of this, or their weights would be unpacked for good.
    graph, params = fold_constants(writer.write(), model.params)
    params.update(
        (name, writer.params[name]) for name in graph.variables() if name in writer.params
    )
    return MXNetExport(guard_fusions(graph), params, writer.codecs(), fates)


def _without_identities(model: Model) -> Model:
    """One of them may be all that gives a weight its shape, so parameters now state theirs."""
    readers = model.graph.readers()

    def skip(copy: Graph, index: int, node: Node) -> Entry | None:
        if node["op"] == VARIABLE and node["name"] in model.params:
            node["attrs"].update(make_variable(node["name"], model.params[node["name"]])["attrs"])
        is_needed = not is_identity(node) or OUTSIDE in readers[index, 0] or readers[index, 1]
        return None if is_needed else node["inputs"][0]

    return model.replace(model.graph.rewrite(skip).pruned())


def _with_shared_quantizers(model: Model, codings: Mapping[int, Coding]) -> Model:
    """Layers that quantize one value alike can then read the same codes."""
    readers = model.graph.readers()
    first: dict[tuple[Entry, Coding], Entry] = {}

    def share(copy: Graph, index: int, node: Node) -> Entry | None:
        if index not in codings or OUTSIDE in readers[index, 0]:
            return None
        key = node["inputs"][0], codings[index]
        if key not in first:
            first[key] = copy.add(node)
        return first[key]

    return model.replace(model.graph.rewrite(share).pruned())


def _sort_layers(
    model: Model, codings: Mapping[int, Coding]
) -> tuple[list[Layer], list[LowBitLayer], list[str]]:
    """Those for our kernels, those that only have their weights packed, and a line on each."""
    reader, low_bit = LayerReader(model, codings), {each.index: each for each in find_layers(model)}
    layers, in_float, fates = [], [], {}
    for index, node in enumerate(model.graph.nodes):
        if index in low_bit:
            bits = low_bit[index].weight.levels.bits
            from_packed = f"float, from packed {bits}-bit weights"
            try:
                layers.append(reader.low_bit(low_bit[index]))
            except UnpackableError as reason:
                in_float.append(low_bit[index])
                fates[node["name"]] = f"{from_packed}: {reason}"
            else:
                data = layers[-1].data_coding
                fates[node["name"]] = (
                    f"packed, W{bits}A{data.bits}" if data else f"{from_packed}: {FLOAT_INPUT}"
                )
        elif node["op"] in LAYERS:
            fates[node["name"]] = f"float: it has no quantizer of weights of up to {MAX_BITS} bits"
    for index in range(len(model.graph.nodes)) if layers else ():
        with suppress(UnpackableError):
            if index not in low_bit:
                layers.append(reader.first_convolution(index))
    layers.sort(key=lambda layer: layer.index)
    width = max(map(len, fates), default=0)
    return layers, in_float, [f"{name:{width}}  {fate}" for name, fate in fates.items()]
