"""`load` and `save`: between checkpoints and Gluon's blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mxops._graph import CUSTOM, Graph, Node, Value, files
from mxops._graph.blocks import block_of, call_on_variables, gluon_input_names
from mxops._graph.graph import upstream
from mxops._graph.kinds import BATCH_NORMS, Linear, is_packed
from mxops._graph.labels import LOSS_OUTPUTS, predict_only, predictions
from mxops._graph.model import give_parameters, plain, widen_float16
from mxops._graph.writing import write_together
from mxops.inlining import STATIC
from mxops.nn._importing import take_multipliers
from mxops.nn._packed_block import PackedBlock, is_one_program
from mxops.nn._trees import count_inputs

import mxnet as mx
import numpy as np
from mxnet import gluon

PARAMETER_NAME = re.compile(r".*(weight|bias|gamma|beta|log_step|affine|packed_numbers|_mean|_var)")
INPUTS = "mxops_inputs"
"""In a symbol file's header: the order of a block's inputs, which MXNet does not keep."""


def load(prefix: str | os.PathLike[str], epoch: int | None = None) -> gluon.SymbolBlock:
    """A hybridized block on the CPU, from ``PREFIX-symbol.json`` and an epoch's parameters.

    The checkpoint may be float, low-bit, packed or BMXNet's. With no epoch, it takes the latest.
    The inputs are the variables that have no parameter. Labels and losses are dropped, and float16
    becomes float32.
    """
    if epoch is None:
        epoch = max(_epochs_of(prefix), default=0)
    symbol_path, parameters_path = files.checkpoint_paths(prefix, epoch)
    graph = files.read_checkpoint(symbol_path, parameters_path)
    _keep_predictions(graph)
    _require_parameters(graph, str(parameters_path))
    inputs = [name for name, value in graph.variables().items() if value.constant is None]
    if not inputs:
        raise ValueError(f"{symbol_path} has no input: each of its variables has a parameter")
    stated = graph.header.get(INPUTS, ["", ""])[1].split("\n")
    if set(inputs) <= set(stated):
        inputs.sort(key=stated.index)
    elif all(re.fullmatch("data[0-9]+", name) for name in inputs):
        inputs.sort(key=lambda name: int(name.removeprefix("data")))
    widen_float16(graph)
    block = block_of(graph, inputs, PackedBlock if is_one_program(graph) else gluon.SymbolBlock)
    for name, value in graph.variables().items():
        if value.constant is not None:
            take_multipliers(block.params[name], value.producer.attributes)
    block.hybridize(**STATIC)
    return block


def _epochs_of(prefix: str | os.PathLike[str]) -> list[int]:
    folder, stem = os.path.split(prefix)
    names = (path.name for path in Path(folder).glob("*.params"))
    matches = (re.fullmatch(re.escape(stem) + r"-([0-9]{4,})\.params", name) for name in names)
    return sorted(int(match[1]) for match in matches if match)


def _keep_predictions(graph: Graph) -> None:
    """An output that only passes a label on, for a metric, goes too."""

    def sources(values: Iterable[Value]) -> set[Node]:
        return {n for n in upstream(values) if n.output.is_variable and n.output.constant is None}

    heads = [node for node in graph if node.op in LOSS_OUTPUTS]
    labels = sources(n.inputs[1] for n in heads) - sources(n.inputs[0] for n in heads)
    predict_only(graph)
    outputs = predictions(graph)
    graph.set_outputs([value for value in outputs if not sources([value]) & labels] or outputs)


def _require_parameters(graph: Graph, owner: str) -> None:
    """By its place and its name, since a filter can be an input, and an input be called weight."""
    for node in graph:
        if Linear.of(node) or node.op in (*BATCH_NORMS, CUSTOM, "Embedding", "LeakyReLU"):
            for source in upstream(node.inputs[1:]):
                is_missing = source.output.is_variable and source.output.constant is None
                if is_missing and PARAMETER_NAME.fullmatch(source.name):
                    raise ValueError(f"{owner} lacks the parameter {source.name!r}")


def save(
    model: Any, prefix: str | os.PathLike[str], epoch: int = 0, *, force: bool = False
) -> None:
    """Writes ``PREFIX-symbol.json`` and the epoch's parameters: both whole, or neither.

    `model` is a hybrid block, or the ``(sym, params)`` that `to_packed` or `fold` returns. Unless
    forced, it does not replace the graph of other epochs, nor a trainable model by a packed one.
    """
    header = {}
    if isinstance(model, gluon.SymbolBlock):
        header[INPUTS] = "\n".join(variable.name for variable in model._cached_graph[0])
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
    _require_parameters(graph, "params")
    if not force:
        _refuse_to_lose_a_model(graph, prefix, epoch)
    symbol_path, parameters_path = files.checkpoint_paths(prefix, epoch)
    with mx.np_shape(mx.is_np_shape() or any(not a.ndim for a in graph.parameters().values())):
        parameters = files.serialize_parameters(graph)
    write_together(
        {parameters_path: parameters, symbol_path: files.serialize_symbol(graph, **header)}
    )


def _refuse_to_lose_a_model(graph: Graph, prefix: str | os.PathLike[str], epoch: int) -> None:
    symbol_path, _ = files.checkpoint_paths(prefix, epoch)
    others = [each for each in _epochs_of(prefix) if each != epoch]
    if not symbol_path.is_file() or not (others or is_packed(graph)):
        return
    _, stored = files.read_graph(symbol_path)
    advice = "choose another prefix, or pass force=True"
    if others and _structure(stored) != _structure(graph):
        raise ValueError(
            f"{symbol_path} is another graph, which epoch {others[-1]} needs; {advice}"
        )
    if is_packed(graph) and not is_packed(stored):
        raise ValueError(f"{symbol_path} is a model that can still be trained; {advice}")


def _structure(graph: Graph) -> list[object]:
    """All but the hints, and the names that Gluon makes anew at each trace."""
    places = {node: place for place, node in enumerate(graph)}
    return [
        (
            node.name if node.output.is_variable else node.op,
            {k: v for k, v in node.attributes.items() if node.inputs and not k.startswith("__")},
            [(places[value.producer], value.index) for value in node.inputs],
        )
        for node in places
    ]


def _symbol_of(block: gluon.HybridBlock) -> mx.sym.Symbol:
    """The graph that it last ran hybridized, or else the one for the inputs that it needs."""
    if block._cached_graph:
        return block._cached_graph[1]
    return call_on_variables(block, gluon_input_names(count_inputs(block)[0]))
