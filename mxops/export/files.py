"""Reading checkpoints, and writing results."""

from __future__ import annotations

import errno
import importlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mxops.export import bmxnet
from mxops.export.graph import CUSTOM, Graph, cause_of, operator_of
from mxops.export.model import plain_parameters
from mxops.export.running import without_logging

import mxnet as mx

NUMPY_MODE_MAGIC = (0xF993FACA).to_bytes(4, "little")
"""How the first array begins, after the file's header of 24 bytes."""


def checkpoint_paths(prefix: str | Path, epoch: int) -> tuple[Path, Path]:
    return Path(f"{prefix}-symbol.json"), Path(f"{prefix}-{epoch:04}.params")


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the whole new file or, if anything fails, what was there before."""
    write_together({path: content})


def write_together(contents: Mapping[Path, bytes]) -> None:
    """No file is replaced until all are on the disk. Links are followed, and modes are kept."""
    scratches: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():
                path.write_bytes(content)  # A pipe or a device takes it, and a folder refuses.
                continue
            real = Path(os.path.realpath(path))
            scratches[path] = real.with_name(f".{real.name[:50]}.{secrets.token_hex(4)}.partial")
            with scratches[path].open("xb") as file:
                if real.exists():
                    shutil.copymode(real, scratches[path])
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        for path, scratch in scratches.items():
            scratch.replace(os.path.realpath(path))
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        for scratch in scratches.values():
            if scratch.exists():
                scratch.unlink()


def serialize_parameters(arrays: Mapping[str, Any]) -> bytes:
    """MXNet saves only to a path, and would not notice a full disk there."""
    with tempfile.NamedTemporaryFile() as file:
        mx.nd.save(file.name, dict(arrays))
        content = file.read()
    try:
        mx.nd.load_frombuffer(content)
    except mx.MXNetError:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), file.name) from None
    return content


def saved_in_numpy_mode(parameters: Path) -> bool:
    """MXNet reads such a file only in NumPy mode, and any other only outside it."""
    with parameters.open("rb") as file:
        return file.read(28)[24:] == NUMPY_MODE_MAGIC


def load_parameters(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    try:
        loaded = mx.nd.load_frombuffer(content)
    except (mx.MXNetError, UnicodeDecodeError) as error:
        raise ValueError(f"{path} is damaged or no parameters file: {cause_of(error)}") from None
    if loaded and not isinstance(loaded, dict):
        raise ValueError(f"{path} holds arrays without names")
    return plain_parameters(loaded or {})


def load_checkpoint(
    symbol_path: Path, parameters_path: Path, word_bits: int | None = None
) -> tuple[mx.sym.Symbol, dict[str, Any]]:
    """BMXNet's operators are translated, with `word_bits` for its binarized weights."""
    (saved, nodes), params = _read_graph(symbol_path), load_parameters(parameters_path)
    try:
        for node in nodes:
            if node["op"] == CUSTOM:
                importlib.import_module("mxops.compat")
                operator_of(node)
        with without_logging():
            if all(node["op"] not in bmxnet.OPERATORS for node in nodes):
                return mx.sym.load_json(json.dumps(saved, ensure_ascii=False)), params
            graph = Graph(nodes, [head[:2] for head in saved["heads"]], saved.get("attrs", {}))
            graph, params = bmxnet.translate(graph, params, word_bits)
            return graph.symbol(), params
    except (mx.MXNetError, ValueError) as error:
        raise ValueError(f"{symbol_path}: {cause_of(error)}") from None


def _read_graph(path: Path) -> tuple[Any, list[dict[str, Any]]]:
    """The JSON and its nodes. Checks the structure, because MXNet trusts a graph's indices."""
    content = path.read_bytes()
    try:
        saved = json.loads(content)  # Given bytes, it finds the encoding and skips a BOM.
        return saved, _checked_nodes(saved)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or no symbol file: {cause}") from None


def _checked_nodes(saved: Any) -> list[dict[str, Any]]:
    """The nodes, with the attributes that older releases kept under other keys."""
    nodes = saved["nodes"]
    starts = saved.get("node_row_ptr")

    def check(entries: Any, limit: int, owner: str) -> None:
        for source, output, *_ in entries:
            if not 0 <= source < limit:
                raise ValueError(f"{owner} refers to node {source}, which is not before it")
            if output < 0 or (starts and output >= starts[source + 1] - starts[source]):
                raise ValueError(f"{owner} refers to output {output} of node {source}")

    for index, node in enumerate(nodes):
        check(node["inputs"], index, f"node {node['name']!r}")
    check(saved["heads"], len(nodes), "an output")
    if not saved["heads"]:
        raise ValueError("it has no outputs")
    return [
        {
            "op": node["op"],
            "name": node["name"],
            "inputs": [entry[:2] for entry in node["inputs"]],
            "attrs": {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})},
        }
        for node in nodes
    ]
