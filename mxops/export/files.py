"""Reading checkpoints, and writing results."""

from __future__ import annotations

import importlib
import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mxops.export.graph import CUSTOM, cause_of, operator_of

import mxnet as mx
import numpy as np

NUMPY_MODE_MAGIC = (0xF993FACA).to_bytes(4, "little")
"""How the first array begins, after the file's header of 24 bytes."""


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the whole new file or, if anything fails, what was there before."""
    scratch = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with scratch.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if scratch.exists():
            scratch.unlink()


def plain_parameters(params: Mapping[str, Any]) -> dict[str, Any]:
    """Dense NDArrays on the CPU, without a checkpoint's prefixes."""
    arrays = {}
    for name, array in params.items():
        values = array.asnumpy() if isinstance(array, mx.nd.NDArray) else np.asarray(array)
        bare = name[4:] if name.startswith(("arg:", "aux:")) else name
        arrays[bare] = mx.nd.array(values, dtype=values.dtype, ctx=mx.cpu())
    return arrays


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


def load_symbol(path: Path) -> mx.sym.Symbol:
    """Checks the structure first, because MXNet trusts a graph's indices."""
    content = path.read_bytes()
    try:
        saved = json.loads(content)  # Given bytes, it finds the encoding and skips a BOM.
        nodes = _checked_nodes(saved)
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged or no symbol file: {cause}") from None
    try:
        for node in nodes:
            if node["op"] == CUSTOM:
                importlib.import_module("mxops.compat")
                operator_of(node)
        return mx.sym.load_json(json.dumps(saved, ensure_ascii=False))
    except (mx.MXNetError, ValueError) as error:
        raise ValueError(f"{path}: {cause_of(error)}") from None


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
            "inputs": node["inputs"],
            "attrs": {**node.get("param", {}), **node.get("attr", {}), **node.get("attrs", {})},
        }
        for node in nodes
    ]
