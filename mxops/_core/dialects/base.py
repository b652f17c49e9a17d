"""What the dialects share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic, TypeVar

from mxops._core.tensor import Tensor

Value = TypeVar("Value")


class Dialect(Generic[Value]):
    """A subclass has a method per operation, which takes the result and then the operands.

    The method returns the target's own kind of value, or a Tensor that says the same in other
    operations. `apply` takes those that have no method. A scalar may be stored with shape (1,).
    """

    def __init__(self, known: Mapping[Tensor, Value]) -> None:
        """`known` has the formula's inputs."""
        self._values = dict(known)

    def render(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            value = getattr(self, tensor.op, self.apply)(tensor, *tensor.operands)
            self._values[tensor] = self.render(value) if isinstance(value, Tensor) else value
        return self._values[tensor]

    def apply(self, y: Tensor, *operands: Tensor) -> Value | Tensor:
        raise NotImplementedError

    def input(self, y: Tensor) -> Value:
        raise ValueError(f"the formula needs {y.detail!r}, which is not available here")

    def detach(self, y: Tensor, x: Tensor) -> Value | Tensor:
        return x

    def straight_through(self, y: Tensor, value: Tensor, surrogate: Tensor) -> Value | Tensor:
        return value

    def positive(self, y: Tensor, x: Tensor) -> Value | Tensor:
        is_valid = x > 0
        return x * (is_valid / is_valid)

    def softplus(self, y: Tensor, x: Tensor) -> Value | Tensor:
        return x.maximum(0) + (-abs(x)).exp().log1p()
