"""One array of weights with the layers that use it, and how it is fitted to what reaches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mxops._calibration.filters import WIDEST, Aim, Filters, fit_filters, nearest_steps
from mxops._calibration.geometry import Geometry
from mxops._calibration.inputs import InputLevels
from mxops._core import Array
from mxops.nn import _additions as additions
from mxops.nn._sites import Additions, Arrival, Call, Site
from mxops.nn._trees import assign
from mxops.ops.fake_quantize import fake_quantize, fake_quantize_channels
from mxops.ops.quantize import FULL_PRECISION

import mxnet as mx
import numpy as np
from mxnet import gluon


@dataclass(eq=False)
class Fit:
    """Nothing in the net changes before `apply`, so the net can still run in float."""

    weight: gluon.Parameter
    weight_bits: int
    input_bits: dict[Site, int]
    calls: Sequence[Call]
    geometry: Geometry | None
    """None if the weights must stay as they are."""
    step_axis: int
    may_shift: bool
    """Whether the layer's bias is its own, and serves one call."""
    is_shared: bool
    may_keep_input: bool
    """Whether the input stays in float, unless it lies on levels already."""
    gives_image: bool
    """As the net's output. That has no layer to fade in, and least squares is nearest to it."""
    gains: Array | None = None
    levels: dict[Call, InputLevels] = field(default_factory=dict)
    is_fitted: bool = False

    def __post_init__(self) -> None:
        self._array = self.weight.list_data()[0].as_nd_ndarray()
        self._rounded = self._unrounded = self._array, None
        self._steps: Array | None = None
        self._trainable: Array | None = None

    @property
    def note(self) -> str:
        """Where it departs from the usual."""
        notes = {
            "steps per channel": self.gains is not None,
            "a step per call": len(self.levels) > 1,
            "nearest levels": self.geometry is None,
            "too wide: nearest levels": self.geometry and self.geometry.fan_in > WIDEST,
        }
        return ", ".join(note for note, applies in notes.items() if applies)

    def filters(self, geometry: Geometry) -> Array:
        return geometry.filters(self._array.asnumpy().astype(np.float32, copy=False))

    def to_nearest(self) -> None:
        if self.weight_bits != FULL_PRECISION:
            self._steps = nearest_steps(self._array.asnumpy(), self.step_axis, self.weight_bits)
            operands = self._array, self._like_weights(self._steps)
            self._rounded = fake_quantize(*operands, self.weight_bits, True, self.step_axis), None
        self.is_fitted = True

    def to_patches(self, patches: Array, aim: Aim) -> None:
        """The patches are of the input with its gains."""
        geometry = self.geometry
        assert geometry is not None
        filters = self.filters(geometry)
        if self.gains is not None:
            filters = filters / self.gains.reshape(geometry.groups, 1, 1, -1)
        bits = None if self.weight_bits == FULL_PRECISION else self.weight_bits
        fitted = fit_filters(
            filters, patches, aim, bits, self.may_shift, geometry.groups_share_steps
        )

        def operands(each: Filters) -> tuple[Any, Any]:
            shifts = self._like_weights(each.shifts.ravel()) if each.shifts.any() else None
            return self._like_weights(geometry.weight(each.weights)), shifts

        self._rounded, self._unrounded = operands(fitted.rounded), operands(fitted.unrounded)
        self._steps, self._trainable = fitted.steps, geometry.weight(fitted.trainable)
        self.is_fitted = True

    def scaled(self, x: Any) -> Any:
        if self.gains is None or self.geometry is None:
            return x
        gains = self._like_weights(self.gains.reshape(self.geometry.gain_shape))
        return mx.nd.broadcast_mul(x, gains)

    def quantized(self, arrival: Arrival) -> Any:
        x, (site, _) = self.scaled(arrival.x), arrival.call
        own = (levels for call, levels in self.levels.items() if call.site is site)
        levels = self.levels.get(arrival.call) or max(own, key=lambda e: e.step, default=None)
        if levels is None:
            return x
        step = self._like_weights(np.array([levels.step]))
        if (lows := self._lows(levels)) is None:
            return fake_quantize(x, step, **levels.arguments)
        return fake_quantize_channels(x, step, self._like_weights(lows), levels.bits)

    def product(self, arrival: Arrival) -> Any:
        return _computed(arrival, self.quantized(arrival), *self._rounded)

    def noise(self, arrival: Arrival) -> Any:
        """What rounding adds, apart from what the refit changed to make up for other layers."""
        return self.product(arrival) - _computed(arrival, self.scaled(arrival.x), *self._unrounded)

    def apply(self, is_tied: bool) -> dict[Site, Additions]:
        """Changes the weights and the bias, and makes the rest. Tied layers share their steps."""
        if self._trainable is not None:
            assign(self.weight, self._trainable)
        made = {site: Additions() for site in self.input_bits}
        for sites in [list(made)] if is_tied else ([site] for site in made):
            if (steps := self._steps) is not None:
                quantizer = additions.weight_quantizer(
                    sites, self.weight_bits, self.step_axis, steps
                )
                for site in sites:
                    made[site].weight_quantizer = quantizer
        for site, each in made.items():
            own = {call.number: levels for call, levels in self.levels.items() if call.site is site}
            for number, levels in own.items():
                call = number if len(own) > 1 else None
                each.input_quantizers[number] = additions.input_quantizer(
                    site, call, levels.step, self._lows(levels), **levels.arguments
                )
            if self.gains is not None and self.geometry:
                gains = self.gains.reshape(self.geometry.gain_shape)
                each.input_gain = additions.input_gain(site, gains)
            if (shifts := self._rounded[1]) is not None and site.bias:
                bias = site.bias.list_data()[0].asnumpy()
                assign(site.bias, bias + shifts.asnumpy().reshape(bias.shape))
            elif shifts is not None:
                each.bias = additions.bias(site, shifts.asnumpy())
        return made

    def _lows(self, levels: InputLevels) -> Array | None:
        if levels.zero_points is None or self.geometry is None:
            return None
        return np.asarray(-levels.zero_points.reshape(self.geometry.gain_shape))

    def _like_weights(self, values: Array) -> Any:
        return mx.nd.array(values, self._array.context, self._array.dtype)


def _computed(arrival: Arrival, x: Any, weight: Any, shifts: Any) -> Any:
    bias = arrival.bias
    if shifts is not None:
        bias = shifts if bias is None else bias + shifts.reshape(bias.shape)
    return arrival.call.site.compute(x, weight, bias)
