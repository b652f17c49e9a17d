"""What a node does, in whichever of MXNet's spellings. `of` gives None for another kind."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from mxops._core import UNKNOWN, Array, Operator, Rearrangement, Reduction, Shape, literals
from mxops._graph.graph import CUSTOM, VARIABLE, Node, Value
from mxops.ops.clip import ClipProp
from mxops.ops.debug import DebugProp
from mxops.ops.fake_quantize import FakeQuantizeChannelsProp, StepQuantizer
from mxops.ops.pixel_shuffle import PixelShuffleProp
from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeActivationProp,
    QuantizeGradientProp,
    QuantizeWeightProp,
    SignProp,
)
from mxops.ops.tanh import TanhProp

import numpy as np

IDENTITIES = {"_copy", "_np_copy", "BlockGrad", "_contrib_gradientmultiplier"}
IDENTITIES |= {"_identity_with_attr_like_rhs"}
TRANSPOSES = {"transpose", "_np_transpose", "SwapAxis"}
RESHAPES = {"Flatten", "Reshape", "expand_dims", "squeeze"}
RESHAPES |= {"_np_reshape", "_npx_reshape", "_np_squeeze"}
BATCH_NORMS = {"BatchNorm", "BatchNorm_v1", "_contrib_SyncBatchNorm"}
BATCH_NORM_WITH_RELU = "_contrib_BatchNormWithReLU"
ARITHMETIC = {
    op: sign
    for sign, ops in {
        "+": "elemwise_add broadcast_add _npi_add add_n _plus_scalar _npi_add_scalar",
        "-": "elemwise_sub broadcast_sub _npi_subtract _minus_scalar _npi_subtract_scalar",
        "*": "elemwise_mul broadcast_mul _npi_multiply _mul_scalar _npi_multiply_scalar",
        "/": "elemwise_div broadcast_div _npi_true_divide _div_scalar _npi_true_divide_scalar",
    }.items()
    for op in ops.split()
}
RANDOM_PREFIXES = ("_random_", "_sample_", "_shuffle", "_npi_uniform", "_npi_normal", "_npi_choice")
SELECTIONS = {"argmax", "argmin", "argsort", "topk"}
SELECTIONS |= {"_contrib_box_nms", "_contrib_MultiBoxDetection"}
JUMPS = {"ceil", "fix", "floor", "rint", "round", "sign", "trunc", "one_hot", "take", "Embedding"}
JUMPS |= {"ROIPooling", "_contrib_round_ste", "_contrib_sign_ste", *SELECTIONS}
WORDS_OF_JUMPS = {"equal", "greater", "lesser", "logical", "mod", "rmod"}


@dataclass(frozen=True)
class Clip:
    low: float = -math.inf
    high: float = math.inf

    @property
    def rectifies(self) -> bool:
        """As a ReLU does, with or without a ceiling."""
        return self.low == 0 < self.high

    @classmethod
    def of(cls, node: Node) -> Clip | None:
        if isinstance(node.operator, ClipProp):
            low, high = node.operator.a_min, node.operator.a_max
            return cls(-math.inf if low is None else low, math.inf if high is None else high)
        if node.op == "clip" and node.settings["a_min"] <= node.settings["a_max"]:
            return cls(node.settings["a_min"], node.settings["a_max"])
        if node.op in ("_maximum_scalar", "_minimum_scalar"):
            return cls(**{"low" if "max" in node.op else "high": node.settings["scalar"]})
        is_activation = node.op == "Activation" and node.settings["act_type"] == "relu"
        return RELU if is_activation or node.op in ("relu", "_npx_relu") else None

    def then(self, other: Clip) -> Clip:
        return Clip(*(min(max(bound, other.low), other.high) for bound in (self.low, self.high)))


RELU = Clip(0)


@dataclass(frozen=True)
class Affine:
    """``data * gain + shift``. Those two are in float64: scalars, or vectors along axis 1."""

    data: Value
    gain: Array
    shift: Array

    @classmethod
    def of(cls, node: Node) -> Affine | None:
        if not node.output.dtype.startswith("float"):
            return None
        if node.op in BATCH_NORMS:
            return cls._of_batch_norm(node)
        if not (sign := ARITHMETIC.get(node.op)):
            return None
        data, *others = node.inputs
        if others and data.constant is not None and sign in "+*":
            data, *others = node.inputs[::-1]
        if node.op.endswith("_scalar"):
            number = np.array(node.settings["scalar"])
        elif len(others) != 1 or not _is_by_channel(others[0], data):
            return None
        else:
            number = np.asarray(others[0].constant, float).squeeze()
        if not np.isfinite(number).all() or (sign == "/" and not number.all()):
            return None
        if sign in "+-":
            return cls(data, np.ones(()), number if sign == "+" else -number)
        return cls(data, number if sign == "*" else 1 / number, np.zeros(()))

    @property
    def is_gain(self) -> bool:
        """Whether it only multiplies by positive numbers."""
        return not self.shift.any() and bool((self.gain > 0).all())

    @classmethod
    def _of_batch_norm(cls, node: Node) -> Affine | None:
        (data, *state), settings = node.inputs, node.settings
        is_on_axis_1 = settings.get("axis", 1) in (1, 1 - len(data.shape))
        is_known = all(value.constant is not None for value in state)
        if not is_on_axis_1 or not is_known or settings["output_mean_var"]:
            return None
        gamma, beta, mean, variance = (np.asarray(value.constant, float) for value in state)
        gain = (1 if settings["fix_gamma"] else gamma) / (variance + settings["eps"]) ** 0.5
        return cls(data, gain, beta - gain * mean)


def _is_by_channel(operand: Value, data: Value) -> bool:
    """Whether it is a constant with one number, or one for each channel of the data."""
    if operand.constant is None or not data.shapes or operand.dtype != data.dtype:
        return False
    aligned = zip(reversed(range(len(data.shape))), reversed(operand.constant.shape))
    fits = all(extent == 1 or (axis == 1 and extent == data.shape[1]) for axis, extent in aligned)
    return fits and operand.constant.ndim <= len(data.shape)


@dataclass(frozen=True)
class Add:
    """Of two arrays of one shape."""

    left: Value
    right: Value

    @classmethod
    def of(cls, node: Node) -> Add | None:
        kinds = {(value.dtype, value.shapes) for value in node.inputs}
        is_plain = len(node.inputs) == 2 and len(kinds) == 1 and node.inputs[0].shapes
        return cls(*node.inputs) if ARITHMETIC.get(node.op) == "+" and is_plain else None


@dataclass(frozen=True)
class Concat:
    axis: int

    @classmethod
    def of(cls, node: Node) -> Concat | None:
        axis = None
        if node.op in ("Concat", "_rnn_param_concat"):
            axis = node.settings["dim"]
        elif node.op == "_npi_concatenate":  # It is registered with the fields of Concat.
            axis = literals.parse(node.attributes.get("axis", "0"))
        return cls(axis + len(node.output.shape) * (axis < 0)) if isinstance(axis, int) else None

    def pieces(self, value: Value) -> list[Value]:
        """What is joined into it, through all concatenations on this axis."""
        if Concat.of(value.producer) != self:
            return [value]
        return [piece for branch in value.producer.inputs for piece in self.pieces(branch)]


@dataclass(frozen=True)
class Pad:
    widths: Shape | None
    """For each axis of the image. None unless they are the same on both sides."""
    value: float | None
    """None if it pads with the image's own values."""

    @classmethod
    def of(cls, node: Node) -> Pad | None:
        if node.op != "Pad":
            return None
        widths, is_constant = node.settings["pad_width"], node.settings["mode"] == "constant"
        is_even = widths[::2] == widths[1::2] and not any(widths[:4])
        value = node.settings["constant_value"] if is_constant else None
        return cls(widths[4::2] if is_even else None, value)


