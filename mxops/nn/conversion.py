"""Turning a float model into a low-bit one."""

from __future__ import annotations

from collections.abc import Iterable

from mxops.nn import inline_relu
from mxops.nn.blocks import QActivation
from mxops.nn.layers import QConv1D, QConv2D, QConv3D, QDense, QuantizedLayer
from mxops.nn.trees import copy_model, walk
from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeActivationProp,
    QuantizeGradientProp,
    QuantizeWeightProp,
)

from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo.vision.mobilenet import RELU6

COUNTERPARTS = {nn.Dense: QDense, nn.Conv1D: QConv1D, nn.Conv2D: QConv2D, nn.Conv3D: QConv3D}
LAST_LAYER = "the last layer"
WEIGHTED = (nn.Dense, nn.conv_layers._Conv)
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
    keeps that block and all inside it. The copy needs training to regain its accuracy.
    """
    if not isinstance(net, gluon.Block):
        raise TypeError(f"convert takes a Gluon Block, got {type(net).__name__}")
    weight_bits = QuantizeWeightProp(bits=weight_bits, per=per).bits
    act_bits = QuantizeActivationProp(bits=act_bits).bits
    grad_bits = QuantizeGradientProp(bits=grad_bits).bits
    net = copy_model(net)
    skipped = _skipped(net, [skip] if isinstance(skip, str) else list(skip or ()))
    last = next((block for block, reason in skipped.items() if reason == LAST_LAYER), None)

    left = []
    for path, block in walk(net):
        reasons = []
        if _has_weights(block) and min(weight_bits, grad_bits) != FULL_PRECISION:
            reasons.append(
                skipped.get(block) or _quantize_layer(block, weight_bits, per, grad_bits)
            )
        if _has_activation(block) and act_bits != FULL_PRECISION:
            reasons.append(skipped.get(block) or _quantize_activation(block, act_bits, last))
        left += [(block.name or path, reason) for reason in reasons if reason]
    if verbose:
        # The graph shows what the blocks could not, such as x.relu().
        reported = tuple(f"{name}_" for name, _ in left if name)
        relus = inline_relu.remaining_relus(net) if act_bits != FULL_PRECISION else []
        left += [
            (name, "a ReLU in a block's own code")
            for name in relus
            if not name.startswith(reported)
        ]
        print("Left in float:")
        print("\n".join(f"  {name}: {reason}" for name, reason in left) or "  nothing")
    return net


def _skipped(net: gluon.Block, skip: list[str]) -> dict[gluon.Block, str]:
    paths = list(walk(net))
    blocks = [block for _, block in paths]
    layers = [block for block in blocks if isinstance(block, WEIGHTED)]
    reasons = {}
    for entry in skip:
        if entry == "first":
            reasons.update(dict.fromkeys(layers[:1], "the first layer"))
        elif entry == "last":
            for last in layers[-1:]:
                reasons.update(dict.fromkeys(blocks[blocks.index(last) :], "after the last layer"))
                reasons[last] = LAST_LAYER
        else:
            named = [block for path, block in paths if entry in (path, block.name)]
            if not named:
                raise ValueError(
                    f"skip names no block of this net: {entry!r}. It takes 'first', 'last', or a "
                    f"name or path; the layers are {', '.join(layer.name for layer in layers)}"
                )
            for block in named:
                reasons.update((inner, "named in skip") for _, inner in walk(block))
    return reasons


def _has_weights(block: gluon.Block) -> bool:
    return any(name.endswith("weight") for name in block.params)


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
