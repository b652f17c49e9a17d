"""Decides which layers run on the packed kernels, and where they hand on codes."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from mxops._graph import Graph, Grid, Node, Value
from mxops._graph.grid import MAX_BITS
from mxops._graph.kinds import RELU, Add, Affine, Clip, Concat, Linear, Pad, Pool, Quantize
from mxops._passes.layers import Layer, find_layers
from mxops.ops.packed import ODD, SIGNED, UNSIGNED, Coding, pooling_stays_inside, sums_fit

FLOAT_INPUT = f"its input is not on one set of levels of up to {MAX_BITS} bits"
MOST_IMAGE_CHANNELS = 4
LEAST_FLOAT_FILTERS = 16


@dataclass(eq=False)
class PackedNode:
    data: Value
    """Before any flattening, padding or quantizer that it does itself."""
    output: Value
    work: Layer | Affine
    """With an `Affine`, it only encodes."""
    data_coding: Coding | None = None
    output_coding: Coding | None = None
    pad: Pad | None = None

    @property
    def inputs(self) -> list[Value]:
        residual = self.work.residual if isinstance(self.work, Layer) else None
        return [self.data, residual] if residual else [self.data]

    @property
    def is_ordinary(self) -> bool:
        """Its channels are on axis 1, unlike those of a dense layer that does not flatten."""
        return not (isinstance(self.work, Layer) and self.work.linear.has_channels_last)


@dataclass
class PackedPlan:
    nodes: list[PackedNode] = field(default_factory=list)
    unpacked: list[Value] = field(default_factory=list)
    """Weights that are stored packed, for a layer that stays MXNet's."""
    fates: list[tuple[str, str]] = field(default_factory=list)
    """A line on each layer."""
    owners: dict[Node, PackedNode] = field(default_factory=dict)

    def add(self, packed: PackedNode, *replaced: Node) -> None:
        self.nodes.append(packed)
        self.owners.update(dict.fromkeys(replaced, packed))

    def all_take(self, value: Value, *, as_codes: bool) -> bool:
        """Whether all readers are packed nodes that can read it."""
        return all(
            owner is not None
            and value in owner.inputs
            and (not as_codes or owner.is_ordinary)
            and (not as_codes or value is not owner.data or owner.data_coding)
            for owner in map(self.owners.get, value.readers)
        )


def coding_of(grid: Grid) -> Coding:
    """The integer levels alone."""
    if grid.is_lopsided:
        return Coding(grid.bits, UNSIGNED, zero=int(grid.zero))
    return Coding(grid.bits, ODD if not grid.holds_zero else SIGNED if grid.zero else UNSIGNED)


def _activation_coding(value: Value) -> Coding | None:
    grid = value.grid
    if not grid or grid.axis is not None or value.dtype != "float32" or value.constant is not None:
        return None
    coding = coding_of(grid)
    if coding.is_odd and coding.bits > 1:
        return None
    return replace(coding, step=float(grid.step) / coding.levels.step, gain=grid.gain)


def _quantizer_coding(node: Node) -> Coding | None:
    """The kernels apply such a quantizer with the very same arithmetic."""
    return _activation_coding(node.output) if Quantize.of(node) else None


def can_pool(pool: Pool | None) -> bool:
    return (
        pool is not None
        and pool.kind == "max"
        and len(pool.kernel) <= 2
        and pooling_stays_inside(pool.kernel, pool.stride, pool.pad, pool.rounds_up)
    )


def plan_nodes(graph: Graph) -> PackedPlan:
    def accepts(layer: Layer, kind: object) -> bool:
        return _runs_packed(layer) and (not isinstance(kind, Pool) or can_pool(kind))

    plan, layers = PackedPlan(), {layer.node: layer for layer in find_layers(graph, accepts)}
    for node in graph:
        grid = node.inputs[1].grid if node.op == "Embedding" else None
        if grid and not grid.is_lopsided and node.inputs[1].is_variable:
            plan.fates.append((node.name, f"float, from a packed {grid.bits}-bit table"))
            plan.unpacked.append(node.inputs[1])
    if not any(layer.is_low_bit for layer in layers.values()):
        return plan
    for node in filter(Linear.of, graph):
        layer = layers.get(node)
        plan.fates.append((node.name, _fate(layer)))
        if layer and _runs_packed(layer):
            _add_layer(plan, layer)
        elif layer and layer.is_low_bit:
            plan.unpacked.append(layer.linear.weight)
    for packed in plan.nodes:
        reader = packed.output.sole_reader
        coding = reader and packed.is_ordinary and _quantizer_coding(reader)
        if reader and coding and plan.all_take(reader.output, as_codes=True):
            packed.output, packed.output_coding, plan.owners[reader] = reader.output, coding, packed
    for node in graph:
        if node not in plan.owners and (coding := _quantizer_coding(node)):
            _place_quantizer(plan, node, coding)
    return plan


