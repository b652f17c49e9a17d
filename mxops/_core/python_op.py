"""What ``create_operator`` gives to code that drives one of our classes itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import mxnet as mx


class PythonOp(mx.operator.CustomOp):
    """It runs the registered node. The bridge has no use for it."""

    def __init__(self, attributes: Mapping[str, str]) -> None:
        super().__init__()
        self.attributes = attributes
        self.inputs: list[Any] = []
        self.output: Any = None

    def forward(
        self, is_train: bool, req: Sequence[str], in_data: Any, out_data: Any, aux: Any
    ) -> None:
        self.inputs = [array.copy() for array in in_data]
        for array in self.inputs:
            array.attach_grad()
        with mx.autograd.record():
            self.output = mx.nd.Custom(*self.inputs, **self.attributes)
        self.assign(out_data[0], req[0], self.output.detach())

    def backward(
        self, req: Sequence[str], out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        self.output.backward(out_grad[0], retain_graph=True)
        for request, target, array in zip(req, in_grad, self.inputs):
            self.assign(target, request, array.grad)
