"""Quantizing a trained model without training."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mxops._calibration.closeness import closeness
from mxops.nn import _reports as reports
from mxops.nn._choices import Request, Widths, plan_fits
from mxops.nn._damage import measure_damage, print_damage
from mxops.nn._fitting import Fitter
from mxops.nn._models import find_sites, float_copy, install, runner_for
from mxops.nn._samples import Batch, Piece, Samples
from mxops.nn._sites import Additions, Site, complete
from mxops.nn._survey import largest_input, survey
from mxops.nn._trees import arrays_in, predict, without_hooks

import mxnet as mx
import numpy as np
from mxnet import gluon

HELD_OUT = 8
"""One piece of the data in so many is not fitted to, but checks the result."""
FEWEST_TO_HOLD_OUT = 4
RANKING_VALUES = 2**24
"""Bounds the work of the ranking: a layer's largest input, times the samples and the layers."""


def quantize(
    net: gluon.Block,
    data: Any,
    weight_bits: int = 8,
    act_bits: int = 8,
    skip: Iterable[str] | None = None,
    *,
    bits: Mapping[str, Widths] | None = None,
    verbose: bool = True,
) -> gluon.Block:
    """Returns a copy of `net` whose layers quantize their input and weights, with learned steps.

    Each layer is fitted so that the copy stays close to `net` on `data`: an array, or an iterable
    of batches such as a `DataLoader`. 32 bits leaves that side in float. The layers that read an
    input or give an output get at least 8 bits, unless there is a `skip`. That keeps layers in
    float: "first", "last", or all in the block of a name or path. `bits` maps such names to their
    own ``(weight_bits, act_bits)``, and overrules `skip`.

    The copy's ``closeness`` is its outputs' signal over their error in dB, on samples that it was
    not fitted to. A warning says if the model is ruined.
    """
    net = float_copy(net, "quantize")
    sites = find_sites(net)
    request = Request(net, sites, (weight_bits, act_bits), skip, bits)
    _refuse_broken_weights(sites)
    with without_hooks(net), mx.autograd.pause():
        samples = Samples(net, data)
        runner = runner_for(net, sites, samples.example)
        largest = largest_input(runner, samples.example)
        pieces = samples.keep(largest, verbose)
        seen = survey(runner, samples.batched(pieces))
        outliers = seen.outliers(pieces)
        fitting, held_out = _split([piece for piece in pieces if piece not in outliers])
        checking = samples.batched(held_out or fitting)
        wanted = [[y.asnumpy() for y in complete(runner.start(b.inputs))] for b in checking]

        ran = {call.site for call in seen.shapes}
        widths, left, open_ends = request.choose(ran, runner.ends(samples.example))
        fits = plan_fits(net, widths, open_ends, seen)
        Fitter(runner, fits, seen).fit(samples.batched(fitting), verbose)
        if verbose:
            count = max(2, RANKING_VALUES // max(1, largest * len(fits)))
            damage = measure_damage(runner, fits, samples.batched((held_out or fitting)[:count]))

        additions: dict[Site, Additions] = {}
        for fit in dict.fromkeys(fits.values()):
            additions |= fit.apply(is_tied=not any(site.weight is fit.weight for site in left))
        install(net, sites, additions)
        # This also lets the copy export at once: Gluon needs a block to have run.
        found = [predict(net, batch.inputs) for batch in checking]

    result = closeness(found, wanted, [arrays_in(batch.inputs)[0].asnumpy() for batch in checking])
    net.closeness = result.decibels
    if verbose:
        print_damage(damage, fits, additions)
        reports.print_left_in_float((site.name, reason) for site, reason in left.items())
        if outliers:
            origins = ", ".join(sorted({piece.origin for piece in outliers}))
            print(f"Left out of the data, for values far beyond all others: {origins}")
        which = "was not fitted to" if held_out else "was fitted to, as there are so few"
        print(
            f"Closeness to float: {result.decibels:.1f} dB, on {_amount(checking)} that it {which}"
        )
    if result.is_ruined:
        warnings.warn(
            f"the quantized model is ruined: its error is {result.error_share:.0%} of what "
            "varies in its outputs. Check that the data is prepared as in training. Then give "
            "more bits to the layers with the most damage, or train the copy.",
            stacklevel=2,
        )
    return net


def _refuse_broken_weights(sites: Sequence[Site]) -> None:
    for site in sites:
        weights = site.weight._data if site.weight and not site.obstacle else None
        if weights and not np.isfinite(weights[0].asnumpy()).all():
            raise ValueError(f"the weights of {site.name} hold NaN or infinity")


def _split(pieces: list[Piece]) -> tuple[list[Piece], list[Piece]]:
    count = -(-len(pieces) // HELD_OUT) if len(pieces) >= FEWEST_TO_HOLD_OUT else 0
    return pieces[count:], pieces[:count]


def _amount(batches: Sequence[Batch]) -> str:
    count = sum(len(arrays_in(batch.inputs)[0]) for batch in batches)
    return f"{count} sample{'s' * (count > 1)}"
