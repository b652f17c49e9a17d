"""`load` and `save`: between checkpoints and Gluon's blocks."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

from mxops._graph import Graph, files
from mxops._graph.blocks import call_on_variables, gluon_input_names
from mxops._graph.labels import predict_only, predictions
from mxops._graph.model import give_parameters, plain
from mxops._graph.running import as_ndarray
from mxops._graph.writing import write_together
from mxops.inlining import STATIC
from mxops.nn._trees import count_inputs

import mxnet as mx
import numpy as np
from mxnet import gluon

FLOAT32_FLAG = 0
PARAMETER_NAME = re.compile(r".*(weight|bias|gamma|beta|step|affine|(moving|running)_(mean|var))")


def load(
    prefix: str | os.PathLike[str], epoch: int | None = None, *, word_bits: int | None = None
) -> gluon.SymbolBlock:
    """A hybridized block on the CPU, from ``PREFIX-symbol.json`` and an epoch's parameters.

    The checkpoint may be float, low-bit, packed or BMXNet's. With no epoch, it takes the latest.
    The inputs are the variables that have no parameter. Labels and losses are dropped, and float16
    becomes float32.
    """
    if epoch is None:
        epoch = max(files.epochs_of(prefix), default=0)
    symbol_path, parameters_path = files.checkpoint_paths(prefix, epoch)
    graph = files.read_checkpoint(symbol_path, parameters_path, word_bits)
    graph.set_outputs(predictions(graph))
    predict_only(graph)
    inputs = [name for name, value in graph.variables().items() if value.constant is None]
    if missing := list(filter(PARAMETER_NAME.fullmatch, inputs)):
        raise ValueError(f"{parameters_path} lacks the parameter {missing[0]!r}")
    if not inputs:
        raise ValueError(f"{symbol_path} has no input: each of its variables has a parameter")
    _widen_float16(graph)
    numbered = gluon_input_names(len(inputs))
    return _block_of(graph, numbered if set(numbered) == set(inputs) else inputs)


def _widen_float16(graph: Graph) -> None:
    """MXNet has no float16 layers on a CPU. An input may then be of either dtype."""
    variables, stored = graph.variables(), graph.parameters()
    dtypes = {name: array.dtype for name, array in stored.items()}
    found = graph.symbol([*variables.values(), *graph.outputs]).infer_type_partial(**dtypes)[1]
    for node in graph:
        if node.attributes.get("dtype") == "float16":
            node.set(dtype="float32")
    for (name, value), dtype in zip(variables.items(), found):
        if dtype == np.float16:
            value.producer.set(__dtype__=FLOAT32_FLAG)
            if name in stored:
                value.constant = stored[name].astype(np.float32)
            else:
                value.hand_over(graph.add("Cast", f"{name}_as_float32", value, dtype="float32"))


def save(model: Any, prefix: str | os.PathLike[str], epoch: int = 0) -> None:
    """Writes ``PREFIX-symbol.json`` and the epoch's parameters: both whole, or neither.

    `model` is a hybrid block, or the ``(sym, params)`` that `to_packed` or `fold` returns.
    """
    if isinstance(model, gluon.HybridBlock):
        model = _symbol_of(model), model
    if not isinstance(model, (tuple, list)) or len(model) != 2:
        raise TypeError(f"save takes a HybridBlock or (sym, params), got {type(model).__name__}")
    if not isinstance(epoch, (int, np.integer)) or epoch < 0:
        raise ValueError(f"epoch must be a whole number from 0, got {epoch!r}")
    files.refuse_folder(prefix)
    graph = Graph.of(model[0])
    try:
        give_parameters(graph, plain(model[1]))
    except gluon.parameter.DeferredInitializationError:
        raise ValueError("the block's parameters have no shapes yet; call it once first") from None
    symbol_path, parameters_path = files.checkpoint_paths(prefix, epoch)
    # The epochs share one symbol file.
    for other in [each for each in files.epochs_of(prefix) if each != epoch][-1:]:
        other_path = files.checkpoint_paths(prefix, other)[1]
        if lacking := graph.parameters().keys() - files.read_parameters(other_path).keys():
            raise ValueError(
                f"{other_path} belongs to another graph, which has no {min(lacking)!r}, and "
                f"would not load with a new {symbol_path.name}; choose another prefix"
            )
    with mx.np_shape(mx.is_np_shape() or any(not a.ndim for a in graph.parameters().values())):
        parameters = files.serialize_parameters(graph)
    write_together({parameters_path: parameters, symbol_path: files.serialize_symbol(graph)})


def _symbol_of(block: gluon.HybridBlock) -> mx.sym.Symbol:
    """The graph that it last ran hybridized, or else the one for the inputs that it needs."""
    if block._cached_graph:
        return block._cached_graph[1]
    return call_on_variables(block, gluon_input_names(count_inputs(block)[0]))


def _block_of(graph: Graph, inputs: Sequence[str]) -> gluon.SymbolBlock:
    """Hybridized, with the graph's parameters."""
    symbols = [graph.symbol(), *map(mx.sym.var, inputs)]
    outputs, *variables = (x.as_np_ndarray() if mx.is_np_array() else x for x in symbols)
    with warnings.catch_warnings():  # That the inputs state no dtype.
        warnings.simplefilter("ignore", UserWarning)
        block = gluon.SymbolBlock(outputs, variables)
    for name, value in graph.variables().items():
        if (array := value.constant) is not None:
            parameter, stated = block.params[name], value.producer.attributes
            parameter.lr_mult = float(stated.get("__lr_mult__", 1))
            parameter.wd_mult = float(stated.get("__wd_mult__", 1))
            parameter.dtype = array.dtype.type
            parameter.grad_req = parameter.grad_req if array.dtype.kind == "f" else "null"
            data = as_ndarray(array)
            parameter._load_init(data.as_np_ndarray() if mx.is_np_array() else data, mx.cpu())
    # Gluon cuts the names' common prefix from these keys, and then can't load what it saves.
    block._reg_params = dict(block.params.items())
    block.hybridize(**STATIC)
    return block
