"""An identity that reports what flows through it."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from mxops._core import NUMBERS, Data, Operator, Shape, Tensor, apply
from mxops._core.formula_op import FormulaOp
from mxops._core.parameters import Flag, Text
from mxops._runtime.protocol import Array

import numpy as np


class DebugProp(Operator, op_type="mxops_debug"):
    dtypes = NUMBERS
    has_kernels = False
    straight_through = True

    label: Text = ""
    values: Flag = False

    def forward_formula(self, x: Tensor) -> Tensor:
        return x

    def create_operator(self, ctx: Any, in_shapes: Sequence[Shape], in_dtypes: Any) -> FormulaOp:
        return _Probe(self, tuple(in_shapes[0]))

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


class _Probe(FormulaOp):
    prop: DebugProp

    def _print(self, direction: str, array: Any) -> None:
        host = np.empty(self.shape, array.dtype) if 0 in self.shape else array.asnumpy()
        # One write, so that the reports of nodes that run at once don't mix.
        sys.stdout.write(self.prop.report(direction, host.reshape(self.shape)))
        sys.stdout.flush()

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self._print("forward", in_data[0])
        super().forward(is_train, req, in_data, out_data, aux)

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        self._print("backward", out_grad[0])
        super().backward(req, out_grad, in_data, out_data, in_grad, aux)


def debug(x: Data, label: str = "", values: bool = False, name: str | None = None) -> Data:
    """The identity. It prints a line about the values going forward and the gradient going back.

    The line has the label, shape and dtype, the minimum, maximum and mean of the finite values,
    and the counts of NaN and infinities. ``values=True`` adds the array as NumPy prints it. Alone
    among the operators, it copies data to the host.
    """
    return apply(DebugProp, x, name=name, label=label, values=values)
