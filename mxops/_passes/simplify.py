"""Fewer nodes, or less work for them, with the very same values."""

from __future__ import annotations

from mxops._core import Array, Shape
from mxops._graph import Graph, Node, Value
from mxops._graph.kinds import Linear, Pad, Quantize, is_identity, is_max_pooling

import numpy as np


def drop_identities(graph: Graph) -> None:
    for node in graph:
        # An argument that only this reads would go with it.
        holds_others = any(len(value.readers) == 1 for value in node.inputs[1:])
        if is_identity(node) and not node.output.is_output and not holds_others:
            graph.replace(node.output, node.inputs[0])


def pool_first(graph: Graph) -> None:
    """Fewer values to round. A quantizer never puts a larger value on a lower level."""
    for node in graph:
        if is_max_pooling(node) and (quantizer := _own_quantizer(node.inputs[0])):
            data, *step = quantizer.inputs
            pooled = graph.add_twin(node, f"{node.name}_unquantized")
            pooled.producer.rewire([data])
            node.become(quantizer.op, pooled, *step, **quantizer.attributes)


def fold_padding(graph: Graph) -> None:
    """Zeros around the input of a convolution become its padding, also through its quantizer."""
    for node in graph:
        linear = Linear.of(node)
        if not linear or linear.is_dense or linear.is_transposed or linear.has_channels_last:
            continue
        if min(max(node.settings["stride"]), max(node.settings["dilate"])) > 1:
            continue  # oneDNN can get the padding of such a one wrong.
        quantizer = Quantize.of(linear.data.producer)
        can_pass = quantizer and quantizer.keeps_zero and quantizer.treats_pixels_alike
        is_passed = can_pass and linear.data.sole_reader
        reader = linear.data.producer if is_passed else node
        padding = reader.inputs[0].producer
        pad = Pad.of(padding)
        if pad and pad.widths and pad.value == 0 and linear.data.constant is None:
            reader.rewire([*padding.inputs, *reader.inputs[1:]])
            node.set(pad=tuple(map(sum, zip(node.settings["pad"], pad.widths))))
            if is_passed:
                lose_border(linear.data.typed_like(padding.inputs[0]), pad.widths)


def _own_quantizer(value: Value) -> Node | None:
    """The pointwise one that makes the value, for a single reader."""
    quantizer = Quantize.of(value.producer)
    return value.producer if quantizer and quantizer.is_pointwise and value.sole_reader else None


def lose_border(value: Value, widths: Shape) -> None:
    def crop(array: Array) -> Array:
        return array[(..., *(slice(width, -width or None) for width in widths))]

    value.recode(crop, lambda array: np.pad(array, [(n, n) for n in (0, 0, *widths)]))
