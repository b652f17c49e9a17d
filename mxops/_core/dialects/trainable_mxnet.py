"""MXNet's operators again, for graphs that MXNet itself differentiates, and fuses on a GPU."""

from __future__ import annotations

import functools

from mxops._core.dialects.mxnet import MAX_BROADCAST_RANK, MXNetDialect, Step
from mxops._core.gradients import carriers, following
from mxops._core.specs import Shape
from mxops._core.tensor import ACROSS_ELEMENTS, COMPARISONS, Tensor, straight_through
from mxops._core.walking import ordered

SWAMPED, SWAMPING = 2.0**100, 2.0**127
"""In float32, the first leaves no trace when it is added to the second."""

LEAST_DIVISOR = 2.0**-60
"""MXNet's gradient of a quotient divides by the divisor's square, which must not underflow."""

LOSING_NAN = COMPARISONS | {"choose", "full_like", "power", "straight_through", *ACROSS_ELEMENTS}


class TrainableMXNetDialect(MXNetDialect):
    @functools.cached_property
    def _spread(self) -> dict[tuple[Tensor, Shape, Tensor], Step]:
        return {}

    def _binary(self, y: Tensor, a: Tensor, b: Tensor) -> Step:
        """`broadcast_add` and its kin don't fuse. A `broadcast_like` that comes first does."""
        whole = [x for x in (a, b) if x.shape == y.shape]
        fuses = self._has_elemwise_form(y) and len(y.shape) <= MAX_BROADCAST_RANK
        if not fuses or len(whole) != 1 or "constant" in (a.op, b.op):
            return super()._binary(y, a, b)
        like = _first_of_its_shape(whole[0])
        operands = (x if x is whole[0] else self._spread_like(x, like) for x in (a, b))
        return self.step(f"elemwise_{y.op}", *operands)

    def _spread_like(self, x: Tensor, like: Tensor) -> Step:
        """Once, so that one reduction gives the gradient."""
        source = x.operands[0] if x.op in ("reshape", "unsqueeze") else x
        if (key := (source, x.shape, like)) not in self._spread:
            aligned = x.unsqueeze(range(len(like.shape) - len(x.shape)))
            self._spread[key] = self.step("broadcast_like", aligned, like)
        return self._spread[key]

    def positive(self, y: Tensor, x: Tensor) -> Step | Tensor:
        if y.dtype != "float32":
            return super().positive(y, x)
        divisor = self.step("clip", x, a_min=LEAST_DIVISOR, a_max=SWAMPING)
        if _is_exponential(self.render(x)):
            return divisor
        is_valid = x > 0
        return self.step("elemwise_mul", divisor, is_valid / is_valid)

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
        if y.dtype == "float32" and self.extents_agree and _adds_no_nan(surrogate, value):
            # All of this fuses, as BlockGrad does not.
            finite: Step | Tensor = surrogate
            if not _is_within(surrogate, SWAMPED):
                finite = self.step("clip", surrogate, a_min=-SWAMPED, a_max=SWAMPED)
            swamped = self.step("_plus_scalar", finite, scalar=SWAMPING)
            return self.step(
                "elemwise_sub", kept, self.step("_rminus_scalar", swamped, scalar=SWAMPING)
            )
        # This has a gradient of 1, and makes NaN and the infinities finite.
        finite = self.step("_contrib_sign_ste", surrogate.cast(y.dtype))
        zero = self.step("broadcast_sub", self.step("BlockGrad", finite), finite)
        return self.step("broadcast_sub", kept, zero)


def _first_of_its_shape(x: Tensor) -> Tensor:
    """Nothing that `broadcast_like` reads can fuse with what reads the `broadcast_like`."""
    earlier = (each for each in x.operands if each.shape == x.shape)
    return x if x.op in ACROSS_ELEMENTS else next(map(_first_of_its_shape, earlier), x)


def _is_exponential(step: Step) -> bool:
    source = step.operands[0] if step.op == "Cast" and step.operands else step
    return source.op == "exp"


def _is_within(x: Tensor, limit: float) -> bool:
    return x.op == "clip" and all(abs(bound.detail) <= limit for bound in x.operands[1:])


def _adds_no_nan(surrogate: Tensor, value: Tensor) -> bool:
    """Whether it is NaN only where the input or the value is."""
    infected = {surrogate}
    for x in ordered([value]):
        if x.op not in LOSING_NAN and infected.intersection(x.operands):
            infected.add(x)
    return value in infected or _is_input_or_clipped(surrogate)


def _is_input_or_clipped(x: Tensor) -> bool:
    if x.op in ("clip", "cast"):
        return _is_input_or_clipped(x.operands[0])
    return x.op == "input"
