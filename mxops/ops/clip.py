"""Limiting values to a range."""

from __future__ import annotations

import math

from mxops._core import NUMBERS, Launch, Operator, Tensor, elementwise
from mxops._core.parameters import Bound, Grad
from mxops._runtime.calling import Data, apply

import numpy as np


class ClipProp(Operator, op_type="mxops_clip"):
    dtypes = NUMBERS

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

    def formula(self, x: Tensor) -> Tensor:
        return x.clip(*self.bounds(x.dtype))

    def _launch(self, kernel: str, x: Tensor) -> Launch:
        low, high = self.bounds(x.dtype)
        return elementwise(kernel, x.shape, low=low, high=high)

    def forward_kernel(self, x: Tensor) -> Launch:
        return self._launch("clip_forward", x)

    def backward_kernel(self, x: Tensor) -> Launch:
        return self._launch("clip_backward", x)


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
