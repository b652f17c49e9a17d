"""Moves a gain up to the layer before it, which can then absorb it."""

from __future__ import annotations

from mxops._graph import Graph, Node
from mxops._graph.kinds import RELU, Affine, Clip, Linear, Pad, is_max_pooling
from mxops._passes.simplify import lose_border


def hoist_gains(graph: Graph) -> None:
    """With no such layer, or a negative gain, it only passes padding, for the next to absorb."""
    for node in graph:
        affine = Affine.of(node)
        if not affine or affine.shift.any():
            continue
        passed, value = [], affine.data
        while value.sole_reader and _passes_gains(value.producer):
            passed.append(value.producer)
            value = value.producer.inputs[0]
        absorbs = value.sole_reader and (Linear.of(value.producer) or Affine.of(value.producer))
        if not absorbs or not (affine.gain > 0).all():
            passed = [each for each in passed[:1] if Pad.of(each)]
        gain = node
        for source in passed:
            data, *others = source.inputs
            inputs = (data if each is source.output else each for each in gain.inputs)
            earlier = graph.add(gain.op, f"{node.name}_early", *inputs, **gain.attributes)
            gain.become(source.op, earlier.typed_like(data), *others, **source.attributes)
            if (pad := Pad.of(source)) and pad.widths and pad.value == 0:
                earlier.origin = gain.output.origin  # The padding may go into the next layer.
                lose_border(earlier, pad.widths)
            gain = earlier.producer


def _passes_gains(node: Node) -> bool:
    if node.op == "LeakyReLU":
        return node.settings["act_type"] in ("leaky", "prelu")
    if pad := Pad.of(node):
        return not pad.value
    return Clip.of(node) == RELU or is_max_pooling(node)
