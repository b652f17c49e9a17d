"""Limiting values to a range."""

from __future__ import annotations

import math

from mxops._core import NUMBERS, Data, Launch, Operator, Saved, Shape, Tensor, apply, elementwise
from mxops._core.parameters import Bound, Grad

import numpy as np


def gradient_within(gradient: Tensor, x: Tensor, low: float, high: float) -> Tensor:
    return x.clip(low, high).equals(x).choose(gradient, 0)


class ClipProp(Operator, op_type="mxops_clip"):
    dtypes = NUMBERS
    saves = ("data",)

    a_min: Bound = 0.0
    a_max: Bound = 1.0
    grad: Grad = "exact"

    def check_parameters(self) -> None:
        if self.a_min is not None and self.a_max is not None and self.a_min > self.a_max:
            raise ValueError(f"a_min must not be above a_max, got {self.a_min} and {self.a_max}")

    def check_dtype(self, dtype: str) -> None:
        super().check_dtype(dtype)
        self.bounds(dtype)

    def bounds(self, dtype: str) -> tuple[float, float]:
        """As values of the dtype: rounded to the nearest float, or inwards to an integer."""
        low = -math.inf if self.a_min is None else self.a_min
        high = math.inf if self.a_max is None else self.a_max
        if dtype.startswith("float"):
            with np.errstate(over="ignore"):
                low, high = np.array([low, high], dtype=float).astype(dtype).tolist()
            return low, high
        limits = np.iinfo(np.dtype(dtype))
        low, high = max(low, limits.min), min(high, limits.max)
        if low > high or math.ceil(low) > math.floor(high):
            raise ValueError(
                f"a_min and a_max must enclose a value of {dtype}, "
                f"got {self.a_min} and {self.a_max}"
            )
        return math.ceil(low), math.floor(high)

    def _launch(self, kernel: str, shape: Shape, dtype: str) -> Launch:
        if dtype.startswith("float"):
            return elementwise(kernel, shape, *self.bounds(dtype))
        return elementwise(kernel, shape, options=[int(bound) for bound in self.bounds(dtype)])

    def forward_kernel(self, shape: Shape, dtype: str) -> Launch:
        return self._launch("clip_forward", shape, dtype)

    def backward_kernel(self, shape: Shape, dtype: str, argument: str) -> Launch:
        return self._launch("clip_backward", shape, dtype)

    def forward_formula(self, x: Tensor) -> Tensor:
        return x.clip(*self.bounds(x.dtype))

    def backward_formula(self, gradient: Tensor, saved: Saved, argument: str) -> Tensor:
        return gradient_within(gradient, saved["data"], *self.bounds(gradient.dtype))


def clip(
    x: Data,
    a_min: float | None = 0.0,
    a_max: float | None = 1.0,
    grad: str = "exact",
    name: str | None = None,
) -> Data:
    """Limits values to ``[a_min, a_max]``. ``None`` leaves a side open.

    The exact gradient is ``g`` inside the range and at its bounds, and 0 outside. With
    ``grad="ste"`` it is ``g`` everywhere.
    """
    return apply(ClipProp, x, name=name, a_min=a_min, a_max=a_max, grad=grad)
