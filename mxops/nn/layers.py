"""Dense and convolution layers with low-bit weights and gradients."""

from __future__ import annotations

from typing import Any

from mxops.ops.quantize import (
    FULL_PRECISION,
    QuantizeGradientProp,
    QuantizeWeightProp,
    quantize_gradient,
    quantize_weight,
)

import mxnet as mx
from mxnet.gluon import nn


class QuantizedLayer(mx.gluon.HybridBlock):
    """Takes the arguments of its Gluon namesake, and these by keyword.

    `weight_bits` and `per` go to `mxops.quantize_weight`. `grad_bits` quantizes the gradient that
    reaches the layer's output, before any activation. The parameters stay in float under Gluon's
    names, so float checkpoints load.
    """

    def __init__(
        self,
        *args: Any,
        weight_bits: int = 1,
        per: str = "tensor",
        grad_bits: int = FULL_PRECISION,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.configure(weight_bits, per, grad_bits)

    def configure(self, weight_bits: int, per: str, grad_bits: int) -> None:
        weights = QuantizeWeightProp(bits=weight_bits, per=per)
        gradients = QuantizeGradientProp(bits=grad_bits)
        self.weight_bits, self.per, self.grad_bits = weights.bits, weights.per, gradients.bits
        self._clear_cached_op()

    @property
    def _input_size_is_deferred(self) -> bool:
        raise NotImplementedError

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        raise NotImplementedError

    def hybrid_forward(self, F: Any, x: Any, weight: Any, bias: Any = None) -> Any:
        quantized = quantize_weight(weight, self.weight_bits, self.per, name="quantize_weight")
        if self._input_size_is_deferred and isinstance(weight, mx.sym.Symbol):
            quantized = _with_shape_of(quantized, weight)
        output = self._linear(F, x, quantized, *([] if bias is None else [bias]))
        if self.grad_bits != FULL_PRECISION:
            output = quantize_gradient(output, self.grad_bits, name="quantize_gradient")
        return output if self.act is None else self.act(output)

    def __repr__(self) -> str:
        settings = f"weight_bits={self.weight_bits}"
        if self.per != "tensor":
            settings += f", per={self.per!r}"
        if self.grad_bits != FULL_PRECISION:
            settings += f", grad_bits={self.grad_bits}"
        return f"{super().__repr__()[:-1]}, {settings})"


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

    @property
    def _input_size_is_deferred(self) -> bool:
        return bool(self._in_units <= 0)

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        connect = F.npx.fully_connected if mx.is_np_array() else F.FullyConnected
        options = {"num_hidden": self._units, "flatten": self._flatten}
        return connect(x, *weights, no_bias=self.bias is None, name="fwd", **options)


class _QConv(QuantizedLayer):
    @property
    def _input_size_is_deferred(self) -> bool:
        return bool(self._in_channels <= 0)

    def _linear(self, F: Any, x: Any, *weights: Any) -> Any:
        convolve = F.npx.convolution if mx.is_np_array() else F.Convolution
        return convolve(x, *weights, name="fwd", **self._kwargs)


class QConv1D(_QConv, nn.Conv1D):
    __doc__ = QuantizedLayer.__doc__


class QConv2D(_QConv, nn.Conv2D):
    __doc__ = QuantizedLayer.__doc__


class QConv3D(_QConv, nn.Conv3D):
    __doc__ = QuantizedLayer.__doc__
