"""The cross product of 3-vectors."""

from __future__ import annotations

import math

from mxops._core import GRADIENT, OUTPUT, UNKNOWN, Launch, Operator, Shape, Tensor
from mxops._core.parameters import Axis
from mxops._core.shapes import resolve_axes
from mxops._core.tensor import concat
from mxops._runtime.calling import Data, apply


class CrossProp(Operator, op_type="mxops_cross"):
    arguments = ("a", "b")
    example_shape = (4, 16, 4, 3)

    axis: Axis = -1

    def output_shape(self, shape: Shape) -> Shape:
        (axis,) = resolve_axes([self.axis], shape)
        if shape[axis] not in (3, UNKNOWN):
            raise ValueError(f"axis {self.axis} must have extent 3, got shape {shape}")
        return shape

    def formula(self, a: Tensor, b: Tensor) -> Tensor:
        p, q = ([x.slice(self.axis, i, i + 1).for_arithmetic() for i in range(3)] for x in (a, b))
        return concat([p[i] * q[j] - p[j] * q[i] for i, j in ((1, 2), (2, 0), (0, 1))], self.axis)

    def gradient_formula(self, gradient: Tensor, a: Tensor, b: Tensor) -> list[Tensor]:
        # g . (a x b) = a . (b x g) = b . (g x a)
        return [self.formula(b, gradient), self.formula(gradient, a)]

    def _launch(self, shape: Shape, factors: tuple[str, str], result: str) -> Launch:
        axis = self.axis % len(shape)
        extents = {"outer": math.prod(shape[:axis]), "inner": math.prod(shape[axis + 1 :])}
        return Launch("cross", extents, reads=factors, writes=[result])

    def forward_kernel(self, a: Tensor, b: Tensor) -> Launch:
        return self._launch(a.shape, ("a", "b"), OUTPUT)

    def backward_kernel(self, a: Tensor, b: Tensor) -> list[Launch]:
        return [
            self._launch(a.shape, ("b", GRADIENT), "a"),
            self._launch(b.shape, (GRADIENT, "a"), "b"),
        ]


def cross(a: Data, b: Data, axis: int = -1, name: str | None = None) -> Data:
    """The cross product of the 3-vectors along `axis` of two arrays of one shape.

    The gradients are ``cross(b, g)`` for `a` and ``cross(g, a)`` for `b`.
    """
    return apply(CrossProp, a, b, name=name, axis=axis)
