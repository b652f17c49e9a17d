"""Layers that are Gluon blocks: finding and changing them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from mxops._core import Array
from mxops.nn._layers import CALIBRATED_COUNTERPARTS, QuantizedLayer
from mxops.nn._learned import LearnedQuantizer
from mxops.nn._repeated_calls import QuantizerPerCall
from mxops.nn._sites import EMBEDDING, HAS_QUANTIZERS, Additions, Site, StoredNames
from mxops.nn._trees import assign

from mxnet import gluon
from mxnet.gluon import nn


@dataclass(eq=False)
class BlockSite(Site):
    def stored_names(self, path: str) -> StoredNames:
        start = re.escape(path)
        return StoredNames(
            rf"{start}weight_quantizer\.",
            rf"{start}input_quantizer\.(?:(\d+)\.)?",
            f"{start}input_gain",
            f"{start}bias",
        )

    def install(self, additions: Additions) -> None:
        block, quantizers = self.block, additions.input_quantizers
        if not isinstance(block, QuantizedLayer):
            # Every reference to the layer, in whatever container, then leads to the new one.
            block.__class__ = _low_bit_class(block)
        if len(quantizers) > 1:
            block.set_quantizers(additions.weight_quantizer, QuantizerPerCall(quantizers))
        else:
            block.set_quantizers(additions.weight_quantizer, next(iter(quantizers.values()), None))
        for key, parameter in (("input_gain", additions.input_gain), ("bias", additions.bias)):
            if parameter:
                setattr(block, key, parameter)
                block.params.update({parameter.name: parameter})
        if additions.bias and not isinstance(block, nn.Dense):
            block._kwargs["no_bias"] = False


def block_site(block: gluon.Block, path: str, earlier: Sequence[Site]) -> BlockSite:
    """Takes learned quantizers off the block, since it is to get new ones."""
    site = BlockSite(block.name or path, block, _obstacle(block))
    if site.obstacle:
        return site
    if isinstance(block, nn.Dense):
        site.op, attributes = "FullyConnected", {"num_hidden": block._units}
        attributes["flatten"] = block._flatten
    else:
        site.op = EMBEDDING if isinstance(block, nn.Embedding) else block._op_name.title()
        attributes = block._kwargs
    site.attributes = {key: str(each) for key, each in attributes.items() if key != "dtype"}
    site.weight, site.bias = block.weight, getattr(block, "bias", None)
    site.has_bias = site.bias is not None
    if isinstance(block, QuantizedLayer):
        block.set_quantizers(None, None)
        if gain := block._reg_params.pop("input_gain", None):
            if not any(each.weight is site.weight for each in earlier):  # They have the same gain.
                _fold_gain(site, gain.list_data()[0].asnumpy())
            del block.input_gain, block.params._params[gain.name]
    return site


def _fold_gain(site: Site, gains: Array) -> None:
    assert site.weight is not None
    geometry = site.geometry(gains.shape)
    filters = geometry.filters(site.weight.list_data()[0].asnumpy())
    assign(site.weight, geometry.weight(filters * gains.reshape(geometry.groups, 1, 1, -1)))


def _low_bit_class(block: gluon.Block) -> type | None:
    kind = type(block)
    for base, counterpart in CALIBRATED_COUNTERPARTS.items():
        runs_alike = kind.forward is base.forward and kind.hybrid_forward is base.hybrid_forward
        if issubclass(kind, base) and runs_alike:
            return counterpart if kind is base else type(kind.__name__, (counterpart, kind), {})
    return None


def _obstacle(block: gluon.Block) -> str:
    if isinstance(block, QuantizedLayer):
        own = filter(None, (block.weight_quantizer, block.input_quantizer))
        replaceable = all(isinstance(each, (LearnedQuantizer, QuantizerPerCall)) for each in own)
        return "" if replaceable and not block.has_dorefa_weights else HAS_QUANTIZERS
    if isinstance(block, nn.Embedding) and block._kwargs["sparse_grad"]:
        return "its gradient is sparse"
    return "" if _low_bit_class(block) else f"{type(block).__name__} has no low-bit counterpart"
