"""Turning a float model into a low-bit one with DoReFa's quantizers."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import ExitStack

from mxops.nn import _inline_relu as inline_relu
from mxops.nn import _reports as reports
from mxops.nn._blocks import QActivation
from mxops.nn._conversion_checks import float_activations, trace, unnormalized_layers
from mxops.nn._layers import COUNTERPARTS, QuantizedLayer
from mxops.nn._trees import (
    WEIGHTED,
    blocks_in,
    blocks_named,
    copy_model,
    has_weights,
    walk,
    without_hooks,
)
from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeActivationProp,
    QuantizeGradientProp,
    QuantizeWeightProp,
)

from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6

OTHER_ACTIVATIONS = (nn.Activation, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.SELU, nn.GELU, nn.Swish)


def convert(
    net: gluon.Block,
    weight_bits: int,
    act_bits: int,
    skip: Iterable[str] = ("first", "last"),
    *,
    per: str = "tensor",
    grad_bits: int = FULL_PRECISION,
    verbose: bool = True,
) -> gluon.Block:
    """Returns a low-bit copy of `net` with the same weights, and prints what stayed in float.

    Dense and convolution layers become their Q counterparts, and ReLUs become `QActivation`. 32
    bits leaves that side as it is. In `skip`, "first" keeps the first layer's weights in float,
    "last" keeps the last layer and what follows it, and a block's name or path (``features.0``)
    keeps that block and all inside it. The copy needs a BatchNorm after each converted layer, and
    training. To keep a trained model's accuracy, use `quantize`.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"convert takes a Gluon Block, got {type(net).__name__}")
    weight_bits = QuantizeWeightProp(bits=weight_bits, per=per).bits
    act_bits = QuantizeActivationProp(bits=act_bits).bits
    grad_bits = QuantizeGradientProp(bits=grad_bits).bits
    net = copy_model(net)
    skipped = _skipped(net, [skip] if isinstance(skip, str) else list(skip or ()))
    last = next((block for block, why in skipped.items() if why == reports.LAST_LAYER), None)

    left = []
    for path, block in walk(net):
        reasons = []
        if has_weights(block.params.values()) and min(weight_bits, grad_bits) != FULL_PRECISION:
            reasons.append(
                skipped.get(block) or _quantize_layer(block, weight_bits, per, grad_bits)
            )
        if _has_activation(block) and act_bits != FULL_PRECISION:
            reasons.append(skipped.get(block) or _quantize_activation(block, act_bits, last))
        left += [(block.name or path, reason) for reason in reasons if reason]

    with without_hooks(net):
        graph = trace(net)
    if act_bits != FULL_PRECISION:
        reported = tuple(f"{name}_" for name, _ in left if name)
        left += [
            (name, f"{kind} in a block's own code")
            for name, kind in float_activations(net, graph)
            if not f"{name}_".startswith(reported)
        ]
    if verbose:
        reports.print_left_in_float(dict.fromkeys(left))
    if weight_bits != FULL_PRECISION and (bare := unnormalized_layers(net, graph)):
        names = ", ".join(bare[:5]) + (f" and {len(bare) - 5} more" if bare[5:] else "")
        warnings.warn(
            f"no BatchNorm follows {names}. DoReFa's quantizers change the scale of a "
            "layer's output, so the copy may never regain its accuracy. mxops.nn.quantize keeps "
            "the scale.",
            stacklevel=2,
        )
    return net


def _order_of_use(net: gluon.Block) -> list[gluon.Block] | None:
    """A block for each call. None if the net does not run on symbols."""
    calls: list[gluon.Block] = []
    with without_hooks(net), ExitStack() as hooks:
        for block in blocks_in(net):
            hooks.enter_context(block.register_forward_pre_hook(lambda b, _: calls.append(b)))
        return None if trace(net) is None else calls


def _skipped(net: gluon.Block, skip: list[str]) -> dict[gluon.Block, str]:
    calls = _order_of_use(net)
    order = calls or [block for _, block in walk(net)]
    how = "" if calls else " in the order of registration; the order of use is unknown"
    places = [place for place, block in enumerate(order) if isinstance(block, WEIGHTED)]
    reasons: dict[gluon.Block, str] = {}
    for entry in skip:
        if entry == "first":
            reasons.update((order[place], reports.FIRST_LAYER) for place in places[:1])
        elif entry == "last":
            for place in places[-1:]:
                for block in order[place:]:
                    when = "also after" if block in order[:place] else "after"
                    reasons[block] = f"{when} the last layer{how}"
                reasons[order[place]] = reports.LAST_LAYER
        elif named := blocks_named(net, entry):
            reasons.update(dict.fromkeys(named, reports.NAMED_IN_SKIP))
        else:
            layers = (block.name for block in blocks_in(net) if isinstance(block, WEIGHTED))
            raise reports.unknown_name("skip", entry, layers)
    return reasons


def _is_relu(block: gluon.Block) -> bool:
    if type(block) is nn.HybridLambda:
        return bool(block._func_name == "relu")
    return type(block) is RELU6 or (type(block) is nn.Activation and block._act_type == "relu")


def _has_activation(block: gluon.Block) -> bool:
    is_activation = _is_relu(block) or isinstance(block, (QActivation, *OTHER_ACTIVATIONS))
    return is_activation or inline_relu.may_call_relu(block)


# These two return why they could not. They change a block's class rather than replace it, so that
# every reference to it, in whatever container, leads to the low-bit block.


def _quantize_layer(block: gluon.Block, weight_bits: int, per: str, grad_bits: int) -> str:
    block.__class__ = COUNTERPARTS.get(type(block), type(block))
    if not isinstance(block, QuantizedLayer):
        return f"{type(block).__name__} has no low-bit counterpart"
    if block.weight_quantizer is not None:
        return f"it keeps its own {block.weight_quantizer}"
    block.configure(weight_bits, per, grad_bits)
    return ""


def _quantize_activation(block: gluon.Block, bits: int, last: gluon.Block | None) -> str:
    if _is_relu(block) or type(block) is QActivation:
        block.__class__ = QActivation
        block.configure(bits)
    elif isinstance(block, OTHER_ACTIVATIONS):
        return f"{block} is not a ReLU"
    elif inline_relu.can_intercept(block):
        inline_relu.intercept(block, bits, until=last)
    elif inline_relu.names_own_relu(block):
        return "its own code calls a ReLU; use QActivation there"
    return ""
