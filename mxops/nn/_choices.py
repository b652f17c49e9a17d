"""Which layers get how many bits, and why the others stay in float."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mxops._calibration.geometry import Geometry
from mxops._graph.attributes import read_settings
from mxops.nn import _reports as reports
from mxops.nn._fits import Fit
from mxops.nn._models import count_reads
from mxops.nn._sites import EMBEDDING, Site
from mxops.nn._survey import Survey
from mxops.nn._trees import blocks_named
from mxops.ops.quantize import FULL_PRECISION, QuantizeWeightProp

from mxnet import gluon

Widths = tuple[int, int]
Ends = tuple[set[Site], set[Site]]
"""The first layers, and the last."""
ENDS = {"first": reports.FIRST_LAYER, "last": reports.LAST_LAYER}
BITS_AT_THE_ENDS = 8
TINY_WINDOW = 16
"""A convolution with so few inputs for each filter gains next to no speed from integers."""


class Request:
    """The arguments of `quantize` that choose bits, checked before any work is done."""

    def __init__(
        self,
        net: gluon.Block,
        sites: Sequence[Site],
        widths: Widths,
        skip: Iterable[str] | None,
        bits: Mapping[str, Widths] | None,
    ) -> None:
        self._default = _checked(widths, "weight_bits and act_bits")
        if not isinstance(bits or {}, Mapping):
            raise TypeError(f"bits must map names to (weight_bits, act_bits), got {bits!r}")
        self._own = {name: _checked(pair, f"bits[{name!r}]") for name, pair in (bits or {}).items()}
        self._widens_ends = skip is None
        self._skip = [skip] if isinstance(skip, str) else list(skip or ())
        self._sites = sites
        self._named = {
            name: _sites_named(net, sites, name, argument)
            for argument, names in (("skip", self._skip), ("bits", self._own))
            for name in names
            if name not in ENDS
        }

    def choose(
        self, ran: set[Site], ends: Ends
    ) -> tuple[dict[Site, Widths], dict[Site, str], Ends]:
        """The widths, why other layers have none, and the ends for which no width was asked."""
        named = self._named | dict(zip(ENDS, ends))
        widths = dict.fromkeys(self._sites, self._default)
        for site in set.union(*ends) if self._widens_ends else ():
            weight_bits, act_bits = (max(bits, BITS_AT_THE_ENDS) for bits in self._default)
            widths[site] = weight_bits, act_bits
        left = {
            s: ENDS.get(name, reports.NAMED_IN_SKIP) for name in self._skip for s in named[name]
        }
        for name in sorted(self._own, key=lambda name: -len(named[name])):  # The narrowest wins.
            for site in named[name]:
                widths[site] = self._own[name]
                left.pop(site, None)
        for site in self._sites:
            if site.op == EMBEDDING:
                widths[site] = widths[site][0], FULL_PRECISION
            if site.obstacle or site not in ran:
                left[site] = site.obstacle or "it never ran on this data"
            elif widths[site] == (FULL_PRECISION, FULL_PRECISION):
                left.setdefault(site, "32 bits were asked for")
        chosen = {site: pair for site, pair in widths.items() if site not in left}
        is_least = self._widens_ends and self._default[1] <= BITS_AT_THE_ENDS
        asked = set().union(*map(named.__getitem__, self._own)) if is_least else set(self._sites)
        reasons = {site: left[site] for site in self._sites if site in left}
        return chosen, reasons, (ends[0] - asked, ends[1] - asked)


def plan_fits(
    net: gluon.Block, widths: Mapping[Site, Widths], open_ends: Ends, seen: Survey
) -> dict[Site, Fit]:
    """Layers with the same weights get one fit, at the most bits that any of them asks for."""
    reads, fits = count_reads(net), {}
    users: dict[gluon.Parameter, list[Site]] = {}
    for site in widths:
        users.setdefault(site.weight, []).append(site)
    for weight, sites in users.items():
        calls = [call for call in seen.shapes if call.site in sites]
        geometries = [c.site.geometry(seen.shapes[c]) for c in calls if c.site.op != EMBEDDING]
        is_free = (
            reads[weight] == sum(site.reads for site in sites)
            and len(geometries) == len(calls)
            and len({geometry.arrangement for geometry in geometries}) == 1
            and not any(map(_has_target_shape, sites))
        )
        is_shared = len(calls) > 1 or calls[0] in seen.repeated
        is_first, is_last = (is_free and not is_shared and sites[0] in end for end in open_ends)
        fit = Fit(
            weight,
            weight_bits=max(widths[site][0] for site in sites),
            input_bits={site: widths[site][1] for site in sites},
            calls=calls,
            geometry=geometries[0] if is_free else None,
            step_axis=min(site.step_axis for site in sites),
            may_shift=not is_shared and (not sites[0].has_bias or reads[sites[0].bias] == 1),
            is_shared=is_shared,
            may_keep_input=is_first and _is_tiny(geometries[0]),
            gives_image=is_last and bool(geometries[0].stride),
        )
        fits.update(dict.fromkeys(sites, fit))
    return fits


def _is_tiny(geometry: Geometry) -> bool:
    return bool(geometry.stride) and geometry.fan_in <= TINY_WINDOW


def _has_target_shape(site: Site) -> bool:
    """Its padding then depends on which library computes it."""
    return any(read_settings(site.op, site.attributes).get("target_shape", ()))


def _checked(pair: Any, what: str) -> Widths:
    try:
        weight_bits, act_bits = (QuantizeWeightProp(bits=bits).bits for bits in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} must be two integers from 1 to 16, or 32 for float, got {pair!r}"
        ) from None
    return weight_bits, act_bits


def _sites_named(net: gluon.Block, sites: Sequence[Site], name: str, argument: str) -> set[Site]:
    blocks = blocks_named(net, name)
    found = {s for s in sites if s.block in blocks or name in (s.name, f"{s.name}_fwd")}
    if not found and not blocks:
        raise reports.unknown_name(argument, name, (site.name for site in sites))
    if not found and argument == "bits":
        raise ValueError(f"bits names {name!r}, which holds no dense or convolution layer")
    return found
