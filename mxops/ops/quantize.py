"""The quantizers of DoReFa-Net (Zhou et al., arXiv 1606.06160), and sign.

With ``n = 2**bits - 1``, ``q(v) = round(v * n) / n``, and ties go to even.
"""

from __future__ import annotations

from typing import Annotated

from mxops._core import Data, Launch, Operator, Saved, Shape, Tensor, apply, elementwise
from mxops._core.literals import Literal
from mxops._core.parameters import integer, literal, one_of, require
from mxops._core.reduction import grouping
from mxops.ops.clip import gradient_within
from mxops.ops.tanh import tanh_slope

FULL_PRECISION = 32
NOISE_MODULUS = 2**25 - 39
"""A prime whose square is exact in float64."""


def _bits(value: Literal) -> int:
    bits = integer(value, least=1)
    require(bits <= 16 or bits == FULL_PRECISION)
    return bits


def _binary_sign(x: Tensor) -> Tensor:
    return (x < 0).choose(-1, x.equals(x).choose(1, x))


def _noise(like: Tensor, seed: int) -> Tensor:
    """Uniform in (-1/2, 1/2): a hash of the seed and the position, in exact float64 arithmetic."""
    positions = like.positions()
    state = positions % NOISE_MODULUS
    page = (positions - state) / NOISE_MODULUS
    for shift in (0, 13, 26, 39):
        state = (state * state + positions + page + (seed >> shift) % 2**25) % NOISE_MODULUS
    return ((state + 0.5) / NOISE_MODULUS - 0.5).cast(like.dtype)


class SignProp(Operator, op_type="mxops_sign"):
    saves = ("data",)

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return elementwise("sign_forward", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return elementwise("clip_backward", shape, -1, 1)

    def forward_formula(self, x: Tensor) -> Tensor:
        return _binary_sign(x)

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        return gradient_within(gradient, saved["data"], -1, 1)


class _Quantizer(Operator):
    bits: Annotated[int, literal("an integer from 1 to 16, or 32 for no change", _bits)]

    @property
    def steps(self) -> int:
        return int(2**self.bits - 1)

    @property
    def straight_through(self) -> bool:
        return self.bits == FULL_PRECISION

    def signed_level(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """The nearest level from -1 to 1, for x in that range, nudged by `offset` steps."""
        scaled = (x + 1) / 2 * self.steps
        step = (scaled if offset is None else scaled + offset).clip(0, self.steps).round()
        return (step + step - self.steps) / self.steps


class QuantizeActivationProp(_Quantizer, op_type="mxops_quantize_activation"):
    saves = ("data",)

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        if self.bits == FULL_PRECISION:
            return elementwise("copy", shape)
        return elementwise("quantize_activation", shape, self.steps)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return elementwise("clip_backward", shape, 0, 1)

    def forward_formula(self, x: Tensor) -> Tensor:
        if self.bits == FULL_PRECISION:
            return x
        return (x.for_arithmetic().clip(0, 1) * self.steps).round() / self.steps

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        return gradient_within(gradient, saved["data"], 0, 1)


class QuantizeWeightProp(_Quantizer, op_type="mxops_quantize_weight"):
    saves = ("data",)

    per: Annotated[str, one_of("tensor", "filter")] = "tensor"

    @property
    def straight_through(self) -> bool:
        return self.bits in (1, FULL_PRECISION)

    def _axes(self, shape: Shape) -> range:
        return range(1 if self.per == "filter" else 0, len(shape))

    def _launch(self, kernel: str, shape: Shape) -> Launch:
        return Launch(kernel, grouping(shape, self._axes(shape)), [self.steps])

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        if self.bits == FULL_PRECISION:
            return elementwise("copy", shape)
        kernel = "binarize_weight" if self.bits == 1 else "quantize_weight_forward"
        return self._launch(kernel, shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return self._launch("quantize_weight_backward", shape)

    def _squashed(self, w: Tensor) -> tuple[Tensor, Tensor]:
        """tanh(w), and its largest magnitude or else 1."""
        squashed = w.for_arithmetic().tanh()
        top = abs(squashed).max(self._axes(w.shape))
        return squashed, top.equals(0).choose(1, top)

    def forward_formula(self, w: Tensor) -> Tensor:
        if self.bits == FULL_PRECISION:
            return w
        if self.bits == 1:
            return _binary_sign(w) * abs(w).mean(self._axes(w.shape)).cast(w.dtype)
        squashed, top = self._squashed(w)
        return self.signed_level(squashed / top)

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        squashed, top = self._squashed(saved["data"])
        return gradient.for_arithmetic() * tanh_slope(squashed) / top


class QuantizeGradientProp(_Quantizer, op_type="mxops_quantize_gradient"):
    @property
    def draws_noise(self) -> bool:
        return self.bits != FULL_PRECISION

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return elementwise("copy", shape)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return Launch("quantize_gradient", grouping(shape, range(1, len(shape))), [self.steps])

    def forward_formula(self, x: Tensor) -> Tensor:
        return x

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        gradient = gradient.for_arithmetic()
        top = abs(gradient).max(range(1, len(saved.shape)))
        unit = gradient / top.equals(0).choose(1, top)
        return self.signed_level(unit, _noise(gradient, saved.seed)) * top


def sign(x: Data, name: str | None = None) -> Data:
    """+1 where ``x >= 0`` and -1 where ``x < 0``: two levels, unlike ``mx.nd.sign``.

    The surrogate gradient is ``g`` where ``abs(x) <= 1``, else 0.
    """
    return apply(SignProp, x, name=name)


def quantize_activation(x: Data, bits: int, name: str | None = None) -> Data:
    """``q(clip(x, 0, 1))``: ``2**bits`` even levels from 0 to 1 (DoReFa-Net, arXiv 1606.06160).

    The surrogate gradient is ``g`` where ``0 <= x <= 1``, else 0. 32 bits is the identity.
    """
    return apply(QuantizeActivationProp, x, name=name, bits=bits)


def quantize_weight(w: Data, bits: int, per: str = "tensor", name: str | None = None) -> Data:
    """Quantizes weights as DoReFa-Net does (arXiv 1606.06160). 32 bits is the identity.

    At 1 bit it is ``sign(w) * mean(abs(w))``, with the gradient ``g``. Otherwise it is
    ``2 * q(tanh(w) / (2 * M) + 1/2) - 1`` with ``M = max(abs(tanh(w)))``, and the gradient is
    ``g * (1 - tanh(w)**2) / M``. ``per="filter"`` takes the mean or M per slice of axis 0.
    """
    return apply(QuantizeWeightProp, w, name=name, bits=bits, per=per)


def quantize_gradient(x: Data, bits: int, name: str | None = None) -> Data:
    """The identity, with a quantized gradient (DoReFa-Net, arXiv 1606.06160).

    Each sample's gradient is rounded at random, without bias, to ``2**bits`` even levels between
    minus and plus its largest magnitude. The noise follows ``mx.random.seed``.
    """
    return apply(QuantizeGradientProp, x, name=name, bits=bits)
