"""Rebuilds a quantized net from its float net and its parameters, whose names tell the levels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mxops._core import Array
from mxops._graph.files import read_parameters
from mxops.nn import _additions as additions
from mxops.nn._learned import LOWS, STEP_NAME, levels_named
from mxops.nn._models import find_sites, float_copy, install
from mxops.nn._sites import Additions, Site, StoredNames
from mxops.nn._trees import assign, walk

import numpy as np
from mxnet import gluon


def restore(net: gluon.Block, file: str | os.PathLike[str]) -> gluon.Block:
    """The quantized copy of the float `net` whose ``save_parameters`` wrote `file`.

    It needs no data, and `net` needs no values. `net` itself is not changed.
    """
    net = float_copy(net, "restore")
    sites = find_sites(net)
    stored = _Stored(Path(file))
    paths: dict[gluon.Block, list[str]] = {}
    keys: dict[gluon.Parameter, list[str]] = {}
    for path, block in walk(net):
        paths.setdefault(block, []).append(start := f"{path}." if path else "")
        own = block.params if isinstance(block, gluon.SymbolBlock) else block._reg_params
        for key, parameter in own.items():
            keys.setdefault(parameter, []).append(start + key)
    for parameter, names in keys.items():
        stored.load(parameter, names)

    users: dict[gluon.Parameter, list[Site]] = {}
    for site in sites:
        if not site.obstacle:
            users.setdefault(site.weight, []).append(site)
    made: dict[Site, Additions] = {}
    for weight, tied in users.items():
        if tied[1:] and not stored.has_all(keys[weight]):
            raise ValueError(
                f"{file} does not show which of the layers that share {weight.name} are "
                "quantized; save it without deduplicate=True"
            )
        names_of = {site: [site.stored_names(path) for path in paths[site.block]] for site in tied}
        made |= {site: _input_side(site, names_of[site], stored) for site in tied}
        _add_weight_quantizers(made, names_of, stored)
    made = {site: each for site, each in made.items() if each != Additions()}
    stored.require_all_used()
    if not made:
        raise ValueError(f"{file} holds no steps, so it is of a float net; use load_parameters")
    install(net, sites, made)
    return net


class _Stored:
    def __init__(self, path: Path) -> None:
        self._path, self._arrays = path, read_parameters(path)
        self._unused = set(self._arrays)

    def load(self, parameter: gluon.Parameter, keys: Sequence[str]) -> None:
        """A shared parameter has several keys."""
        if not (key := next((each for each in keys if each in self._arrays), None)):
            raise self.misfit(f"it lacks {keys[0]!r}")
        array, shape = self._arrays[key], parameter.shape or self._arrays[key].shape
        if len(shape) != array.ndim or any(0 < n != m for n, m in zip(shape, array.shape)):
            raise self.misfit(f"its {key!r} has shape {array.shape}, and the net's has {shape}")
        assign(parameter, array)
        self._unused -= set(keys)

    def has_all(self, keys: Sequence[str]) -> bool:
        return all(key in self._arrays for key in keys)

    def matching(self, patterns: Sequence[str]) -> Iterator[tuple[Any, Array]]:
        """The groups of each match, and its array."""
        for pattern in patterns:
            for key in filter(re.compile(pattern).fullmatch, self._arrays):
                self._unused.discard(key)
                yield re.findall(pattern, key)[0], self._arrays[key]

    def require_all_used(self) -> None:
        if self._unused:
            raise self.misfit(f"the net has no place for its {min(self._unused)!r}")

    def misfit(self, cause: str) -> ValueError:
        return ValueError(f"{self._path} is not of a quantized copy of this net: {cause}")


def _input_side(site: Site, names: Sequence[StoredNames], stored: _Stored) -> Additions:
    made = Additions()
    lows = dict(stored.matching([each.input_quantizer + LOWS for each in names]))
    for (call, levels), logarithm in stored.matching(
        [n.input_quantizer + STEP_NAME for n in names]
    ):
        quantizer = additions.input_quantizer(
            site, call or None, 1, lows.get(call), **levels_named(levels)
        )
        if quantizer.levels != levels:
            raise stored.misfit(f"its steps and its lowest levels for {site.name} don't match")
        assign(quantizer.log_step, logarithm)
        made.input_quantizers[int(call or 0)] = quantizer
    for _, gains in stored.matching([each.input_gain for each in names]):
        made.input_gain = additions.input_gain(site, gains)
    for _, bias in stored.matching([] if site.has_bias else [each.bias for each in names]):
        made.bias = additions.bias(site, bias)
    return made


def _add_weight_quantizers(
    made: dict[Site, Additions], names: dict[Site, list[StoredNames]], stored: _Stored
) -> None:
    """For the layers that use one array of weights. Those with the same steps are tied again."""
    found = {
        site: match
        for site, own in names.items()
        for match in stored.matching([each.weight_quantizer + STEP_NAME for each in own])
    }
    kinds = {(levels, logarithms.tobytes()) for levels, logarithms in found.values()}
    is_tied = len(found) == len(names) and len(kinds) == 1
    for sites in [list(found)] if is_tied else ([site] for site in found):
        levels, logarithms = found[sites[0]]
        bits, steps = levels_named(levels)["bits"], np.ones(logarithms.shape)
        axis = min(site.step_axis for site in names)
        quantizer = additions.weight_quantizer(sites, bits, axis, steps)
        assign(quantizer.log_step, logarithms)
        for site in sites:
            made[site].weight_quantizer = quantizer
