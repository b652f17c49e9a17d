"""Runs a graph on MXNet: plainly for a reference, or as ``Module`` would."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mxops._core import Array
from mxops._graph.graph import VARIABLE, Graph, Value

import mxnet as mx
import numpy as np

STDERR = 2
LOG_PREFIX = r"\[\d\d:\d\d:\d\d\] \S+:\d+: "
"""The time and the place in MXNet's source."""
LOG_LINE = re.compile(f"^{LOG_PREFIX}.*\n".encode(), re.MULTILINE)
_redirection = threading.RLock()


def cause_of(error: Exception) -> str:
    """The cause in an MXNet error, without the C++ traceback."""
    frames = re.compile(r'^(Traceback \(most|  File "|  \[bt\]).*\n', re.MULTILINE)
    line = frames.sub("", str(error)).strip().rpartition("MXNetError: ")[2].partition("\n")[0]
    return re.sub(LOG_PREFIX, "", line)


def as_ndarray(array: Array) -> Any:
    return mx.nd.array(np.ascontiguousarray(array).reshape(array.shape), mx.cpu(), array.dtype)


def evaluate(
    graph: Graph, inputs: Mapping[str, Array], values: Sequence[Value] = ()
) -> list[Array]:
    """The outputs, or else these values, for inference and with every node computed by itself."""
    part = graph.copy(values)
    given = {**part.parameters(), **inputs}
    with mx.cpu(), mx.autograd.pause():
        arrays = {name: as_ndarray(given[name]) for name in part.variables()}
        return [output.asnumpy() for output in compiled(part)(arrays)]


def compiled(graph: Graph) -> Callable[[Mapping[str, Any]], list[Any]]:
    """A function from the NDArrays of its variables to those of its outputs. It changes `graph`."""
    # A CachedOp derives the gradient at once, and refuses an operator that has none.
    for value in graph.values():
        if not value.is_variable:
            value.hand_over(graph.add("BlockGrad", "barrier", value))
    # It also needs some variable to derive it for.
    anchor = graph.add(VARIABLE, "anchor")
    symbol = graph.symbol([*graph.outputs, anchor])
    run, names = mx.nd.CachedOp(symbol), symbol.list_inputs()

    def outputs(given: Mapping[str, Any]) -> list[Any]:
        arrays = {**given, anchor.name: mx.nd.zeros(1)}
        return [each.as_nd_ndarray() for each in run(*(arrays[name] for name in names))[:-1]]

    return outputs


def bind(graph: Graph, inputs: Mapping[str, Array]) -> Any:
    """An executor for inference, in which oneDNN merges neighbouring nodes."""
    symbol, arrays = graph.symbol(), {**graph.parameters(), **inputs}
    arguments, states = (
        [as_ndarray(arrays[name]) for name in names]
        for names in (symbol.list_arguments(), symbol.list_auxiliary_states())
    )
    with without_logging():
        return symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null")


def evaluate_fused(graph: Graph, inputs: Mapping[str, Array]) -> list[Array]:
    """At the second call, since the first can leave arrays in a layout that a node then refuses."""
    executor = bind(graph, inputs)
    executor.forward()
    # A merged convolution and sum may have written over an input.
    again = {name: as_ndarray(inputs[name]) for name in executor.arg_dict if name in inputs}
    return [output.asnumpy() for output in executor.forward(**again)]


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    """Holds back the lines that MXNet's C++ logs. What else is written meanwhile comes after."""
    with _redirection, tempfile.TemporaryFile() as held:
        original = os.dup(STDERR)
        try:
            os.dup2(held.fileno(), STDERR)
            yield
        finally:
            os.dup2(original, STDERR)
            os.close(original)
            held.seek(0)
            os.write(STDERR, LOG_LINE.sub(b"", held.read()))
