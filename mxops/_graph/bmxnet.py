"""Translates the 1-bit operators of BMXNet 1, which stock MXNet cannot load, into ours and its own.

A layer takes the sign of its input after zero padding, so it pads with +1. It returns the number of
signs that agree, ``(dot + fan_in) / 2``.
"""

from __future__ import annotations

import math

from mxops._core import Array
from mxops._core.literals import parse
from mxops._core.parameters import integers
from mxops._graph.graph import CUSTOM, Graph, Node, Value, stating

import numpy as np

ACTIVATION, CONVOLUTION, DENSE = OPERATORS = ("QActivation", "QConvolution", "QFullyConnected")
WORD_BITS = (32, 64)
SIGN = "mxops_sign"
KEPT_ATTRIBUTES = ("kernel", "stride", "dilate", "num_filter", "num_group", "num_hidden")
SUPPORTED = {
    "act_bit": ("1",),
    "weight_bit": ("1",),
    "scaling_mode": ("none", "backward"),
    "layout": ("none", "ncw", "nchw", "ncdhw"),
}


def translate(graph: Graph, word_bits: int | None = None) -> None:
    """The graph has its parameters. Binarized weights become float32 arrays of -1 and +1."""
    signs: dict[Value, Value] = {}
    unpacked: set[Value] = set()
    for node in graph:
        if node.op not in OPERATORS:
            continue
        try:
            _check(node)
            data, *parameters = node.inputs
            if node.op != ACTIVATION:
                if parameters[0] not in unpacked:
                    _read_weights(node, parameters[0], word_bits)
                    unpacked.add(parameters[0])
                if data not in signs:
                    signs[data] = graph.add(CUSTOM, f"{node.name}_input", data, op_type=SIGN)
                _translate_layer(graph, node, signs[data])
            elif _flag(node, "backward_only"):
                node.become("_copy", data)
            else:
                node.become(CUSTOM, data, op_type=SIGN)
                signs[node.output] = node.output
        except ValueError as error:
            raise ValueError(f"BMXNet's {node.op} {node.name!r}: {error}") from None


def _translate_layer(graph: Graph, node: Node, data: Value) -> None:
    def add(op: str, role: str, *inputs: Value, **attributes: object) -> Value:
        return graph.add(op, f"{node.name}_{role}", *inputs, **attributes)

    weight, *bias = node.inputs[1:]
    pad = _integers(node, "pad") if "pad" in node.attributes else ()
    if any(pad):
        # MXNet pads only arrays of two or three spatial axes.
        lacks_axis = len(pad) == 1
        data = add("expand_dims", "row", data, axis=2) if lacks_axis else data
        widths = (0, 0) * (2 + lacks_axis) + tuple(width for width in pad for _ in range(2))
        data = add("Pad", "pad", data, mode="constant", constant_value=1, pad_width=widths)
        data = add("squeeze", "line", data, axis=2) if lacks_axis else data
    dot = add(
        "Convolution" if node.op == CONVOLUTION else "FullyConnected",
        "dot",
        data,
        add(CUSTOM, "signs", weight, op_type=SIGN),
        *(add("_mul_scalar", "doubled", each, scalar=2) for each in bias),
        no_bias=not bias,
        **{key: text for key, text in node.attributes.items() if key in KEPT_ATTRIBUTES},
    )
    fan_in = np.asarray(weight.constant)[0].size
    node.become("_mul_scalar", add("_plus_scalar", "agreements", dot, scalar=fan_in), scalar=0.5)


def _read_weights(node: Node, weight: Value, word_bits: int | None) -> None:
    if weight.constant is None:
        raise ValueError(f"its weights {weight.name!r} are not among the parameters")
    if _flag(node, "binarized_weights_only"):
        weight.constant = _signs(node, weight.constant, word_bits)
    weight.producer.set(**stating(weight.constant))


def _check(node: Node) -> None:
    for key, supported in SUPPORTED.items():
        value = str(node.attributes.get(key, supported[0]))
        if value.lower() not in supported:
            raise ValueError(f"{key}={value} is not supported, only {' or '.join(supported)}")
    if len(node.inputs) not in ((1,) if node.op == ACTIVATION else (2, 3)):
        raise ValueError(f"it cannot have {len(node.inputs)} inputs")


def _flag(node: Node, key: str) -> bool:
    return bool(parse(str(node.attributes.get(key, False))))


def _integers(node: Node, key: str, least: int = 0) -> tuple[int, ...]:
    try:
        return integers(parse(str(node.attributes[key])), least)
    except (KeyError, ValueError):
        raise ValueError(f"its {key} is missing or damaged") from None


def _signs(node: Node, words: Array, word_bits: int | None) -> Array:
    """The lowest bit comes first, and 1 is +1. A dense layer has a word of each unit in turn."""
    # BMXNet's converter gives each word an element of its own size.
    stored_bits = 8 * words.itemsize
    if stored_bits not in WORD_BITS:
        raise ValueError(f"its binarized weights cannot be of dtype {words.dtype}")
    if word_bits not in (None, stored_bits):
        raise ValueError(
            f"word_bits is {word_bits}, but its weights are in {stored_bits}-bit words, as their "
            f"dtype {words.dtype} shows"
        )
    bits = np.unpackbits(np.frombuffer(words.tobytes(), np.uint8), bitorder="little")
    if node.op == CONVOLUTION:
        shape = (*_integers(node, "num_filter", 1), -1, *_integers(node, "kernel", 1))
    else:
        shape = (-1, *_integers(node, "num_hidden", 1), stored_bits)
    if bits.size == 0 or bits.size % -math.prod(shape):
        raise ValueError(f"its {bits.size} binarized weights do not fit its attributes")
    signs = 2 * bits.reshape(shape).astype(np.float32) - 1
    return signs if node.op == CONVOLUTION else signs.swapaxes(0, 1).reshape(shape[1], -1)
