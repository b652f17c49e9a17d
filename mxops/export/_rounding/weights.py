"""Rounds a layer's weights again, to as many levels as every processor multiplies exactly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mxops._calibration.filters import Aim, fit_filters, patches_wanted
from mxops._calibration.geometry import Geometry
from mxops._core import Array
from mxops._graph import Graph, Node, Value
from mxops._targets.onnx.paths import layer_input
from mxops._targets.onnx.weights import (
    INT8,
    IntegerWeights,
    bias_of,
    can_saturate,
    safe_code,
    set_weights,
)

import numpy as np

PATCHES = 6000
"""Fewer than `quantize` takes, since only the rounding rests on them."""


class SampledLayer:
    """A layer on integers, with a sample of what its filters meet in the model as it was."""

    def __init__(self, node: Node, batch_count: int) -> None:
        (data, weight, *_), grid = node.inputs, layer_input(node)
        self.node, self.watched = node, (data, node.output)
        self._grid, self._parts, self._counts = grid, list[Array](), list[Array]()
        self.geometry = Geometry.of(node.op, node.settings, weight.shape, data.shapes[0])
        self._wanted = min(PATCHES, patches_wanted(self.geometry)) / batch_count
        self._random = np.random.default_rng(0)

    def see(self, arrays: Mapping[Value, Array]) -> None:
        x, y = (arrays[value] for value in self.watched)
        places, counts = self.geometry.places(np.nan_to_num(y), self._wanted, self._random)
        self._parts.append(self._grid.encode(self.geometry.patches(x, y.shape, places)))
        self._counts.append(counts)

    def patches(self) -> tuple[Array, Array]:
        """By group, patch and input; and how many pixels each stands for."""
        codes = np.concatenate(self._parts, axis=1)
        values = (codes - np.float32(self._grid.zero)) * np.float32(self._grid.spacing)
        return values.astype(np.float32), np.concatenate(self._counts)


def narrow_weights(
    graph: Graph, layers: Sequence[SampledLayer], gains: Mapping[Node, Array]
) -> None:
    """The weights also take in the `gains` of their inputs' channels. Tied ones stay tied."""
    alike: dict[tuple[object, ...], list[tuple[SampledLayer, IntegerWeights]]] = {}
    for layer in layers:
        node, weights = layer.node, IntegerWeights.of(layer.node.inputs[1])
        if node in gains or can_saturate(node, weights):
            taken = gains.get(node, np.ones(())).tobytes()
            key = safe_code(node) >= INT8.max, weights.digest, taken, layer.geometry.arrangement
            alike.setdefault(key, []).append((layer, weights))
    for (is_safe, *_), tied in alike.items():
        _narrow(graph, tied, gains.get(tied[0][0].node, np.ones(())), bits=8 if is_safe else 7)


def _narrow(
    graph: Graph, tied: Sequence[tuple[SampledLayer, IntegerWeights]], gains: Array, bits: int
) -> None:
    (first, weights), seen = tied[0], [layer.patches() for layer, _ in tied]
    geometry, axis = first.geometry, first.geometry.step_axis
    # In units of the scales, in which tied layers may differ.
    is_scaled = weights.axis == axis
    filters = geometry.filters(
        weights.codes - np.float32(weights.zero) if is_scaled else weights.values()
    )
    by_input = np.broadcast_to(gains, geometry.channels).reshape(geometry.groups, 1, -1)
    by_input = np.tile(by_input, filters.shape[2]).astype(np.float32)
    by_tap, filters = filters.shape, filters.reshape(*filters.shape[:2], -1).astype(np.float32)
    patches = np.concatenate([part for part, _ in seen], axis=1)
    aim = Aim(patches @ filters.swapaxes(1, 2), np.concatenate([counts for _, counts in seen]))
    may_shift = not geometry.transposed and all(
        bias_of(layer.node) is not None for layer, _ in tied
    )
    scaled = (filters * by_input).reshape(by_tap)
    fitted = fit_filters(
        scaled, patches / by_input, aim, bits, may_shift, geometry.groups_share_steps
    )
    assert fitted.steps is not None
    steps = np.expand_dims(fitted.steps, tuple(range(1, weights.codes.ndim - axis)))
    codes = np.rint(geometry.weight(fitted.rounded.weights) / steps).astype(np.int8)
    for layer, old in tied:
        scale, bias = old.scale if is_scaled else np.ones(()), bias_of(layer.node)
        if bias is not None and may_shift:
            bias += scale * fitted.rounded.shifts.ravel()
        new = IntegerWeights(codes, scale * fitted.steps, 0, axis)
        set_weights(graph, layer.node, new, bias if may_shift else None)
