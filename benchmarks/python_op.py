"""A plain Python CustomOp, as people write them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import mxops  # noqa: F401 (MXNet needs it first on Python 3.12)

import mxnet as mx

_numbers = itertools.count()


def through_numpy(
    function: Callable[..., Any] | None, shape: tuple[int, ...]
) -> Callable[..., Any]:
    """Registers `function` of NumPy arrays as an operator. Without one, the operator is empty."""
    op_type = f"through_numpy{next(_numbers)}"

    class Op(mx.operator.CustomOp):
        def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
            if function is not None:
                self.assign(out_data[0], req[0], function(*(x.asnumpy() for x in in_data)))

    class Prop(mx.operator.CustomOpProp):
        def __init__(self, count: str) -> None:
            super().__init__()
            self.count = int(count)

        def list_arguments(self) -> list[str]:
            return [f"input{index}" for index in range(self.count)]

        def infer_shape(self, in_shape: Any) -> Any:
            return in_shape, [shape], []

        def create_operator(self, ctx: Any, in_shapes: Any, in_dtypes: Any) -> Op:
            return Op()

    mx.operator.register(op_type)(Prop)
    return lambda *inputs: mx.sym.Custom(*inputs, op_type=op_type, count=len(inputs))