@dataclass(frozen=True)
class Pool:
    """A window that slides over an image with its channels first."""

    kind: str
    kernel: Shape
    stride: Shape
    pad: Shape
    rounds_up: bool
    counts_padding: bool

    @classmethod
    def of(cls, node: Node) -> Pool | None:
        given = node.settings if node.op == "Pooling" else {}
        if not given or given["global_pool"] or given["pooling_convention"] == "same":
            return None
        window = given["pool_type"], given["kernel"], given["stride"], given["pad"]
        flags = given["pooling_convention"] == "full", given["count_include_pad"] is not False
        return None if (given["layout"] or "").endswith("C") else cls(*window, *flags)


@dataclass(frozen=True)
class PixelShuffle:
    """Of images whose channels come first, and are of a known number."""

    factors: tuple[int, int]
    order: str

    @classmethod
    def of(cls, node: Node) -> PixelShuffle | None:
        prop = node.operator
        if not isinstance(prop, PixelShuffleProp) or prop.layout == "NHWC":
            return None
        shape = node.inputs[0].shape
        is_plain = len(shape) == 4 and shape[1] != UNKNOWN
        return cls((prop.factor[0], prop.factor[-1]), prop.order) if is_plain else None


@dataclass(frozen=True)
class Linear:
    """A dense layer, a convolution, or a transposed one."""

    data: Value
    weight: Value
    bias: Value | None
    is_dense: bool
    is_transposed: bool
    has_channels_last: bool
    """Of an output with more than two axes."""

    @classmethod
    def of(cls, node: Node) -> Linear | None:
        if node.op not in ("FullyConnected", "Convolution", "Deconvolution"):
            return None
        (data, weight, *bias), is_dense = node.inputs, node.op == "FullyConnected"
        layout = node.settings.get("layout") or ""
        is_last = len(node.output.shape) > 2 if is_dense else layout.endswith("C")
        is_transposed = node.op == "Deconvolution"
        return cls(data, weight, bias[0] if bias else None, is_dense, is_transposed, is_last)

    @property
    def weight_quantizer(self) -> Quantize | None:
        found = (Quantize.of(value.producer) for value in weight_chain(self.weight))
        return next(filter(None, found), None)


