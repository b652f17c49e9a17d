"""MXNet's operators again, for graphs that MXNet itself differentiates."""

from __future__ import annotations

from mxops._core.dialects.mxnet import MXNetDialect, Step
from mxops._core.gradients import carriers, following
from mxops._core.tensor import Tensor, straight_through
from mxops._core.walking import ordered

SWAMPED, SWAMPING = 2.0**100, 2.0**127
"""In float32, the first leaves no trace when it is added to the second."""

IGNORING_ADD = frozenset({"clip"})
"""On the CPU, their backward passes overwrite a gradient that they should add to."""


class TrainableMXNetDialect(MXNetDialect):
    def step(self, op: str, *inputs: Tensor | Step, **attrs: object) -> Step:
        step = super().step(op, *inputs, **attrs)
        if op not in IGNORING_ADD:
            return step
        guarded = [self.step("_mul_scalar", x, scalar=1) for x in step.operands]
        return Step(op, guarded, step.attrs)

    def cast(self, y: Tensor, x: Tensor) -> Step:
        # MXNet passes a gradient through a cast to an integer too.
        return super().cast(y, x if carriers(y) else x.detach())

    def detach(self, y: Tensor, x: Tensor) -> Step:
        return self.step("BlockGrad", x)

    def straight_through(self, y: Tensor, value: Tensor, surrogate: Tensor) -> Step | Tensor:
        """The value less a zero whose gradient is minus the surrogate's."""
        if y.dtype == "float16":
            return straight_through(value.for_arithmetic(), surrogate.for_arithmetic()).cast(
                y.dtype
            )
        inputs = (x for x in ordered([value]) if x.op == "input")
        kept = value.detach() if value in following(inputs, [value]) else value
        if y.dtype == "float32" and _is_input_or_clipped(surrogate):
            # All of this fuses, as BlockGrad does not.
            finite = self.step("clip", surrogate, a_min=-SWAMPED, a_max=SWAMPED)
            swamped = self.step("_plus_scalar", finite, scalar=SWAMPING)
            return self.step(
                "elemwise_sub", kept, self.step("_rminus_scalar", swamped, scalar=SWAMPING)
            )
        # This has a gradient of 1, and makes NaN and the infinities finite.
        finite = self.step("_contrib_sign_ste", surrogate.cast(y.dtype))
        zero = self.step("broadcast_sub", self.step("BlockGrad", finite), finite)
        return self.step("broadcast_sub", kept, zero)


def _is_input_or_clipped(x: Tensor) -> bool:
    """Then it is NaN only where the input is."""
    if x.op in ("clip", "cast"):
        return _is_input_or_clipped(x.operands[0])
    return x.op == "input"
