"""Runs an operator's formulas in nd operators. This is the GPU path."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from mxops._core.mxnet_dialect import MXNetDialect
from mxops._core.tensor import Tensor
from mxops._runtime.protocol import OUTPUT, Shape

import mxnet as mx
import numpy as np

if TYPE_CHECKING:
    from mxops._core.operator import Operator

ND = MXNetDialect(mx.nd)


@dataclass(frozen=True)
class Saved:
    """What a backward formula knows of the forward pass."""

    shape: Shape
    """Of the input."""
    tensors: dict[str, Tensor]
    seed: int

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]


class FormulaOp(mx.operator.CustomOp):
    """It only pushes operators: nothing is read back, and nothing waits."""

    seed = 0

    def __init__(self, prop: Operator, shape: Shape) -> None:
        super().__init__()
        self.prop = prop
        self.shape = shape
        self.output_shape = prop.output_shape(shape)

    def forward(
        self,
        is_train: bool,
        req: Sequence[str],
        in_data: Sequence[Any],
        out_data: Sequence[Any],
        aux: Sequence[Any],
    ) -> None:
        if 0 in self.shape:
            _fill(out_data[0], req[0], self.prop.value_of_nothing)
        else:
            inputs = [_tensor(array, self.shape) for array in in_data]
            _assign(out_data[0], req[0], self.prop.forward_formula(*inputs))

    def backward(
        self,
        req: Sequence[str],
        out_grad: Sequence[Any],
        in_data: Sequence[Any],
        out_data: Sequence[Any],
        in_grad: Sequence[Any],
        aux: Sequence[Any],
    ) -> None:
        prop = self.prop
        wanted = [each for each in zip(prop.arguments, req, in_grad) if each[1] != "null"]
        if 0 in self.output_shape:
            for _, request, target in wanted:
                _fill(target, request, 0)
            return
        arrays = dict(zip((*prop.arguments, OUTPUT), (*in_data, *out_data)))
        tensors = {
            name: _tensor(arrays[name], self.output_shape if name == OUTPUT else self.shape)
            for name in prop.saved_names()
        }
        saved = Saved(self.shape, tensors, self.seed)
        gradient = _tensor(out_grad[0], self.output_shape)
        for argument, request, target in wanted:
            if prop.straight_through:
                _assign(target, request, gradient)
            else:
                _assign(target, request, prop.backward_formula(gradient, saved, argument))


def _viewed(array: Any, shape: Shape) -> Any:
    """The legacy operators don't take scalars, so those are viewed with shape (1,)."""
    return array if shape else array.reshape((1,))


def _tensor(array: Any, shape: Shape) -> Tensor:
    return Tensor(ND, _viewed(array, shape), shape, np.dtype(array.dtype).name)


def _assign(target: Any, request: str, result: Tensor) -> None:
    value = result.cast(np.dtype(target.dtype).name).value
    target = _viewed(target, result.shape)
    if request == "add":
        mx.nd.elemwise_add(target, value, out=target)
    elif request == "inplace":
        # An identity's result is the input itself, which the target may overlap.
        value.copy().copyto(target)
    else:
        value.copyto(target)


def _fill(target: Any, request: str, value: float) -> None:
    flat = target.reshape((target.size,))
    _assign(flat, request, _tensor(mx.nd.full(flat.shape, value, dtype=flat.dtype), flat.shape))
