"""Formulas in ONNX operators, for opset 13. A value is the name of a node's output."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mxops._core import Operator, Shape, Tensor
from mxops.ops.pixel_shuffle import PixelShuffleProp, PixelUnshuffleProp

import numpy as np
from onnx import helper, numpy_helper


class OnnxDialect:
    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[Any] = []

    def emit(self, op: str, *inputs: Tensor | str, **attributes: Any) -> str:
        name = f"{self.prefix}/{op}_{len(self.nodes)}"
        names = [x.value if isinstance(x, Tensor) else x for x in inputs]
        self.nodes.append(helper.make_node(op, names, [name], name=name, **attributes))
        return name

    def apply(self, prop: Operator, inputs: Sequence[Tensor]) -> str:
        """ONNX's own operator where one means the same, else the formula."""
        x = inputs[0]
        if isinstance(prop, (PixelShuffleProp, PixelUnshuffleProp)) and x.dtype == "float32":
            plain = len(x.shape) == 4 and prop.layout != "NHWC" and len(set(prop.factor)) == 1
            if plain and not prop.packs:
                return self.emit("DepthToSpace", x, blocksize=prop.factor[0], mode=prop.order)
            if plain and prop.order == "DCR":
                return self.emit("SpaceToDepth", x, blocksize=prop.factor[0])
        return str(prop.forward_formula(*inputs).cast(x.dtype).value)

    def _array(self, values: Any, dtype: str = "int64") -> str:
        return self.emit("Constant", value=numpy_helper.from_array(np.array(values, dtype=dtype)))

    def constant(self, value: float, dtype: str) -> str:
        return self._array(value, dtype)

    def arange(self, size: int, dtype: str) -> str:
        return self._array(range(size), dtype)

    def cast(self, x: Tensor | str, dtype: str) -> str:
        return self.emit("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def unary(self, name: str, x: Tensor) -> Any:
        if name == "round_away":
            even = x.round("even")
            return abs(even - x).equals(0.5).choose(x + (x < 0).choose(-0.5, 0.5), even).value
        return self.emit("Round" if name == "round_even" else name.title(), x)

    def binary(self, name: str, a: Tensor, b: Tensor) -> str:
        return self.emit(name.title(), a, b)

    def clip(self, x: Tensor, low: Tensor, high: Tensor) -> str:
        return self.emit("Clip", x, low, high)

    def where(self, condition: Tensor, a: Tensor, b: Tensor) -> str:
        return self.emit("Where", condition, a, b)

    def reduce(self, name: str, x: Tensor, axes: Sequence[int]) -> Any:
        if name == "sum":
            return self.emit("ReduceSum", x, self._array(axes))
        reduced = self.emit("ReduceMax" if name == "max" else "ReduceMean", x, axes=list(axes))
        if name != "max" or not x.dtype.startswith("float"):
            return reduced
        # ReduceMax may skip a NaN, which a sum of the NaNs brings back.
        nans = self.reduce("sum", x.equals(x).choose(0, x), axes)
        return self.emit("Sub", reduced, nans)

    def squeeze(self, x: Tensor, axes: Sequence[int]) -> str:
        return self.emit("Squeeze", x, self._array(axes))

    def reshape(self, x: Tensor, shape: Shape) -> str:
        return self.emit("Reshape", x, self._array(shape))

    def transpose(self, x: Tensor, axes: Sequence[int]) -> str:
        return self.emit("Transpose", x, perm=list(axes))

    def broadcast_like(self, x: Tensor, like: Tensor) -> str:
        return self.emit("Expand", x, self.emit("Shape", like))

    def repeat(self, x: Tensor, axis: int, times: int) -> str:
        return self.emit(
            "Gather", x, self._array(np.arange(x.shape[axis]).repeat(times)), axis=axis
        )

    def slice(self, x: Tensor, axis: int, begin: int, end: int) -> str:
        return self.emit("Slice", x, *(self._array([number]) for number in (begin, end, axis)))

    def concat(self, parts: Sequence[Tensor], axis: int) -> str:
        return self.emit("Concat", *parts, axis=axis)
