"""Any dense, convolution or transposed layer as a product of two matrices, for each group."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mxops._core import Array, Shape

import numpy as np


@dataclass(frozen=True)
class Geometry:
    """A dense layer has no strides. Its window is all that it flattens after the channels."""

    weight_shape: Shape
    channels: int
    stride: Shape = ()
    dilate: Shape = ()
    pad: Shape = ()
    groups: int = 1
    transposed: bool = False
    channels_last: bool = False
    rank: int = 2
    """Of the input."""

    @classmethod
    def of(
        cls, op: str, settings: Mapping[str, Any], weight_shape: Shape, input_shape: Shape
    ) -> Geometry:
        """From MXNet's operator and its settings."""
        rank = len(input_shape)
        if op == "FullyConnected":
            is_last = rank == 1 or not settings["flatten"]
            channels = weight_shape[1] if is_last else input_shape[1]
            return cls(weight_shape, channels, channels_last=is_last, rank=rank)
        is_last = (settings["layout"] or "").endswith("C")
        window = {key: settings[key] for key in ("stride", "dilate", "pad")}
        return cls(
            weight_shape,
            input_shape[-1 if is_last else 1],
            groups=settings["num_group"],
            transposed=op == "Deconvolution",
            channels_last=is_last,
            rank=rank,
            **window,
        )

    @property
    def fan_in(self) -> int:
        return math.prod(self.weight_shape) // self.filter_count

    @property
    def filter_count(self) -> int:
        if self.transposed:
            return self.groups * self.weight_shape[-1 if self.channels_last else 1]
        return self.weight_shape[0]

    @property
    def slides_over_planes(self) -> bool:
        """Whether it is a convolution with the channels first."""
        return bool(self.stride) and not self.channels_last

    @property
    def step_axis(self) -> int:
        """The axis of the weights that runs over the filters."""
        if not self.transposed or 1 < self.groups == self.channels == self.filter_count:
            return 0
        return len(self.weight_shape) - 1 if self.channels_last else 1

    @property
    def groups_share_steps(self) -> bool:
        """A transposed layer's groups lie along another axis than its filters."""
        return self.weight_shape[self.step_axis] != self.filter_count

    @property
    def arrangement(self) -> tuple[int, ...]:
        """Calls that have this in common see the same matrices, and can share their gains."""
        return self.groups, self.transposed, self.channels_last, *self.gain_shape

    @property
    def gain_shape(self) -> Shape:
        """That of a value per channel which broadcasts with the input."""
        return (
            (self.channels,) if self.channels_last else (1, self.channels, *[1] * (self.rank - 2))
        )

    def filters(self, weight: Array) -> Array:
        """By group, filter, tap and channel."""
        weight = np.moveaxis(weight, -1, 1) if self.channels_last else weight
        channels, filters = self.channels // self.groups, self.filter_count // self.groups
        if self.transposed:
            return weight.reshape(self.groups, channels, filters, -1).transpose(0, 2, 3, 1)
        return weight.reshape(self.groups, filters, channels, -1).transpose(0, 1, 3, 2)

    def weight(self, filters: Array) -> Array:
        """The inverse of `filters`. Taps and channels may be one axis."""
        filters = filters.reshape(*filters.shape[:2], -1, self.channels // self.groups)
        filters = filters.transpose((0, 3, 1, 2) if self.transposed else (0, 1, 3, 2))
        if not self.channels_last:
            return filters.reshape(self.weight_shape)
        first, *kernel, last = self.weight_shape
        return np.moveaxis(filters.reshape(first, last, *kernel), 1, -1)

    def pixels(self, x: Array) -> Array:
        """The input with a column for each channel."""
        x = x if self.channels_last else np.moveaxis(x, 1, -1)
        return np.ascontiguousarray(x, np.float32).reshape(-1, self.channels)

    def pixels_in(self, patches: Array) -> Array:
        by_tap = patches.reshape(self.groups, -1, self.channels // self.groups)
        return by_tap.swapaxes(0, 1).reshape(-1, self.channels)

    def places(self, y: Array, count: float, random: np.random.Generator) -> tuple[Array, Array]:
        """About `count` of the output's pixels, and how many each stands for.

        Half are drawn by their energy. An even draw would miss a few peaks that are the signal.
        """
        by_filter = self._by_filter(y)
        deviations = by_filter - by_filter.mean(axis=(0, 2), keepdims=True)
        energies = np.einsum("ifp,ifp->ip", deviations, deviations).ravel().astype(np.float64)
        total, chances = energies.sum(), np.ones(len(energies))
        if count < len(energies):
            by_energy = energies / total if 0 < total < np.inf else 1 / len(energies)
            chances = np.minimum(1, max(count, 32) / 2 * (chances / len(energies) + by_energy))
        places = np.flatnonzero(random.random(len(chances)) < chances)
        return places, (1 / chances[places]).astype(np.float32)

    def _by_filter(self, y: Array) -> Array:
        """The output in three axes, with the filters in the middle."""
        if self.slides_over_planes:
            return y.reshape(*y.shape[:2], -1)
        return y.reshape(-1, self.filter_count, 1)

    def outputs(self, y: Array, places: Array) -> Array:
        """By group, place and filter."""
        y = self._by_filter(y)
        rows = y[places // y.shape[2], :, places % y.shape[2]]
        by_group = rows.reshape(len(places), self.groups, -1).swapaxes(0, 1)
        return np.ascontiguousarray(by_group, np.float32)

    def patches(self, x: Array, output_shape: Shape, places: Array) -> Array:
        """What the filters meet at those places: by group, place, and tap with channel."""
        pixels = self.pixels(x)
        if self.stride:
            sources, is_inside = self._sources(x.shape, output_shape, places)
            windows = pixels[np.where(is_inside, sources, 0)]
            windows[~is_inside] = 0
        else:
            windows = pixels.reshape(-1, self.fan_in)[places]
        by_group: Array = windows.reshape(
            len(places), -1, self.groups, self.channels // self.groups
        )
        return np.ascontiguousarray(by_group.transpose(2, 0, 1, 3)).reshape(
            self.groups, len(places), -1
        )

    def _sources(
        self, input_shape: Shape, output_shape: Shape, places: Array
    ) -> tuple[Array, Array]:
        """For each place and tap, the input's pixel, and whether there is one."""
        spatial = slice(1, -1) if self.channels_last else slice(2, None)
        image, *positions = np.unravel_index(places, (output_shape[0], *output_shape[spatial]))
        taps = np.indices(self.weight_shape[spatial]).reshape(len(positions), -1)
        sources, is_inside = image[:, None], np.ones((len(places), taps.shape[1]), bool)
        axes = zip(positions, taps, input_shape[spatial], self.stride, self.dilate, self.pad)
        for position, tap, extent, stride, dilate, pad in axes:
            if self.transposed:
                source, between = np.divmod(position[:, None] + pad - tap * dilate, stride)
                is_inside &= between == 0
            else:
                source = position[:, None] * stride - pad + tap * dilate
            is_inside &= (source >= 0) & (source < extent)
            sources = sources * extent + source
        return sources, is_inside
