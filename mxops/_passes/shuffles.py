"""Finds shuffles among reshapings and transpositions, by what those do to numbers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from mxops._core import UNKNOWN, Array
from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.kinds import RESHAPES, TRANSPOSES
from mxops._graph.running import evaluate
from mxops._graph.sizes import Probe
from mxops.ops.pixel_shuffle import PixelShuffleProp

import numpy as np

MOVES = RESHAPES | TRANSPOSES
ODD_BATCH, ODD_IMAGE = 3, (5, 7)
"""At which a chain shows that it holds no size of its own."""


@dataclass(frozen=True)
class _Chain:
    data: Value
    last: Node
    factors: tuple[int, ...]
    """By which it enlarges an image."""
    copy: Graph
    numbered: Array

    def result(self) -> Array:
        return evaluate(self.copy, {"numbered": self.numbered})[0]


def find_pixel_shuffles(graph: Graph) -> None:
    for chain in _chains(graph):
        if chain.factors == (1, 1):
            continue
        found, copy = chain.result(), chain.copy
        for order in ("CRD", "DCR"):
            given = {"op_type": PixelShuffleProp.op_type, "factor": chain.factors, "order": order}
            copy.outputs[0].producer.become(CUSTOM, copy.variables()["numbered"], **given)
            if np.array_equal(found, chain.result()):
                chain.last.become(CUSTOM, chain.data, **given)
                break


def find_channel_shuffles(graph: Graph) -> None:
    for chain in _chains(graph):
        if chain.factors != (1, 1):
            continue
        found = chain.result()
        channels = found[0, :, 0, 0].astype(np.int32) // math.prod(ODD_IMAGE)
        is_alike = found.shape == chain.numbered.shape
        if is_alike and np.array_equal(found, chain.numbered.take(channels, 1, mode="clip")):
            order = graph.add_parameter(f"{chain.last.name}_order", channels)
            chain.last.become("take", chain.data, order, axis=1)


def _chains(graph: Graph) -> Iterator[_Chain]:
    """From one image to another, by way of more axes."""
    for node in graph:
        if node.op not in RESHAPES or len(node.output.shape) != 4:
            continue
        data = node.inputs[0]
        while len(data.shape) > 4 and data.sole_reader and data.producer.op in MOVES:
            data = data.producer.inputs[0]
        if data is node.inputs[0] or len(data.shape) != 4 or data.shape[1] == UNKNOWN:
            continue
        sizes = zip(node.output.shapes[0][2:], data.shapes[0][2:])
        factors = tuple(after // before for after, before in sizes)
        if not min(factors) or data.shape[1] % math.prod(factors) or data.dtype != "float32":
            continue
        shape = ODD_BATCH, data.shape[1], *ODD_IMAGE
        copy = graph.copy([node.output], {data: "numbered"})
        if Probe(copy).fitting([{"numbered": shape}]):
            numbered = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
            yield _Chain(data, node, factors, copy, numbered)
