"""The quantizer of Learned Step Size Quantization (Esser et al., arXiv 1902.08153)."""

from __future__ import annotations

from typing import Annotated, ClassVar

from mxops._core import Launch, Operator, Parameters, Shape, Spec, Tensor, straight_through
from mxops._core.literals import Literal
from mxops._core.parameters import Flag, OptionalAxis, integer, literal, require
from mxops._core.reduction import grouping
from mxops._core.shapes import resolve_axes
from mxops._runtime.calling import Data, apply
from mxops.ops.quantize import binary_sign


def _bits(value: Literal) -> int:
    bits = integer(value, least=1)
    require(bits <= 16)
    return bits


def _zero_point(value: Literal) -> int:
    return integer(value, least=0)


class FakeQuantizeProp(Operator, op_type="mxops_fake_quantize"):
    arguments = ("data", "step")
    keeps_shape = True
    example: ClassVar[Parameters] = {"bits": 3, "signed": True, "axis": 1}

    bits: Annotated[int, literal("an integer from 1 to 16", _bits)]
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
