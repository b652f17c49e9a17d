"""Runs a graph on MXNet: plainly for a reference, or as ``Module`` would."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mxops._core import Array
from mxops.export.graph import LOG_PREFIX, VARIABLE, Entry, Graph, Node, make_node

import mxnet as mx
import numpy as np

STDERR = 2
LOG_LINE = re.compile(f"^{LOG_PREFIX}.*\n".encode(), re.MULTILINE)
_redirection = threading.RLock()


def as_ndarray(array: Any) -> Any:
    if isinstance(array, mx.nd.NDArray):
        return array
    return mx.nd.array(np.ascontiguousarray(array).reshape(array.shape), mx.cpu(), array.dtype)


def evaluate(graph: Graph, entries: Sequence[Entry], arrays: Mapping[str, Any]) -> list[Array]:
    """The entries' values for inference, with every node computed by itself."""
    part = graph.pruned(entries)
    barriers: dict[Entry, Entry] = {}

    def behind_barrier(copy: Graph, entry: Entry) -> Entry:
        # A CachedOp derives the gradient at once, and refuses an operator that has none.
        if copy.nodes[entry[0]]["op"] != VARIABLE and entry not in barriers:
            barriers[entry] = copy.add(make_node("BlockGrad", f"barrier{len(barriers)}", [entry]))
        return barriers.get(entry, entry)

    def stop_gradients(copy: Graph, index: int, node: Node) -> None:
        node["inputs"] = [behind_barrier(copy, entry) for entry in node["inputs"]]

    part = part.rewrite(stop_gradients)
    # It also needs some variable to derive it for.
    anchor = part.names().new("anchor")
    heads = [behind_barrier(part, head) for head in part.heads]
    symbol = part.symbol([*heads, part.add(make_node(VARIABLE, anchor))])
    arrays = {**arrays, anchor: np.zeros(1, np.float32)}
    with mx.cpu(), mx.autograd.pause():
        outputs = mx.nd.CachedOp(symbol)(*(as_ndarray(arrays[k]) for k in symbol.list_inputs()))
    return [output.asnumpy() for output in outputs[:-1]]


def evaluate_fused(
    graph: Graph, entries: Sequence[Entry], arrays: Mapping[str, Any]
) -> list[Array]:
    """Through an inference bind, in which oneDNN merges neighbouring nodes."""
    symbol = graph.symbol(entries)
    # A merged convolution and sum may write over an argument.
    arguments, states = (
        {name: as_ndarray(arrays[name]).copy() for name in names}
        for names in (symbol.list_arguments(), symbol.list_auxiliary_states())
    )
    with without_logging():
        executor = symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null")
    return [output.asnumpy() for output in executor.forward(is_train=False)]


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
