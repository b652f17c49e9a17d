"""The quantizers of DoReFa-Net (Zhou et al., arXiv 1606.06160), and sign.

With ``n = 2**bits - 1``, ``q(v) = round(v * n) / n``, and ties go to even.
"""

from __future__ import annotations

from typing import Annotated, ClassVar

from mxops._core import Launch, Operator, Parameters, Shape, Tensor, elementwise, straight_through
from mxops._core.literals import Literal
from mxops._core.parameters import integer, literal, one_of, require
from mxops._core.reduction import grouping
from mxops._core.tensor import SEED
from mxops._runtime.calling import Data, apply

FULL_PRECISION = 32
NOISE_MODULUS = 2**25 - 39
"""A prime whose square is exact in float64."""


def _bits(value: Literal) -> int:
    bits = integer(value, least=1)
    require(bits <= 16 or bits == FULL_PRECISION)
    return bits


def binary_sign(x: Tensor) -> Tensor:
    return x.clip(-1, 0).floor() * 2 + 1


def _or_one(magnitude: Tensor) -> Tensor:
    return magnitude + (magnitude == 0)


def _noise(like: Tensor) -> Tensor:
    """Uniform in (-1/2, 1/2): a hash of the seed and the position, in exact float64 arithmetic."""
    seed, positions = Tensor.input(SEED, (), "float64"), like.positions()
    state = positions.remainder(NOISE_MODULUS)
    offset = positions + (positions - state) / NOISE_MODULUS
    for shift in (0, 13, 26, 39):
        key = (seed / 2**shift).floor().remainder(2**25)
        state = (state * state + offset + key).remainder(NOISE_MODULUS)
    return ((state + 0.5) / NOISE_MODULUS - 0.5).cast(like.dtype)


class SignProp(Operator, op_type="mxops_sign"):
    def formula(self, x: Tensor) -> Tensor:
        x = x.for_arithmetic()
        return straight_through(binary_sign(x), x.clip(-1, 1))

    def forward_kernel(self, x: Tensor) -> Launch:
        return elementwise("sign_forward", x.shape)

    def backward_kernel(self, x: Tensor) -> Launch:
        return elementwise("clip_backward", x.shape, low=-1, high=1)


class _Quantizer(Operator):
    example: ClassVar[Parameters] = {"bits": 2}

    bits: Annotated[int, literal("an integer from 1 to 16, or 32 for no change", _bits)]

    @property
    def steps(self) -> int:
        return int(2**self.bits - 1)

    @property
    def straight_through(self) -> bool:
        return self.bits == FULL_PRECISION

    def signed_level(self, x: Tensor, offset: Tensor | None = None) -> Tensor:
        """The nearest level from -1 to 1, for x in that range, nudged by `offset` steps."""
        half = x.constant(self.steps / 2)
        scaled = (x + 1) * half
        nudged = scaled if offset is None else (scaled + offset).clip(0, self.steps)
        return (nudged.round_small() - half) / half


class QuantizeActivationProp(_Quantizer, op_type="mxops_quantize_activation"):
    def formula(self, x: Tensor) -> Tensor:
        if self.bits == FULL_PRECISION:
            return x
        clipped = x.for_arithmetic().clip(0, 1)
        steps = clipped.constant(self.steps)
        return (clipped * steps).round_small() / steps

    def forward_kernel(self, x: Tensor) -> Launch:
        if self.bits == FULL_PRECISION:
            return elementwise("copy", x.shape)
        return elementwise("quantize_activation", x.shape, steps=self.steps)

    def backward_kernel(self, x: Tensor) -> Launch:
        return elementwise("clip_backward", x.shape, low=0, high=1)


class QuantizeWeightProp(_Quantizer, op_type="mxops_quantize_weight"):
    per: Annotated[str, one_of("tensor", "filter")] = "tensor"

    @property
    def straight_through(self) -> bool:
        return self.bits in (1, FULL_PRECISION)

    def _axes(self, shape: Shape) -> range:
        return range(1 if self.per == "filter" else 0, len(shape))

    def formula(self, w: Tensor) -> Tensor:
        if self.bits == FULL_PRECISION:
            return w
        if self.bits == 1:
            return binary_sign(w) * abs(w).mean(self._axes(w.shape)).cast(w.dtype)
        squashed = w.for_arithmetic().tanh()
        top = abs(squashed).max(self._axes(w.shape)).detach()
        return self.signed_level(squashed / _or_one(top))

    def _launch(self, kernel: str, w: Tensor, **arguments: float) -> Launch:
        return Launch(kernel, {"grouping": grouping(w.shape, self._axes(w.shape)), **arguments})

    def forward_kernel(self, w: Tensor) -> Launch:
        if self.bits == FULL_PRECISION:
            return elementwise("copy", w.shape)
        if self.bits == 1:
            return self._launch("binarize_weight", w)
        return self._launch("quantize_weight_forward", w, steps=self.steps)

    def backward_kernel(self, w: Tensor) -> Launch:
        return self._launch("quantize_weight_backward", w)


class QuantizeGradientProp(_Quantizer, op_type="mxops_quantize_gradient"):
    saves = ()
    example: ClassVar[Parameters] = {"bits": 16}

    @property
    def draws_noise(self) -> bool:
        return self.bits != FULL_PRECISION

    def formula(self, x: Tensor) -> Tensor:
        return x

    def gradient_formula(self, gradient: Tensor, x: Tensor) -> list[Tensor]:
        gradient = gradient.for_arithmetic()
        top = abs(gradient).max(range(1, len(x.shape)))
        return [self.signed_level(gradient / _or_one(top), _noise(gradient)) * top]

    def forward_kernel(self, x: Tensor) -> Launch:
        return elementwise("copy", x.shape)

    def backward_kernel(self, x: Tensor) -> Launch:
        samples = grouping(x.shape, range(1, len(x.shape)))
        return Launch("quantize_gradient", {"grouping": samples, "steps": self.steps})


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
