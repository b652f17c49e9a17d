"""Translates the 1-bit operators of BMXNet 1, which stock MXNet cannot load, into ours and its own.

A layer takes the sign of its input after zero padding, so it pads with +1. It returns the number of
signs that agree, ``(dot + fan_in) / 2``.
"""

from __future__ import annotations

import math
from typing import Any

from mxops._core.literals import parse
from mxops._core.parameters import integers
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Graph, Node, make_node, make_variable

import mxnet as mx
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


def translate(
    graph: Graph, params: dict[str, Any], word_bits: int | None = None
) -> tuple[Graph, dict[str, Any]]:
    """Binarized weights become float32 arrays of -1 and +1."""
    if word_bits not in (None, *WORD_BITS):
        raise ValueError(f"word_bits must be 32 or 64, got {word_bits!r}")
    translator = _Translator(graph, params, word_bits)
    return graph.rewrite(translator.replace), translator.params


class _Translator:
    def __init__(self, graph: Graph, params: dict[str, Any], word_bits: int | None) -> None:
        self.stored, self.params, self.word_bits = params, dict(params), word_bits
        self.names = graph.names()
        self.signs: dict[Entry, Entry] = {}

    def replace(self, graph: Graph, index: int, node: Node) -> Entry | None:
        if node["op"] not in OPERATORS:
            return None
        try:
            _check(node)
            if node["op"] != ACTIVATION:
                return self._layer(graph, node)
            data: Entry = node["inputs"][0]
            if _flag(node, "backward_only"):
                return graph.add(make_node("_copy", node["name"], [data]))
            signs = graph.add(make_node(CUSTOM, node["name"], [data], op_type=SIGN))
            return self.signs.setdefault(signs, signs)
        except ValueError as error:
            raise ValueError(f"BMXNet's {node['op']} {node['name']!r}: {error}") from None

    def _layer(self, graph: Graph, node: Node) -> Entry:
        def add(op: str, role: str, *inputs: Entry, **attrs: str) -> Entry:
            name = self.names.new(f"{node['name']}_{role}")
            return graph.add(make_node(op, name, inputs, **attrs))

        data, weight, *bias = node["inputs"]
        fan_in = self._read_weights(node, graph.nodes[weight[0]])
        if data not in self.signs:
            self.signs[data] = add(CUSTOM, "input", data, op_type=SIGN)
        data = self.signs[data]
        pad = _integers(node, "pad") if "pad" in node["attrs"] else ()
        if any(pad):
            # MXNet pads only arrays of two or three spatial axes.
            lacks_axis = len(pad) == 1
            data = add("expand_dims", "row", data, axis="2") if lacks_axis else data
            widths = (0, 0) * (2 + lacks_axis) + tuple(width for width in pad for _ in range(2))
            data = add(
                "Pad", "pad", data, mode="constant", constant_value="1", pad_width=str(widths)
            )
            data = add("squeeze", "line", data, axis="2") if lacks_axis else data
        dot = add(
            "Convolution" if node["op"] == CONVOLUTION else "FullyConnected",
            "dot",
            data,
            add(CUSTOM, "signs", weight, op_type=SIGN),
            *(add("_mul_scalar", "doubled", each, scalar="2") for each in bias),
            no_bias=str(not bias),
            **{key: value for key, value in node["attrs"].items() if key in KEPT_ATTRIBUTES},
        )
        doubled = add("_plus_scalar", "agreements", dot, scalar=str(fan_in))
        return graph.add(make_node("_mul_scalar", node["name"], [doubled], scalar="0.5"))

    def _read_weights(self, node: Node, variable: Node) -> int:
        """Returns the fan-in."""
        name = variable["name"]
        if variable["op"] != VARIABLE or name not in self.stored:
            raise ValueError(f"its weights {name!r} are not among the parameters")
        if _flag(node, "binarized_weights_only"):
            signs = _signs(node, self.stored[name].asnumpy(), self.word_bits)
            self.params[name] = mx.nd.array(signs, mx.cpu(), "float32")
        variable["attrs"].update(make_variable(name, self.params[name])["attrs"])
        return math.prod(self.params[name].shape[1:])


def _check(node: Node) -> None:
    for key, supported in SUPPORTED.items():
        value = str(node["attrs"].get(key, supported[0]))
        if value.lower() not in supported:
            raise ValueError(f"{key}={value} is not supported, only {' or '.join(supported)}")
    if len(node["inputs"]) not in ((1,) if node["op"] == ACTIVATION else (2, 3)):
        raise ValueError(f"it cannot have {len(node['inputs'])} inputs")


def _flag(node: Node, key: str) -> bool:
    return bool(parse(str(node["attrs"].get(key, False))))


def _integers(node: Node, key: str, least: int = 0) -> tuple[int, ...]:
    try:
        return integers(parse(str(node["attrs"][key])), least)
    except (KeyError, ValueError):
        raise ValueError(f"its {key} is missing or damaged") from None


def _signs(node: Node, words: Any, word_bits: int | None) -> Any:
    """The lowest bit comes first, and 1 is +1. A dense layer has a word of each unit in turn."""
    bits = np.unpackbits(np.frombuffer(words.tobytes(), np.uint8), bitorder="little")
    if node["op"] == CONVOLUTION:
        shape = (*_integers(node, "num_filter", 1), -1, *_integers(node, "kernel", 1))
    else:
        # Only a converter with 64-bit words wrote elements of that size.
        word_bits = word_bits or (64 if words.itemsize == 8 else None)
        if word_bits is None:
            raise ValueError(
                "the file does not say how long the words of its binarized weights are; give "
                "word_bits (--word-bits), 32 or 64, as the converter that wrote it was built"
            )
        if 8 * words.itemsize > word_bits:
            raise ValueError(f"word_bits is {word_bits}, but its weights are in 64-bit words")
        shape = (-1, *_integers(node, "num_hidden", 1), word_bits)
    if bits.size == 0 or bits.size % -math.prod(shape):
        raise ValueError(f"its {bits.size} binarized weights do not fit its attributes")
    signs = 2 * bits.reshape(shape).astype(np.float32) - 1
    return signs if node["op"] == CONVOLUTION else signs.swapaxes(0, 1).reshape(shape[1], -1)
