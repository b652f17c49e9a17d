"""Quantizing a trained model: learned steps, calibrated on data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mxops._core import Array
from mxops._graph import Names
from mxops.nn import _reports as reports
from mxops.nn._batches import batches_of, inputs_of
from mxops.nn._learned import LearnedQuantizer
from mxops.nn._sites import Site, find_sites, install_quantizers, watching
from mxops.nn._steps import ChannelMoments, Histogram, fit_input, fit_weights
from mxops.nn._trees import blocks_named, clear_compiled_graphs, copy_model
from mxops.ops.quantize import FULL_PRECISION, QuantizeWeightProp

import mxnet as mx
import numpy as np
from mxnet import gluon
from tqdm import tqdm

Widths = tuple[int, int]
ENDS = {"first": reports.FIRST_LAYER, "last": reports.LAST_LAYER}
HEADINGS = ("Layer", "Weights", "Error", "Input", "Error")
FOOTNOTE = "Error: the root mean square of the change, over that of the values."


def quantize(
    net: gluon.Block,
    data: Any,
    weight_bits: int = 8,
    act_bits: int = 8,
    skip: Iterable[str] = ("first", "last"),
    *,
    bits: Mapping[str, Widths] | None = None,
    verbose: bool = True,
) -> gluon.Block:
    """Returns a copy of `net` whose dense and convolution layers quantize their input and weights.

    Each gets a `LearnedQuantizer` for its input, and one with a step per filter for its weights.
    The steps start with the least squared error on `data`: an array, or an iterable of batches
    such as a `DataLoader`. 32 bits leaves that side in float. `skip` keeps layers in float:
    "first" and "last" in the order in which they ran, or all in the block of a name or path.
    `bits` maps such names to their own ``(weight_bits, act_bits)``, and overrules `skip`.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"quantize takes a Gluon Block, got {type(net).__name__}")
    default = _checked((weight_bits, act_bits), "weight_bits and act_bits")
    if not isinstance(bits or {}, Mapping):
        raise TypeError(f"bits must map names to (weight_bits, act_bits), got {bits!r}")
    own = {name: _checked(pair, f"bits[{name!r}]") for name, pair in (bits or {}).items()}
    skipped = [skip] if isinstance(skip, str) else list(skip or ())
    net = copy_model(net)
    sites = find_sites(net)
    named = {name: _sites_named(net, sites, name, "skip") for name in skipped if name not in ENDS}
    named |= {name: _sites_named(net, sites, name, "bits") for name in own if name not in ENDS}

    seen = _observe(net, sites, data, verbose)
    widths, left = _choose(sites, seen, named, default, skipped, own)

    table = []
    names = Names(())  # Layers may have the same name, but parameters may not.
    for site in tqdm(widths, "Choosing steps", unit="layer", leave=False, disable=not verbose):
        name = names.new(site.name)
        weights = _calibrate_weights(site, widths[site][0], f"{name}_w_", seen.channels[site])
        inputs = _calibrate_input(site, widths[site][1], f"{name}_x_", seen.inputs[site])
        table.append((site.name, *weights, *inputs))
    install_quantizers(sites)
    clear_compiled_graphs(net)
    with mx.autograd.pause():
        net(*seen.last_batch)  # Until it has run, a SymbolBlock would export no parameters.

    if verbose:
        if table:
            reports.print_table([HEADINGS, *table], text_columns=1)
            print(FOOTNOTE)
        reports.print_left_in_float((site.name, left[site]) for site in sites if site in left)
    return net


def _checked(pair: Any, what: str) -> Widths:
    try:
        weight_bits, act_bits = (QuantizeWeightProp(bits=bits).bits for bits in pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"{what} must be two integers from 1 to 16, or 32 for float, got {pair!r}"
        ) from None
    return weight_bits, act_bits


def _sites_named(net: gluon.Block, sites: list[Site], name: str, argument: str) -> list[Site]:
    blocks = blocks_named(net, name)
    found = [
        site for site in sites if site.block in blocks or name in (site.name, f"{site.name}_fwd")
    ]
    if not found and not blocks:
        raise reports.unknown_name(argument, name, (site.name for site in sites))
    if not found and argument == "bits":
        raise ValueError(f"bits names {name!r}, which holds no dense or convolution layer")
    return found


