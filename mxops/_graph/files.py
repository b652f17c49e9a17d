"""Checkpoints: a symbol file, and a parameters file for each epoch."""

from __future__ import annotations

import errno
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from mxops._core import Array, registry
from mxops._graph import bmxnet
from mxops._graph.graph import CUSTOM, Graph, Node
from mxops._graph.model import give_parameters, plain, require_known_operator
from mxops._graph.running import as_ndarray, cause_of, without_logging
from mxops.ops.bmxnet_names import register_bmxnet_name

import mxnet as mx

NUMPY_MODE_MAGIC = (0xF993FACA).to_bytes(4, "little")
"""How the first array begins, after the file's header of 24 bytes."""
MOST_OUTPUTS = 2**16


def checkpoint_paths(prefix: str | os.PathLike[str], epoch: int) -> tuple[Path, Path]:
    return Path(f"{os.fspath(prefix)}-symbol.json"), Path(f"{os.fspath(prefix)}-{epoch:04}.params")


def refuse_folder(path: str | os.PathLike[str]) -> None:
    text = os.fspath(path)
    if text.endswith(os.sep) or Path(text).is_dir():
        raise ValueError(f"{text!r} is a folder; give a name inside it, like {Path(text, 'model')}")


def serialize_symbol(graph: Graph, **header: str) -> bytes:
    saved = json.loads(graph.symbol().tojson(remove_amp_cast=False))
    saved["attrs"].update((key, ["str", text]) for key, text in header.items())
    return json.dumps(saved, indent=1, ensure_ascii=False).encode()


def serialize_parameters(graph: Graph) -> bytes:
    """MXNet saves only to a path, and would not notice a full disk there."""
    states = set(graph.symbol().list_auxiliary_states())
    arrays = {
        f"{'aux' if name in states else 'arg'}:{name}": as_ndarray(array)
        for name, array in graph.parameters().items()
    }
    with tempfile.NamedTemporaryFile() as file:
        try:
            mx.nd.save(file.name, arrays)
            content = file.read()
            mx.nd.load_frombuffer(content)
        except mx.MXNetError:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file.name) from None
    return content


def saved_in_numpy_mode(parameters: Path) -> bool:
    """MXNet reads such a file only in NumPy mode, and any other only outside it."""
    with parameters.open("rb") as file:
        return file.read(28)[24:] == NUMPY_MODE_MAGIC


def read_parameters(path: Path) -> dict[str, Array]:
    with mx.util.np_array(False), mx.np_shape(saved_in_numpy_mode(path)):
        try:
            loaded = mx.nd.load_frombuffer(path.read_bytes())
        except (mx.MXNetError, UnicodeDecodeError) as error:
            raise ValueError(
                f"{path} is damaged or no parameters file: {cause_of(error)}"
            ) from None
        if loaded and not isinstance(loaded, dict):
            raise ValueError(f"{path} holds arrays without names")
        return plain(loaded or {})


def read_checkpoint(
    symbol_path: Path, parameters_path: Path, word_bits: int | None = None
) -> Graph:
    """With its parameters. BMXNet's operators are translated."""
    (saved, graph), arrays = read_graph(symbol_path), read_parameters(parameters_path)
    try:
        for node in graph:
            if node.op == CUSTOM and not _is_registered(node):
                register_bmxnet_name(node.label)
                require_known_operator(node)
        with without_logging():
            if any(node.op in bmxnet.OPERATORS for node in graph):
                give_parameters(graph, arrays)
                bmxnet.translate(graph, word_bits)
                symbol, arrays = graph.symbol(), graph.parameters()
            else:  # MXNet brings the graphs of older releases up to date.
                symbol = mx.sym.load_json(json.dumps(saved, ensure_ascii=False))
    except (mx.MXNetError, TypeError, ValueError) as error:
        raise ValueError(f"{symbol_path}: {cause_of(error)}") from None
    header, graph = graph.header, Graph.of(symbol)
    graph.header = {**header, **graph.header}
    give_parameters(graph, arrays)
    return graph


def _is_registered(node: Node) -> bool:
    """Of a plain `CustomOp`, MXNet tells that only by trying."""
    if node.label in registry.operators:
        return node.operator is not None
    try:
        mx.sym.Custom(*(mx.sym.var(value.name) for value in node.inputs), **node.attributes)
    except mx.MXNetError as error:
        return "Cannot find custom operator" not in str(error)
    return True


def read_graph(path: Path) -> tuple[Any, Graph]:
    content = path.read_bytes()
    try:
        saved = json.loads(content)  # Given bytes, it finds the encoding and skips a BOM.
        _check_indices(saved)
        return saved, Graph.parse(saved)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or no symbol file: {cause}") from None


def _check_indices(saved: Any) -> None:
    """MXNet trusts them."""
    nodes, starts = saved["nodes"], saved.get("node_row_ptr")

    def check(entries: Any, limit: int, owner: str) -> None:
        for source, output, *_ in entries:
            if not 0 <= source < limit:
                raise ValueError(f"{owner} refers to node {source}, which is not before it")
            count = starts[source + 1] - starts[source] if starts else MOST_OUTPUTS
            if not 0 <= output < min(count, MOST_OUTPUTS):
                raise ValueError(f"{owner} refers to output {output} of node {source}")

    for index, node in enumerate(nodes):
        check(node["inputs"], index, f"node {node['name']!r}")
    check(saved["heads"], len(nodes), "an output")
    if not saved["heads"]:
        raise ValueError("it has no outputs")
