"""What an export starts from: a graph with its parameters, and with what its inputs may be."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from mxops._core import UNKNOWN, Array
from mxops._graph.blocks import as_symbol
from mxops._graph.graph import CUSTOM, Graph, Node
from mxops._graph.labels import find_labels, is_loss, is_supplied
from mxops._graph.shapes import infer
from mxops._graph.sizes import Axes

import mxnet as mx
import numpy as np

FLOAT16_FLAG, FLOAT32_FLAG = "2", "0"


def model_of(
    sym: Any,
    params: Any,
    input_shapes: Mapping[str, Sequence[int]],
    dtypes: Mapping[str, Any] | None = None,
    dynamic_axes: Axes | None = None,
) -> Graph:
    """Raises ValueError unless these fit together. `sym` may be a block, and `params` None."""
    graph = Graph.of(as_symbol(sym, input_shapes))
    for node in graph:
        require_known_operator(node)
    if params is not None:
        give_parameters(graph, {k: v for k, v in plain(params).items() if k not in input_shapes})
    infer(graph, input_shapes, dtypes, dynamic_axes)
    labels, has_only_losses = find_labels(graph), all(map(is_loss, graph.outputs))
    for name, value in graph.variables().items():
        has_batch_axis = UNKNOWN in value.shape
        is_label = name in labels or name.endswith("label") or (has_only_losses and has_batch_axis)
        if params is not None and not is_label and not is_supplied(graph, value):
            if has_batch_axis:
                raise ValueError(f"the shape of input {name!r} is missing")
            raise ValueError(f"the model lacks the parameter {name!r}, which is no input either")
    return graph


def require_known_operator(node: Node) -> None:
    if f'"op": "{CUSTOM}"' in json.dumps(node.subgraphs):
        raise ValueError(
            f"node {node.name!r} holds a Custom operator in a control-flow subgraph, "
            "which cannot be exported"
        )
    if node.op == CUSTOM and node.operator is None:
        raise ValueError(
            f"node {node.name!r} is the Custom operator {node.label!r}, which mxops doesn't know; "
            "import the module that defines it with mxops.extend (--import), or rewrite it so"
        )


def give_parameters(graph: Graph, arrays: Mapping[str, Array]) -> None:
    for name, value in graph.variables().items():
        value.constant = arrays.get(name)


def widen_float16(graph: Graph) -> None:
    """MXNet has no float16 layers on a CPU. An input may then be of either dtype."""
    is_half = any(array.dtype == np.float16 for array in graph.parameters().values())
    for node in graph:
        value, stated = node.output, node.attributes.get("__dtype__")
        if node.attributes.get("dtype") == "float16":
            node.set(dtype="float32")
        if stated == FLOAT16_FLAG:
            node.set(__dtype__=FLOAT32_FLAG)
        if value.constant is not None and value.constant.dtype == np.float16:
            value.constant = value.constant.astype(np.float32)
        elif value.is_variable and value.constant is None:
            # Later inputs may be lengths or positions, which have to stay integers.
            is_data = all(value in reader.inputs[:1] for reader in value.readers)
            if stated == FLOAT16_FLAG or (is_half and is_data and stated is None):
                value.hand_over(graph.add("Cast", f"{node.name}_single", value, dtype="float32"))


def plain(params: Any) -> dict[str, Array]:
    """NumPy arrays, without a checkpoint's prefixes.

    Takes a block, its ``collect_params()``, or a mapping from names to arrays.
    """
    if isinstance(params, mx.gluon.Block):
        params = params.collect_params()
    if not hasattr(params, "items"):
        raise TypeError(f"params must be a block or a dict of arrays, got {type(params).__name__}")
    arrays = {}
    for name, array in params.items():
        if isinstance(array, mx.gluon.Parameter):
            array = array._reduce()  # As Gluon saves it: from any devices, dense or sparse.
        bare = name[4:] if name.startswith(("arg:", "aux:")) else name
        arrays[bare] = array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array)
    return arrays
