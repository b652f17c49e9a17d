"""The block that `load` gives for a model that is one program."""

from __future__ import annotations

import ctypes
import threading
from typing import Any

from mxops._graph import Graph
from mxops._runtime import bridge
from mxops.ops.program import ProgramProp

from mxnet import gluon
from mxnet.ndarray import NDArray

MAIN_THREAD = threading.main_thread().ident


def is_one_program(graph: Graph) -> bool:
    """On the graph's inputs."""
    node = graph.outputs[0].producer
    return (
        len(graph.outputs) == 1
        and isinstance(node.operator, ProgramProp)
        and all(value.is_variable for value in node.inputs)
        and [value for value in node.inputs if value.constant is not None] == [node.inputs[-1]]
    )


class PackedBlock(gluon.SymbolBlock):
    """Runs its program at once, since the way through MXNet adds a tenth to a small model's time.

    Other threads than the main one take that way, so that they share MXNet's OpenMP team and one
    working memory. So does any call that is unusual, or wrong.
    """

    def __init__(self, outputs: Any, inputs: Any, params: Any = None) -> None:
        super().__init__(outputs, inputs, params)
        self._program_graph = self._cached_graph
        variables, symbol = self._cached_graph
        node = Graph.of(symbol).outputs[0].producer
        *data, numbers = (value.name for value in node.inputs)
        self._places = [[each.name for each in variables].index(name) for name in data]
        self._numbers_name = numbers
        attributes = node.operator.attributes()  # type: ignore[union-attr]
        fields = (node.label, *(text for pair in attributes.items() for text in pair))
        self._description = "".join(f"{text}\0" for text in fields).encode()

    def forward(self, *inputs: Any) -> Any:
        if (
            threading.get_ident() == MAIN_THREAD
            and self._cached_graph is self._program_graph
            and not self._callback
            and [*map(type, inputs)] == [NDArray] * len(self._in_format)
        ):
            numbers = self._reg_params[self._numbers_name].data()
            arrays = *map(inputs.__getitem__, self._places), numbers
            if handle := bridge.call_at_once(self._description, arrays):
                return NDArray(ctypes.c_void_p(handle))
        return super().forward(*inputs)
