"""The quantizer of Learned Step Size Quantization (Esser et al., arXiv 1902.08153)."""

from __future__ import annotations

from typing import Annotated, ClassVar

from mxops._core import Launch, Operator, Parameters, Shape, Spec, Tensor, straight_through
from mxops._core.launch import Arguments
from mxops._core.literals import Literal
from mxops._core.parameters import Flag, OptionalAxis, integer, literal, require
from mxops._core.reduction import grouping
from mxops._core.shapes import replace, resolve_axes
from mxops._runtime.calling import Data, apply
from mxops.ops.quantize import binary_sign

import numpy as np


def _bits(value: Literal) -> int:
    bits = integer(value, least=1)
    require(bits <= 16)
    return bits


def _zero_point(value: Literal) -> int:
    return integer(value, least=0)


class StepQuantizer(Operator):
    """Its second input is the step."""

    keeps_shape = True

    bits: Annotated[int, literal("an integer from 1 to 16", _bits)]


class FakeQuantizeProp(StepQuantizer, op_type="mxops_fake_quantize"):
    arguments = ("data", "step")
    example: ClassVar[Parameters] = {"bits": 3, "signed": True, "axis": 1}

    signed: Flag = False
    axis: OptionalAxis = None
    zero_point: Annotated[int, literal("an integer >= 0", _zero_point)] = 0

    def check_parameters(self) -> None:
        if self.zero_point and self.signed:
            raise ValueError("zero_point needs signed=False")
        if self.zero_point >= 1 << self.bits:
            raise ValueError(f"zero_point must be below {1 << self.bits}, got {self.zero_point}")

    @property
    def is_binary(self) -> bool:
        return self.signed and self.bits == 1

    @property
    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest level."""
        if self.is_binary:
            return -1, 1
        low = -(1 << self.bits - 1) if self.signed else -self.zero_point
        return low, low + (1 << self.bits) - 1

    def _shared_axes(self, shape: Shape) -> list[int]:
        """Those along which the step is the same."""
        own = () if self.axis is None else resolve_axes([self.axis], shape)
        return [axis for axis in range(len(shape)) if axis not in own]

    def infer(self, x: Spec, step: Spec) -> tuple[list[Spec], Spec]:
        x = Spec(x.shape, self.shared_dtype([x, step]))
        steps: Shape | None = (1,) if self.axis is None else None
        if self.axis is not None and x.shape is not None:
            steps = tuple(x.shape[axis] for axis in resolve_axes([self.axis], x.shape))
        return [x, Spec(steps, x.dtype)], x

    def formula(self, x: Tensor, step: Tensor) -> Tensor:
        step = step.for_arithmetic().positive()
        step = step.reshape(()) if self.axis is None else step.unsqueeze(self._shared_axes(x.shape))
        clipped = (x.for_arithmetic() / step).clip(*self.bounds)
        if self.is_binary:
            return straight_through(binary_sign(clipped), clipped) * step
        return clipped.round_small() * step

    def _launch(self, kernel: str, x: Tensor) -> Launch:
        low, high = self.bounds
        groups = grouping(x.shape, self._shared_axes(x.shape))
        return Launch(
            kernel, {"grouping": groups, "low": low, "high": high, "binary": self.is_binary}
        )

    def forward_kernel(self, x: Tensor, step: Tensor) -> Launch:
        return self._launch("fake_quantize_forward", x)

    def backward_kernel(self, x: Tensor, step: Tensor) -> Launch:
        return self._launch("fake_quantize_backward", x)


class FakeQuantizeChannelsProp(StepQuantizer, op_type="mxops_fake_quantize_channels"):
    arguments = ("data", "step", "lows")
    example: ClassVar[Parameters] = {"bits": 3}

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def infer(self, x: Spec, step: Spec, lows: Spec) -> tuple[list[Spec], Spec]:
        x = Spec(x.shape, self.shared_dtype([x, step, lows]))
        by_channel = None if x.shape is None else replace(x.shape, _but_channels(x.shape), 1)
        return [x, Spec((1,), x.dtype), Spec(by_channel, x.dtype)], x

    def formula(self, x: Tensor, step: Tensor, lows: Tensor) -> Tensor:
        step, lows = step.for_arithmetic().positive().reshape(()), lows.for_arithmetic()
        codes = (x.for_arithmetic() / step - lows).clip(0, self.top)
        return (codes + lows).round_small() * step

    def _arguments(self, x: Tensor) -> Arguments:
        return {"grouping": grouping(x.shape, _but_channels(x.shape)), "top": self.top}

    def forward_kernel(self, x: Tensor, step: Tensor, lows: Tensor) -> Launch:
        return Launch("fake_quantize_channels_forward", self._arguments(x))

    def backward_kernel(self, x: Tensor, step: Tensor, lows: Tensor) -> list[Launch]:
        channels = x.shape[1]
        scratch = channels * np.dtype(x.for_arithmetic().dtype).itemsize
        terms: Arguments = {"grouping": grouping((channels,), [0]), "start": 0}
        return [
            Launch("fake_quantize_channels_backward", self._arguments(x), scratch=scratch),
            Launch("sum_terms", terms, (), ["step"], scratch),
        ]


def _but_channels(shape: Shape) -> list[int]:
    if len(shape) < 2:
        raise ValueError(f"the input needs a batch and channels, got shape {shape}")
    return [0, *range(2, len(shape))]


def fake_quantize(
    x: Data,
    step: Data,
    bits: int,
    signed: bool = False,
    axis: int | None = None,
    name: str | None = None,
    *,
    zero_point: int = 0,
) -> Data:
    """``step * round(clip(x / step, low, high))``: the quantizer of LSQ (arXiv 1902.08153).

    `step` has shape ``(1,)``, or one element per slice of `axis`. One that is not positive gives
    NaN. The levels run from 0 to ``2**bits - 1``, or if signed from ``-2**(bits-1)`` to
    ``2**(bits-1) - 1``. Signed at 1 bit, they are -1 and +1, by `sign`. Ties go to even.
    `zero_point` moves unsigned levels down by so many, for values that reach further to one side.

    With ``u = x / step``, the gradient of `x` is ``g`` where ``low <= u <= high``, else 0. That of
    `step` sums ``g * (round(u) - u)`` there, ``g * low`` below and ``g * high`` above.
    """
    levels = {"bits": bits, "signed": signed, "zero_point": zero_point}
    return apply(FakeQuantizeProp, x, step, name=name, axis=axis, **levels)


def fake_quantize_channels(
    x: Data, step: Data, lows: Data, bits: int, name: str | None = None
) -> Data:
    """`fake_quantize` with one step, and a zero point for each channel.

    `lows`, of shape ``(1, channels, 1, ...)``, holds each channel's lowest level: a whole number
    from ``1 - 2**bits`` to 0. Its gradient sums ``g * step`` where `x` is clipped.
    """
    return apply(FakeQuantizeChannelsProp, x, step, lows, name=name, bits=bits)
