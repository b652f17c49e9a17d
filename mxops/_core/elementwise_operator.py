"""Operators whose kernels are rendered from their formula."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mxops._core.broadcasting import Broadcast
from mxops._core.dialects.cpp import OPERATIONS, RenderedKernel, library_source, render_kernel
from mxops._core.launch import GRADIENT, Launch
from mxops._core.operator import Operator
from mxops._core.shapes import broadcast_shape
from mxops._core.specs import Shape, Spec
from mxops._core.tensor import Tensor
from mxops._core.walking import ordered

import numpy as np


class ElementwiseOperator(Operator):
    """Its inputs have one dtype, and broadcast."""

    @property
    def keeps_shape(self) -> bool:
        return len(self.arguments) == 1

    def infer(self, *inputs: Spec) -> tuple[Sequence[Spec], Spec]:
        dtype = self.shared_dtype(inputs)
        shapes = [spec.shape for spec in inputs if spec.shape is not None]
        shape = broadcast_shape(*shapes) if len(shapes) == len(inputs) else None
        return [Spec(None, dtype)] * len(inputs), Spec(shape, dtype)

    @functools.lru_cache(maxsize=16)  # noqa: B019 (a plan asks several times in a row)
    def _kernels(self, dtype: str, shape: Shape = (2,)) -> tuple[RenderedKernel, RenderedKernel]:
        """They treat one element, so any one shape serves to trace them."""
        spec = Spec(shape, np.promote_types(dtype, "float32").name)
        inputs = self.input_tensors([spec] * len(self.arguments))
        value = self.trace(inputs)
        incoming = Tensor.input(GRADIENT, shape, value.dtype)
        found = self.trace_gradients(incoming, value, inputs)
        gradients = [incoming.constant(0) if each is None else each for each in found]
        for tensor in ordered([value, *gradients]):
            if tensor.op not in OPERATIONS:
                raise TypeError(
                    f"{self.op_type}: {tensor.op} is no function of one element; for a formula "
                    "that reduces, rearranges or casts, derive a class from extend.Operator"
                )
        return (
            render_kernel("forward", dtype, inputs, [value]),
            render_kernel("backward", dtype, [incoming, *inputs], gradients),
        )

    def check_formula(self) -> None:
        if repr(self._kernels("float32")) != repr(self._kernels("float32", (3, 5))):
            raise TypeError(
                f"{self.op_type}: a function of one element can't depend on x.shape; for that, "
                "derive a class from extend.Operator"
            )

    def kernel_source(self, dtype: str) -> str:
        return library_source(self._kernels(dtype))

    def forward_kernel(self, *inputs: Tensor) -> Launch:
        loop = Broadcast([x.shape for x in inputs])
        numbers = self._kernels(inputs[0].dtype)[0].numbers
        return Launch("forward", {**loop.arguments(), **numbers}, elementwise=True)

    def backward_kernel(self, *inputs: Tensor) -> list[Launch]:
        shapes = [x.shape for x in inputs]
        loop = Broadcast([broadcast_shape(*shapes), *shapes])
        item_bytes = np.dtype(inputs[0].for_arithmetic().dtype).itemsize
        starts, scratch, sums = loop.sums(self.arguments, item_bytes)
        numbers = self._kernels(inputs[0].dtype)[1].numbers
        return [Launch("backward", {**loop.arguments(starts), **numbers}, scratch=scratch), *sums]