@dataclass(frozen=True)
class Quantize:
    operator: Operator
    bits: int

    @classmethod
    def of(cls, node: Node) -> Quantize | None:
        kinds = (SignProp, QuantizeActivationProp, QuantizeWeightProp, StepQuantizer)
        if not isinstance(operator := node.operator, kinds):
            return None
        return cls(operator, getattr(operator, "bits", 1))

    @property
    def is_pointwise(self) -> bool:
        """Whether it treats each element alike, wherever that is and whatever the others are."""
        has_axis = getattr(self.operator, "axis", None) is not None
        others = QuantizeWeightProp, FakeQuantizeChannelsProp
        return not has_axis and not isinstance(self.operator, others)

    @property
    def treats_pixels_alike(self) -> bool:
        """With the channels first."""
        return self.is_pointwise or isinstance(self.operator, FakeQuantizeChannelsProp)

    @property
    def keeps_zero(self) -> bool:
        return not getattr(self.operator, "is_binary", isinstance(self.operator, SignProp))


def weight_chain(weight: Value) -> list[Value]:
    """From the weights in use, back through quantizers, to what they are made from."""
    chain = [weight]
    while is_identity(chain[-1].producer) or Quantize.of(chain[-1].producer):
        chain.append(chain[-1].producer.inputs[0])
    return chain


def is_identity(node: Node) -> bool:
    """At inference, for its first input."""
    if quantizer := Quantize.of(node):
        return quantizer.bits == FULL_PRECISION
    if node.op == "Dropout":
        return not is_random(node)
    return node.op in IDENTITIES or isinstance(node.operator, (DebugProp, QuantizeGradientProp))


def is_packed(nodes: Iterable[Node]) -> bool:
    return any(node.operator and node.operator.for_inference_only for node in nodes)


def is_max_pooling(node: Node) -> bool:
    return node.op == "Pooling" and node.settings["pool_type"] == "max"


def keeps_levels(node: Node) -> bool:
    """Whether it only picks or moves the values of its first input."""
    return node.op in RESHAPES or is_max_pooling(node) or is_identity(node)


def source_of_levels(value: Value) -> Node:
    while keeps_levels(value.producer):
        value = value.producer.inputs[0]
    return value.producer


def is_random(node: Node) -> bool:
    if node.op == "Dropout":
        return bool(node.settings["mode"] == "always")
    return node.op.startswith(RANDOM_PREFIXES)


def has_open_extent(node: Node) -> bool:
    """For a source such as ``zeros``, which may leave its batch size to be inferred."""
    is_source = node.op != VARIABLE and not node.inputs
    return is_source and min(node.settings.get("shape") or (1,)) <= 0


def can_jump(node: Node) -> bool:
    """Whether the least change of an input may change the output by much."""
    if node.op == CUSTOM:
        is_smooth = isinstance(node.operator, (Rearrangement, Reduction, ClipProp, TanhProp))
        return not is_smooth and not is_identity(node)
    if node.op == "Cast":
        return "float" not in node.attributes["dtype"]
    return node.op in JUMPS or is_random(node) or not WORDS_OF_JUMPS.isdisjoint(node.op.split("_"))
