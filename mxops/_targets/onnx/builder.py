"""Collects the nodes and constants of an ONNX graph."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from mxops._core import Array
from mxops._graph import Names
from mxops._targets.marks import PRODUCER

import numpy as np
from onnx import ModelProto, helper, numpy_helper

OPSET = 13
"""The newest that ``mx.onnx`` was written for."""
IR_VERSION = 7
MOST_BYTES = 2**31 - 2**24
"""Of constants. Protobuf holds 2 GiB, and the nodes need room too."""


class Builder:
    def __init__(self, names: Names) -> None:
        self.names = names
        self.nodes: list[Any] = []
        self.initializers: dict[str, Array] = {}
        self.prefix = ""
        """The original node that is being converted. ONNX Runtime's errors then name it."""
        self._constants: dict[tuple[Any, ...], str] = {}
        self._ones: set[str] = set()

    def new_name(self, word: str) -> str:
        return self.names.new(f"{self.prefix}/{word}")

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        if op == "Div" and inputs[0] in self._ones:
            # ONNX Runtime merges 1 / x into the next product, and can lose that one's other input.
            op, inputs = "Reciprocal", inputs[1:]
        return self.emit_several(op, 1, *inputs, **attributes)[0]

    def emit_several(self, op: str, count: int, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.new_name(op) for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return outputs

    def extend(self, nodes: Iterable[Any]) -> None:
        for node in nodes:
            node.name = self.new_name(node.op_type)
            self.nodes.append(node)

    def constant(self, values: Any, dtype: Any = "int64") -> str:
        """Equal ones are stored once."""
        array = np.asarray(values).astype(dtype)
        key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
        if key not in self._constants:
            self._constants[key] = self.new_name("constant")
            self.store(array, self._constants[key])
            if array.dtype.kind == "f" and not array.ndim and array == 1:
                self._ones.add(self._constants[key])
        return self._constants[key]

    def store(self, array: Array, name: str) -> None:
        self.initializers[name] = array

    def constants(self, outputs: Sequence[Any]) -> list[Any]:
        """Those that the outputs need. Raises ValueError if no file can hold them."""
        needed = _needed(self.nodes, outputs)
        used = {name: array for name, array in self.initializers.items() if name in needed}
        if (size := sum(array.nbytes for array in used.values())) > MOST_BYTES:
            largest = max(used, key=lambda name: used[name].nbytes)
            raise ValueError(
                f"an ONNX file holds at most 2 GB, but the parameters take {size:,} bytes, of "
                f"which {largest!r} has {used[largest].nbytes:,}; quantize the model, or split it"
            )
        return [numpy_helper.from_array(array, name) for name, array in used.items()]

    def cast(self, x: str, dtype: str) -> str:
        return self.emit("Cast", x, to=onnx_type(dtype))

    def call(self, tensor: str, name: str, since: int) -> None:
        """Gives a tensor a name: its own if node number `since` or a later one made it."""
        recent = self.nodes[since:]
        if not any(tensor in node.output for node in recent):
            self.nodes.append(
                helper.make_node("Identity", [tensor], [name], self.new_name("Identity"))
            )
            return
        for node in recent:
            for names in (node.input, node.output):
                names[:] = [name if each == tensor else each for each in names]


def onnx_type(dtype: Any) -> int:
    if dtype == "bfloat16":
        raise ValueError("ONNX Runtime cannot compute in bfloat16")
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _needed(nodes: Sequence[Any], outputs: Sequence[Any]) -> set[str]:
    needed = {output.name for output in outputs}
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
    return needed


def assemble(
    nodes: Sequence[Any], inputs: Sequence[Any], outputs: Sequence[Any], constants: Iterable[Any]
) -> ModelProto:
    """Nodes and constants that no output needs are left out."""
    needed = _needed(nodes, outputs)
    kept = [node for node in nodes if not needed.isdisjoint(node.output)]
    used = [constant for constant in constants if constant.name in needed]
    return helper.make_model(
        helper.make_graph(kept, "mxops", inputs, outputs, used),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name=PRODUCER,
    )
