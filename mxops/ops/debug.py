"""An identity that reports what flows through it."""

from __future__ import annotations

import sys

from mxops._core import NUMBERS, Array, Operator, Tensor
from mxops._core.parameters import Flag, Text
from mxops._runtime.calling import Data, apply

import numpy as np


class DebugProp(Operator, op_type="mxops_debug"):
    dtypes = NUMBERS
    straight_through = True

    label: Text = ""
    values: Flag = False

    def formula(self, x: Tensor) -> Tensor:
        return x

    def observe(self, direction: str, array: Array) -> None:
        # One write, so that the reports of nodes that run at once don't mix.
        sys.stdout.write(self.report(direction, array))
        sys.stdout.flush()

    def report(self, direction: str, array: Array) -> str:
        finite = array[np.isfinite(array)]
        facts = {"shape": array.shape, "dtype": array.dtype}
        if finite.size:
            mean = np.sum(finite.astype(float) / finite.size)
            facts.update(min=finite.min(), max=finite.max(), mean=f"{mean:.6g}")
        facts.update(nan=np.isnan(array).sum(), inf=np.isinf(array).sum())
        line = " ".join(f"{name}={value!s}" for name, value in facts.items())
        values = f"{np.array2string(array)}\n" if self.values else ""
        return f"[{self.label or 'debug'}] {direction}: {line}\n{values}"


def debug(x: Data, label: str = "", values: bool = False, name: str | None = None) -> Data:
    """The identity. It prints a line about the values going forward and the gradient going back.

    The line has the label, shape and dtype, the minimum, maximum and mean of the finite values,
    and the counts of NaN and infinities. ``values=True`` adds the array as NumPy prints it. Alone
    among the operators, it copies data to the host.
    """
    return apply(DebugProp, x, name=name, label=label, values=values)
