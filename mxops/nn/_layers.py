"""Dense and convolution layers with low-bit weights, inputs and gradients."""

from __future__ import annotations

import re
from typing import Any

from mxops.nn._blocks import FakeQuantize, QuantizeActivation, QuantizeWeight, Sign
from mxops.nn._learned import LearnedQuantizer
from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeGradientProp,
    QuantizeWeightProp,
    quantize_gradient,
    quantize_weight,
)

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn


def bits_of_block(block: gluon.Block | None) -> int | None:
    """None unless the block is a quantizer that says how many bits it keeps."""
    if isinstance(block, (FakeQuantize, QuantizeActivation, QuantizeWeight, Sign)):
        return int(block.settings.get("bits", 1))
    bits = getattr(block, "bits", None)
    return bits if isinstance(bits, int) else None


class QuantizedLayer(gluon.HybridBlock):
    """Takes the arguments of its Gluon namesake, and these by keyword.

    `weight_bits` (1 unless given) and `per` go to `mxops.quantize_weight`. `weight_quantizer` is a
    block to use in its place, and `input_quantizer` a block for the layer's input. `grad_bits`
    quantizes the gradient that reaches the layer's output, before any activation. The parameters
    stay in float under Gluon's names, so float checkpoints load.
    """

    # A float layer that is given this class has these, without any call of __init__.
    weight_bits, per, grad_bits = FULL_PRECISION, "tensor", FULL_PRECISION
    weight_quantizer: gluon.HybridBlock | None = None
    input_quantizer: gluon.HybridBlock | None = None
    input_gain: gluon.Parameter | None = None
    """From `quantize`: a factor for each channel of the input, which the weights undo."""

    def __init__(
        self,
        *args: Any,
        weight_bits: int | None = None,
        per: str = "tensor",
        grad_bits: int = FULL_PRECISION,
        weight_quantizer: gluon.HybridBlock | None = None,
        input_quantizer: gluon.HybridBlock | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if weight_bits is None:
            weight_bits = 1 if weight_quantizer is None else FULL_PRECISION
        self.configure(weight_bits, per, grad_bits)
        if weight_quantizer is not None and (self.has_dorefa_weights or self.per != "tensor"):
            raise ValueError("weight_quantizer takes the place of weight_bits and per; drop those")
        self.set_quantizers(weight_quantizer, input_quantizer)

    def configure(self, weight_bits: int, per: str, grad_bits: int) -> None:
        weights = QuantizeWeightProp(bits=weight_bits, per=per)
        gradients = QuantizeGradientProp(bits=grad_bits)
        self.weight_bits, self.per, self.grad_bits = weights.bits, weights.per, gradients.bits
        self._clear_cached_op()

    def set_quantizers(
        self, weight_quantizer: gluon.HybridBlock | None, input_quantizer: gluon.HybridBlock | None
    ) -> None:
        given = {"weight_quantizer": weight_quantizer, "input_quantizer": input_quantizer}
        for name, block in given.items():
            if block is not None and not isinstance(block, gluon.HybridBlock):
                raise TypeError(f"{name} must be a HybridBlock, such as Sign(), got {block!r}")
            # Gluon lets no child give way to one of another type.
            self.__dict__.pop(name, None)
            self._children.pop(name, None)
            setattr(self, name, block)
            if isinstance(block, LearnedQuantizer):
                block.cast(self.weight.dtype)
        if isinstance(weight_quantizer, LearnedQuantizer):
            weight_quantizer.start_from(self.weight)
        self._clear_cached_op()

    @property
    def has_dorefa_weights(self) -> bool:
        return self.weight_bits != FULL_PRECISION

    def quantized(self, weight: Any) -> Any:
        """The weights that the layer computes with."""
        if self.weight_quantizer is not None:
            return self.weight_quantizer(weight)
        if self.has_dorefa_weights:
            return quantize_weight(weight, self.weight_bits, self.per, name="quantize_weight")
        return weight

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        raise NotImplementedError

    def hybrid_forward(
        self, F: Any, x: Any, weight: Any, bias: Any = None, input_gain: Any = None
    ) -> Any:
        if input_gain is not None:
            x = x * input_gain if mx.is_np_array() else F.broadcast_mul(x, input_gain, name="gain")
        if self.input_quantizer is not None:
            x = self.input_quantizer(x)
        quantized = self.quantized(weight)
        if quantized is not weight and _has_deferred_shape(weight):
            quantized = _with_shape_of(quantized, weight)
        output = self._linear(F, x, quantized, *([] if bias is None else [bias]))
        if self.grad_bits != FULL_PRECISION:
            output = quantize_gradient(output, self.grad_bits, name="quantize_gradient")
        return output if self.act is None else self.act(output)

    def __repr__(self) -> str:
        settings = f"weight_bits={self.weight_bits}"
        if self.weight_quantizer is not None:
            settings = f"weight_quantizer={self.weight_quantizer}"
        if self.per != "tensor":
            settings += f", per={self.per!r}"
        if self.input_quantizer is not None:
            settings += f", input_quantizer={self.input_quantizer}"
        if self.grad_bits != FULL_PRECISION:
            settings += f", grad_bits={self.grad_bits}"
        return f"{super().__repr__()[:-1]}, {settings})"


def _has_deferred_shape(weight: Any) -> bool:
    """A parameter's variable keeps the shape that it was made with, so the parameter can't say."""
    if not isinstance(weight, mx.sym.Symbol):
        return False
    return bool(re.search(r"\b0\b|-1", weight.as_nd_ndarray().attr("__shape__") or "0"))


def _with_shape_of(quantized: Any, weight: Any) -> Any:
    """Ties the two shapes, since stock MXNet infers none backwards through a Custom node.

    The operator is an in-place identity, and sends no gradient to its second input.
    """
    tied = mx.sym._internal._identity_with_attr_like_rhs(
        quantized.as_nd_ndarray(), weight.as_nd_ndarray(), name="quantized_weight"
    )
    return tied.as_np_ndarray() if type(quantized) is not mx.sym.Symbol else tied


class QDense(QuantizedLayer, nn.Dense):
    __doc__ = QuantizedLayer.__doc__

    def _alias(self) -> str:
        return "dense"

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        connect = F.npx.fully_connected if mx.is_np_array() else F.FullyConnected
        options = {"num_hidden": self._units, "flatten": self._flatten}
        return connect(x, *weights, no_bias=self.bias is None, name="fwd", **options)


class _QConv(QuantizedLayer):
    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        name = self._op_name
        convolve = getattr(F.npx, name.lower()) if mx.is_np_array() else getattr(F, name.title())
        return convolve(x, *weights, name="fwd", **self._kwargs)


class QConv1D(_QConv, nn.Conv1D):
    __doc__ = QuantizedLayer.__doc__


class QConv2D(_QConv, nn.Conv2D):
    __doc__ = QuantizedLayer.__doc__


class QConv3D(_QConv, nn.Conv3D):
    __doc__ = QuantizedLayer.__doc__


class QConv1DTranspose(_QConv, nn.Conv1DTranspose):
    pass


class QConv2DTranspose(_QConv, nn.Conv2DTranspose):
    pass


class QConv3DTranspose(_QConv, nn.Conv3DTranspose):
    pass


class QEmbedding(QuantizedLayer, nn.Embedding):
    act = None

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        look_up = F.npx.embedding if mx.is_np_array() else F.Embedding
        return look_up(x, *weights, name="fwd", **self._kwargs)


COUNTERPARTS = {nn.Dense: QDense, nn.Conv1D: QConv1D, nn.Conv2D: QConv2D, nn.Conv3D: QConv3D}
CALIBRATED_COUNTERPARTS = {
    **COUNTERPARTS,
    nn.Conv1DTranspose: QConv1DTranspose,
    nn.Conv2DTranspose: QConv2DTranspose,
    nn.Conv3DTranspose: QConv3DTranspose,
    nn.Embedding: QEmbedding,
}
"""Only `quantize` makes the further ones."""
