"""An export marks its files, so that a later one can tell them from a user's own.

MXNet ignores the mark of a symbol file, and drops it when it saves the graph again.
"""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from mxops._graph import Graph
from mxops._graph.files import checkpoint_paths, serialize_parameters, serialize_symbol

PRODUCER = "mxops"
ONNX_START = re.compile(b"\x08.\x12\x05" + PRODUCER.encode(), re.DOTALL)
"""The fields ``ir_version`` and ``producer_name``, which come first."""
MARK = "mxops_export"


def marked_symbol(graph: Graph, parameters: bytes = b"") -> bytes:
    """A parameters file has no room for a mark, so the symbol's is that file's digest."""
    return serialize_symbol(graph, **{MARK: _digest(parameters)})


def marked_checkpoint(graph: Graph, prefix: Path) -> dict[Path, bytes]:
    parameters = serialize_parameters(graph)
    return dict(zip(checkpoint_paths(prefix, 0), (marked_symbol(graph, parameters), parameters)))


def is_replaceable(path: Path) -> bool:
    """Whether it holds nothing, or what an export wrote."""
    content = _content(path)
    if not content or ONNX_START.match(content) or f'"{MARK}": ['.encode() in content:
        return True
    symbol_path, _ = checkpoint_paths(re.sub(r"-[0-9]+\.params$", "", str(path)), 0)
    return _digest(content).encode() in _content(symbol_path)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