def _obstacle(layer: Layer) -> str:
    linear, settings = layer.linear, layer.node.settings
    if linear.is_transposed:
        return "there is no kernel for transposed convolutions"
    if (dtype := layer.node.output.dtype) != "float32":
        return f"it computes in {dtype}"
    if not linear.is_dense and (linear.has_channels_last or len(settings["kernel"]) > 2):
        return "the kernels take 1-D and 2-D convolutions, channels first"
    if layer.bias is None:
        return "its bias is computed from the input"
    coding, (filters, *each_filter) = _activation_coding(linear.data), linear.weight.shape
    if coding is None:
        is_depthwise = each_filter[0] == 1 < settings.get("num_group", 1) == filters
        return f"it is depthwise, and {FLOAT_INPUT}" if is_depthwise else ""
    grid = linear.weight.grid
    fits = grid is None or sums_fit(math.prod(each_filter), coding_of(grid), coding)
    return "" if fits else "its sums could exceed 32 bits"


def _runs_packed(layer: Layer) -> bool:
    """So does a float convolution of an image, to hand its output on in our layout."""
    filters, channels = layer.linear.weight.shape[:2]
    is_first = layer.node.settings.get("num_group") == 1 and channels <= MOST_IMAGE_CHANNELS
    is_wanted = layer.is_low_bit or (is_first and filters >= LEAST_FLOAT_FILTERS)
    return is_wanted and not _obstacle(layer)


def _fate(layer: Layer | None) -> str:
    if not layer or not layer.is_low_bit or not (grid := layer.linear.weight.grid):
        return f"float: it has no quantizer of weights of up to {MAX_BITS} bits"
    obstacle, coding = _obstacle(layer), _activation_coding(layer.linear.data)
    if coding and not obstacle:
        return f"packed, W{grid.bits}A{coding.bits}"
    return f"float, from packed {grid.bits}-bit weights: {obstacle or FLOAT_INPUT}"


def _add_layer(plan: PackedPlan, layer: Layer) -> None:
    """It takes over a Flatten before it, or a Pad with a level."""
    data, settings = layer.linear.data, layer.node.settings
    packed = PackedNode(data, layer.output, layer)
    packed.data_coding = _activation_coding(data) if layer.is_low_bit else None
    pad = Pad.of(data.producer) if packed.data_coding and settings.get("pad") == (0, 0) else None
    is_padded = pad and pad.widths and pad.value is not None
    is_flattened = data.producer.op == "Flatten" and settings.get("flatten")
    if data.sole_reader and (is_padded or is_flattened):
        packed.data, packed.pad, plan.owners[data.producer] = data.producer.inputs[0], pad, packed
    plan.add(packed, layer.node, *layer.absorbed)


def _place_quantizer(plan: PackedPlan, node: Node, coding: Coding) -> None:
    """It joins a BatchNorm between packed nodes, or else each layer applies it to its input."""
    value, chain = node.output, [node]
    if not plan.all_take(value, as_codes=False):
        return
    if coding.levels[0] == 0 and Clip.of(node.inputs[0].producer) == RELU:
        chain.append(node.inputs[0].producer)
    chain.append(chain[-1].inputs[0].producer)
    affine = Affine.of(chain[-1])
    if affine and all(each.output.sole_reader and each not in plan.owners for each in chain[1:]):
        source = affine.data.producer
        keeps_layout = Concat.of(source) or Add.of(source) or source.op == "Pooling"
        if (source in plan.owners or keeps_layout) and plan.all_take(value, as_codes=True):
            plan.add(PackedNode(affine.data, value, affine, output_coding=coding), *chain)
            return
    readers = [plan.owners[reader] for reader in value.readers]
    if all(each.data_coding and value not in each.inputs[1:] for each in readers):
        plan.owners[node] = readers[0]
        for each in readers:
            each.data = node.inputs[0]
