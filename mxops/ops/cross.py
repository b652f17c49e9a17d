"""The cross product of 3-vectors."""

from __future__ import annotations

import math

from mxops._core import GRADIENT, Data, Launch, Operator, Saved, Shape, Tensor, apply
from mxops._core.parameters import Axis
from mxops._core.shapes import resolve_axes
from mxops._core.tensor import concat
from mxops._runtime.protocol import UNKNOWN

# g . (a x b) = a . (b x g) = b . (g x a)
GRADIENT_FACTORS = {"a": ("b", GRADIENT), "b": (GRADIENT, "a")}


class CrossProp(Operator, op_type="mxops_cross"):
    arguments = ("a", "b")
    saves = ("a", "b")

    axis: Axis = -1

    def output_shape(self, shape: Shape) -> Shape:
        (axis,) = resolve_axes([self.axis], shape)
        if shape[axis] not in (3, UNKNOWN):
            raise ValueError(f"axis {self.axis} must have extent 3, got shape {shape}")
        return shape

    def _extents(self, shape: Shape) -> list[int]:
        axis = self.axis % len(shape)
        return [math.prod(shape[:axis]), math.prod(shape[axis + 1 :])]

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return Launch("cross", self._extents(shape))

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return Launch("cross", self._extents(shape), reads=GRADIENT_FACTORS[argument])

    def forward_formula(self, a: Tensor, b: Tensor) -> Tensor:
        axis = self.axis % len(a.shape)
        p, q = ([x.slice(axis, i, i + 1).for_arithmetic() for i in range(3)] for x in (a, b))
        return concat([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        tensors = {GRADIENT: gradient, **saved.tensors}
        return self.forward_formula(*(tensors[name] for name in GRADIENT_FACTORS[argument]))


def cross(a: Data, b: Data, axis: int = -1, name: str | None = None) -> Data:
    """The cross product of the 3-vectors along `axis` of two arrays of one shape.

    The gradients are ``cross(b, g)`` for `a` and ``cross(g, a)`` for `b`.
    """
    return apply(CrossProp, a, b, name=name, axis=axis)
