"""Makes the parameters that a layer gets. They live where its weights do, and are frozen alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mxops._core import Array
from mxops.nn._learned import LOWS, ChannelQuantizer, LearnedQuantizer
from mxops.nn._sites import Site
from mxops.nn._trees import assign

from mxnet import gluon


def weight_quantizer(sites: Sequence[Site], bits: int, axis: int, steps: Array) -> LearnedQuantizer:
    """Several sites share it, if they share their weights."""
    weight = _weight_of(sites[0])
    prefix = f"{weight.name}_" if sites[1:] else f"{sites[0].label}_w_"
    return _started(LearnedQuantizer(bits, signed=True, axis=axis, prefix=prefix), weight, steps)


def input_quantizer(
    site: Site, call: int | None, step: Any, lows: Array | None, **levels: Any
) -> LearnedQuantizer:
    role = f"x{'' if call is None else call}_"
    prefix = f"{site.label}_{role}"
    if lows is None:
        quantizer = LearnedQuantizer(**levels, prefix=prefix)
    else:
        constant = _constant(site, role + LOWS, lows)
        quantizer = ChannelQuantizer(levels["bits"], constant, prefix)
    return _started(quantizer, _weight_of(site), step)


def input_gain(site: Site, gains: Array) -> gluon.Parameter:
    return _constant(site, "x_gain", gains)


def bias(site: Site, values: Array) -> gluon.Parameter:
    return _parameter(site, "added_bias", values, grad_req=_weight_of(site).grad_req)


def _constant(site: Site, role: str, values: Array) -> gluon.Parameter:
    """The multipliers keep it so in a net that is imported again."""
    return _parameter(site, role, values, differentiable=False, lr_mult=0.0, wd_mult=0.0)


def _parameter(site: Site, role: str, values: Array, **options: Any) -> gluon.Parameter:
    weight = _weight_of(site)
    name = f"{site.label}_{role}"
    parameter = gluon.Parameter(name, shape=values.shape, dtype=weight.dtype, **options)
    parameter.initialize("zeros", weight.list_ctx())
    assign(parameter, values)
    return parameter


def _started(quantizer: LearnedQuantizer, weight: gluon.Parameter, steps: Any) -> LearnedQuantizer:
    quantizer.cast(weight.dtype)
    quantizer.log_step.grad_req = weight.grad_req
    quantizer.log_step.initialize(ctx=weight.list_ctx())
    quantizer.set_step(steps)
    return quantizer


def _weight_of(site: Site) -> gluon.Parameter:
    assert site.weight is not None
    return site.weight
