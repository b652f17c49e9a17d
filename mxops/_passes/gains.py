"""Moves a gain up to the layer before it, which can then absorb it."""

from __future__ import annotations

from collections.abc import Sequence

from mxops._core import UNKNOWN, Array
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import (
    RELU,
    Affine,
    Clip,
    Concat,
    Linear,
    Pad,
    PixelShuffle,
    Quantize,
    is_max_pooling,
)
from mxops._passes.simplify import lose_border

import numpy as np


def hoist_gains(graph: Graph) -> None:
    """With no such layer, or a negative gain, it only passes padding, for the next to absorb."""
    for node in graph:
        affine = Affine.of(node)
        if not affine or affine.shift.any():
            continue
        if affine.is_gain and _comes_from_layers(affine.data):
            _hoist(graph, node, affine)
        elif (
            affine.data.sole_reader
            and Pad.of(source := affine.data.producer)
            and _passes_gains(source)
        ):
            _swap(graph, node, source)


def split_signs(graph: Graph) -> None:
    """Negative gains cannot pass an activation, but their magnitudes can."""
    for node in graph:
        affine = Affine.of(node)
        if not affine or affine.is_gain or affine.shift.any() or not affine.gain.all():
            continue
        data = affine.data
        if affine.gain.ndim and _passes_gains(data.producer) and _comes_from_layers(data):
            sized = _times(graph, f"{node.name}_sizes", data, np.abs(affine.gain))
            signed = _times(graph, f"{node.name}_signs", sized, np.sign(affine.gain)).producer
            node.become(signed.op, *signed.inputs)


def scale_before_joining(graph: Graph) -> None:
    """A gain after a concatenation goes to its pieces, so that a quantizer can follow it there."""
    for node in graph:
        affine, reader = Affine.of(node), node.output.sole_reader
        is_rounded = reader and Quantize.of(reader)
        if affine and is_rounded and not affine.shift.any() and _joins_channels(affine.data):
            _share_out(
                graph, node, affine.gain, affine.data.producer, Concat(1).pieces(affine.data)
            )


def _joins_channels(value: Value) -> bool:
    return Concat.of(value.producer) == Concat(1) and UNKNOWN not in value.shape[1:2]


def _share_out(
    graph: Graph, gain: Node, gains: Array, concat: Node, pieces: Sequence[Value]
) -> list[Array]:
    """The gain becomes the concatenation of scaled pieces. Returns each one's share."""
    ends = np.cumsum([piece.shape[1] for piece in pieces])
    shares = np.split(np.broadcast_to(gains, ends[-1]), ends[:-1])
    scaled = [_times(graph, f"{gain.name}_early", *each) for each in zip(pieces, shares)]
    gain.become(concat.op, *scaled, **{**concat.attributes, "num_args": len(scaled)})
    return shares


def _times(graph: Graph, name: str, data: Value, gains: Array) -> Value:
    array = gains.astype(data.dtype).reshape(1, -1, *[1] * (len(data.shape) - 2))
    factors = graph.add_parameter(f"{name}_gains", array)
    return graph.add("broadcast_mul", name, data, factors).typed_like(data)


def _comes_from_layers(value: Value) -> bool:
    source = value.producer
    if not value.sole_reader:
        return False
    if _passes_gains(source):
        return _comes_from_layers(source.inputs[0])
    if _joins_channels(value):
        return all(map(_comes_from_layers, source.inputs))
    return bool(Linear.of(source) or Affine.of(source))


def _hoist(graph: Graph, node: Node, affine: Affine) -> None:
    source, gains = affine.data.producer, affine.gain
    while _passes_gains(source):
        if shuffle := PixelShuffle.of(source):
            node, gains = _unshuffle(graph, node, source, gains, shuffle.order)
        else:
            node = _swap(graph, node, source)
        source = source.inputs[0].producer
    if not Concat.of(source):
        return
    shares = _share_out(graph, node, gains, source, source.inputs)
    for value, share in zip(node.inputs, shares):
        _hoist(graph, value.producer, Affine(value.producer.inputs[0], share, affine.shift))


def _swap(graph: Graph, gain: Node, source: Node) -> Node:
    """Returns the gain in its new place, before the source."""
    data, *others = source.inputs
    inputs = (data if each is source.output else each for each in gain.inputs)
    earlier = graph.add(
        gain.op, f"{gain.name.removesuffix('_early')}_early", *inputs, **gain.attributes
    )
    gain.become(source.op, earlier.typed_like(data), *others, **source.attributes)
    if (pad := Pad.of(source)) and pad.widths and pad.value == 0:
        earlier.origin = gain.output.origin  # The padding may go into the next layer.
        lose_border(earlier, pad.widths)
    return earlier.producer


def _unshuffle(
    graph: Graph, gain: Node, shuffle: Node, gains: Array, order: str
) -> tuple[Node, Array]:
    """Returns the gain before the shuffle, where a channel is one for each pixel of a tile."""
    (data,) = shuffle.inputs
    gains = (np.repeat if order == "CRD" else np.tile)(gains, data.shape[1] // gains.size)
    earlier = _times(graph, f"{gain.name}_unshuffled", data, gains)
    gain.become(shuffle.op, earlier, **shuffle.attributes)
    return earlier.producer, gains


def _passes_gains(node: Node) -> bool:
    if node.op == "LeakyReLU":
        return node.settings["act_type"] in ("leaky", "prelu")
    if pad := Pad.of(node):
        return not pad.value
    return Clip.of(node) == RELU or is_max_pooling(node) or bool(PixelShuffle.of(node))
