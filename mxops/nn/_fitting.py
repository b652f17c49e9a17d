"""Fits layer after layer, from the quantized net's inputs towards the float net's outputs.

Both nets run on all batches side by side, and halt at each layer until it is fitted. So the time
grows with the depth and not with its square, and only the values at one layer are in memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

from mxops._calibration.filters import Aim, patches_wanted
from mxops._calibration.gains import Channels, filling_levels
from mxops._calibration.inputs import InputLevels
from mxops._core import Array
from mxops._graph import Value
from mxops._graph.kinds import Clip
from mxops.nn._fits import Fit
from mxops.nn._samples import Batch
from mxops.nn._sites import EMBEDDING, Arrival, Call, Run, Runner, Site, complete
from mxops.nn._survey import Survey
from mxops.ops.quantize import FULL_PRECISION

import numpy as np
from tqdm import tqdm

MOST_CALLS = 64
"""Further calls of a layer, as in a long loop, take the widest step."""
MOST_SHARED_VALUES = 2**27
"""In the patches of all shared weights."""
LOSSLESS = 1e-9
"""Of the output's power. Levels with less error are the input's own."""


class _Halted:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.arrival = next(run, None)

    def resume(self, product: Any) -> None:
        try:
            self.arrival = self._run.send(product)
        except StopIteration:
            self.arrival = None


class Fitter:
    def __init__(self, runner: Runner, fits: Mapping[Site, Fit], seen: Survey) -> None:
        self._runner, self._fits, self._seen = runner, fits, seen
        self._random = np.random.default_rng(0)
        self._done: set[Call] = set()
        self._plain_levels: dict[tuple[Value, int], InputLevels] = {}

    def fit(self, batches: Sequence[Batch], verbose: bool) -> None:
        self._fit_shared_weights(batches)
        order = {call: place for place, call in enumerate(self._seen.shapes)}
        total = sum(call.site in self._fits for call in order)
        with ExitStack() as stack:
            progress = tqdm(
                desc="Fitting", total=total, unit="layer", leave=False, disable=not verbose
            )
            stack.enter_context(progress)
            runs = [
                [
                    _Halted(stack.enter_context(closing(self._runner.start(b.inputs))))
                    for b in batches
                ]
                for _ in ("quantized", "float")
            ]
            while waiting := [run.arrival.call for run in runs[0] if run.arrival]:
                call = min(waiting, key=lambda each: order.get(each, math.inf))
                pairs = [(q, f) for q, f in zip(*runs) if q.arrival and q.arrival.call == call]
                progress.update(call.site in self._fits and call not in self._done)
                self._pass(call, pairs)
        for fit in self._fits.values():
            if not fit.is_fitted:  # Only samples that were held out or left out reach it.
                fit.geometry = None
                fit.to_nearest()

    def _pass(self, call: Call, pairs: Sequence[tuple[_Halted, _Halted]]) -> None:
        """Takes the quantized and the float run of some batches through a layer."""
        arrivals = [run.arrival for run, _ in pairs if run.arrival]
        exact = []
        for arrival, (_, twin) in zip(arrivals, pairs):
            other = twin.arrival
            if other and (other.call, other.x.shape) != (call, arrival.x.shape):
                other = twin.arrival = None  # The net's code has taken another way in float.
            exact.append(other or arrival)
        if fit := self._fits.get(call.site):
            if call not in self._done and call.number < MOST_CALLS:
                self._fit_input(fit, arrivals)
            self._done.add(call)
        targets = _Targets(fit, arrivals, self._random) if fit and not fit.is_fitted else None
        for arrival, in_float, (_, twin) in zip(arrivals, exact, pairs):
            product = in_float.in_float()
            if targets:
                targets.add(arrival, in_float, product)
            if twin.arrival:
                twin.resume(product)
        del exact
        if targets:
            targets.fit_weights()
        for arrival, (run, _) in zip(arrivals, pairs):
            run.resume(fit.product(arrival) if fit else arrival.in_float())

    def _fit_input(self, fit: Fit, arrivals: Sequence[Arrival]) -> None:
        call, source = arrivals[0].call, arrivals[0].source
        if (bits := fit.input_bits[call.site]) == FULL_PRECISION:
            return
        geometry = call.site.geometry(arrivals[0].x.shape)
        pixels = [geometry.pixels(each.x.asnumpy()) for each in arrivals if each.x.size]
        if not any(part.any() for part in pixels):
            return
        channels = Channels(pixels, fit.filters(geometry))
        if fit.may_keep_input and channels.levels(bits, None).error > LOSSLESS:
            fit.input_bits[call.site] = FULL_PRECISION
            return
        if fit.is_fitted:
            levels = channels.levels(bits, fit.gains)
        else:
            is_costly = source is not None and source.sole_reader is None
            fit.gains, levels = channels.choose(
                fit.weight_bits, bits, is_costly, own_zeros=geometry.slides_over_planes
            )
            bounds = Clip.of(source.producer) if source else None
            if fit.gains is not None and bounds and bounds.rectifies:
                fit.gains = filling_levels(fit.gains, levels, bounds.high, fit.weight_bits)
        if fit.gains is None and source is not None:  # An export can then encode the value once.
            levels = self._plain_levels.setdefault((source, bits), levels)
        fit.levels[call] = levels

    def _fit_shared_weights(self, batches: Sequence[Batch]) -> None:
        """Their later calls depend on how they are rounded, so they go by the float net."""
        fits = list(dict.fromkeys(self._fits.values()))
        for fit in fits:
            if fit.geometry is None:
                fit.to_nearest()
        if not (shared := [fit for fit in fits if fit.is_shared]):
            return
        sampled: dict[Call, list[tuple[Array, Array]]] = {}
        total = sum(len(batch.pieces) for batch in batches)

        def sample(arrival: Arrival) -> Any:
            call, y = arrival.call, arrival.in_float()
            fit = self._fits.get(call.site)
            if fit in shared and fit and call.site.op != EMBEDDING and y.size:
                geometry = call.site.geometry(arrival.x.shape)
                wanted = patches_wanted(geometry, MOST_SHARED_VALUES // len(shared))
                count = wanted / len(fit.calls) * len(batch.pieces) / total
                places, counts = geometry.places(y.asnumpy(), count, self._random)
                patches = geometry.patches(arrival.x.asnumpy(), y.shape, places)
                sampled.setdefault(call, []).append((patches, counts))
            return y

        for batch in batches:
            complete(self._runner.start(batch.inputs), sample)
        for fit in shared:
            own = {c: _joined(sampled.pop(c)) for c in fit.calls if c in sampled}
            if own and not fit.is_fitted:
                _fit_to_calls(fit, list(own.values()))
            for call in self._seen.repeated & own.keys():
                self._fit_repeated_input(fit, call, own[call][0])

    def _fit_repeated_input(self, fit: Fit, call: Call, patches: Array) -> None:
        """One step must serve all the times that a `SymbolBlock` runs, and not only the first."""
        geometry, bits = call.site.geometry(self._seen.shapes[call]), fit.input_bits[call.site]
        if bits != FULL_PRECISION and patches.any():
            channels = Channels([geometry.pixels_in(patches)], fit.filters(geometry))
            fit.levels[call] = channels.levels(bits, fit.gains)
        self._done.add(call)


def _joined(parts: Sequence[tuple[Array, ...]]) -> tuple[Array, ...]:
    """Along the axis of the patches."""
    return tuple(np.concatenate(each, axis=min(each[0].ndim - 1, 1)) for each in zip(*parts))


def _fit_to_calls(fit: Fit, by_call: Sequence[tuple[Array, ...]]) -> None:
    """Each call counts alike, however small its inputs are."""
    geometry = fit.geometry
    assert geometry is not None
    patches, counts = _joined(
        [(x / (np.abs(x).mean() or 1), counts / counts.sum()) for x, counts in by_call]
    )
    filters = fit.filters(geometry)
    aim = Aim(patches @ filters.reshape(*filters.shape[:2], -1).swapaxes(1, 2), counts)
    if (bits := min(fit.input_bits.values())) != FULL_PRECISION and patches.any():
        fit.gains, _ = Channels([geometry.pixels_in(patches)], filters).choose(
            fit.weight_bits, bits
        )
    if fit.gains is not None:
        patches *= np.tile(fit.gains.reshape(geometry.groups, 1, -1), filters.shape[2])
    fit.to_patches(patches, aim)


class _Targets:
    """Patches of the quantized net's input, with what the float net gives at the same places."""

    def __init__(self, fit: Fit, arrivals: Sequence[Arrival], random: np.random.Generator) -> None:
        assert fit.geometry is not None
        self._fit, self._geometry, self._random = fit, fit.geometry, random
        self._rate = patches_wanted(fit.geometry) / (sum(each.x.size for each in arrivals) or 1)
        self._parts: list[tuple[Array, ...]] = []

    def add(self, arrival: Arrival, exact: Arrival, product: Any) -> None:
        if not product.size:
            return
        geometry = self._geometry
        y = product.asnumpy()
        places, counts = geometry.places(y, self._rate * arrival.x.size, self._random)
        patches = geometry.patches(self._fit.quantized(arrival).asnumpy(), product.shape, places)
        outputs = geometry.outputs(y, places)
        by_filter = (geometry.groups, 1, -1)
        if exact.bias is not None:
            outputs -= exact.bias.asnumpy().reshape(by_filter)
        owed = np.zeros_like(outputs)
        if arrival.residual is not None and arrival.residual.shape == product.shape:
            lack = geometry.outputs((exact.residual - arrival.residual).asnumpy(), places)
            scales = np.broadcast_to(arrival.scale, geometry.filter_count).reshape(by_filter)
            np.divide(lack, scales, owed, where=np.isfinite(lack) & (abs(scales) > 1e-12))
        self._parts.append((patches, outputs, counts, owed))

    def fit_weights(self) -> None:
        if self._parts:
            patches, outputs, counts, owed = _joined(self._parts)
            self._parts.clear()
            self._fit.to_patches(patches, Aim(outputs, counts, owed, not self._fit.gives_image))