@dataclass
class _Observations:
    inputs: dict[Site, Histogram] = field(default_factory=dict)
    """Of each layer that ran, in that order."""
    channels: dict[Site, ChannelMoments] = field(default_factory=dict)
    ends: dict[str, Site] = field(default_factory=dict)
    batches: int = 0
    last_batch: list[Any] = field(default_factory=list)

    def see(self, site: Site, x: Any) -> None:
        self.ends.setdefault("first", site)
        self.ends["last"] = site
        if x.as_nd_ndarray().stype != "default":
            site.obstacle = "its input is sparse"
            return
        values = x.asnumpy()
        if not np.isfinite(values).all():
            raise ValueError(
                f"NaN or infinity reached {site.name} in batch {self.batches} of the data; it is "
                "in that batch, or comes from a layer before"
            )
        self.inputs.setdefault(site, Histogram()).add(values)
        if not site.obstacle:
            self.channels.setdefault(site, ChannelMoments()).add(
                site.by_channel(values, is_input=True)
            )


def _observe(net: gluon.Block, sites: list[Site], data: Any, verbose: bool) -> _Observations:
    seen = _Observations()
    weights = (site.weight for site in sites if site.weight is not None)
    like = next((mx.nd.zeros(1, w.list_ctx()[0], w.dtype) for w in weights), mx.nd.zeros(1))
    batches = batches_of(data, net)
    progress = tqdm(batches, "Calibrating", unit="batch", leave=False, disable=not verbose)
    with watching(net, sites, seen.see), progress:
        for batch in progress:
            seen.batches += 1
            seen.last_batch = inputs_of(batch, net, like)
            net(*seen.last_batch)
    if not seen.batches:
        raise ValueError("data is empty; quantize needs some typical inputs to choose the steps")
    return seen


def _choose(
    sites: list[Site],
    seen: _Observations,
    named: dict[str, list[Site]],
    default: Widths,
    skip: list[str],
    bits: dict[str, Widths],
) -> tuple[dict[Site, Widths], dict[Site, str]]:
    """The layers to quantize, in the order in which they ran, and why the others stay."""
    named = named | {end: [seen.ends[end]] if seen.ends else [] for end in ENDS}
    widths = dict.fromkeys(seen.inputs, default)
    left = {site: ENDS.get(name, reports.NAMED_IN_SKIP) for name in skip for site in named[name]}
    for name in sorted(bits, key=lambda name: -len(named[name])):  # The narrowest name wins.
        for site in named[name]:
            widths[site] = bits[name]
            left.pop(site, None)
    for site in sites:
        if site.obstacle or site not in seen.inputs:
            left[site] = site.obstacle or "it never ran on this data"
        elif widths[site] == (FULL_PRECISION, FULL_PRECISION):
            left.setdefault(site, "32 bits were asked for")
    return {site: pair for site, pair in widths.items() if site not in left}, left


# These two give the site a quantizer, and return its cells of the report.


def _calibrate_weights(site: Site, bits: int, prefix: str, seen: ChannelMoments) -> tuple[str, str]:
    if bits == FULL_PRECISION:
        return "float", ""
    assert site.weight is not None
    weights = site.weight.list_data()[0].asnumpy()
    if not np.isfinite(weights).all():
        raise ValueError(f"the weights of {site.name} hold NaN or infinity")
    best = fit_weights(site.by_channel(weights, is_input=False), bits, seen)
    steps, is_zero = best.steps, best.steps == 0
    # Any step keeps a filter of zeros, so take one that it can train with. One bit has no zero.
    typical = np.median(steps[~is_zero]) if steps.any() else 2.0**-bits
    steps[is_zero] = typical if bits > 1 else typical * 2**-20
    site.weight_quantizer = LearnedQuantizer(bits, signed=True, axis=0, prefix=prefix)
    _start(site.weight_quantizer, site.weight, steps)
    return site.weight_quantizer.levels, f"{best.error:.2%}"


def _calibrate_input(site: Site, bits: int, prefix: str, seen: Histogram) -> tuple[str, str]:
    if bits == FULL_PRECISION:
        return "float", ""
    if seen.least == seen.most == 0:
        return "float", "only zeros seen"
    signed = bool(seen.least < 0)
    best = fit_input(seen, bits, signed)
    site.input_quantizer = LearnedQuantizer(bits, signed, prefix=prefix)
    _start(site.input_quantizer, site.weight, best.steps)
    return site.input_quantizer.levels, f"{best.error:.2%}"


def _start(quantizer: LearnedQuantizer, weight: gluon.Parameter, steps: Array) -> None:
    """The step lives where the layer's weights do, and is frozen if they are."""
    quantizer.cast(weight.dtype)
    quantizer.log_step.grad_req = weight.grad_req
    quantizer.initialize(ctx=weight.list_ctx())
    quantizer.set_step(steps)
