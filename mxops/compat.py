"""For users of BMXNet: its checkpoints, and the names of its custom operators.

Importing this registers the operator names of BMXNet's ``math_ops.py``, but for any that you have
given to an operator of `mxops.extend`. Scripts and checkpoints that were made with that file then
run unchanged. The names are opt-in because the gradient of every one of them is the identity.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mxops._graph.files import checkpoint_paths, read_checkpoint
from mxops._graph.running import as_ndarray
from mxops.ops.bmxnet_names import BMXNET_NAMES, register_bmxnet_name

import mxnet as mx

__all__ = ["load_bmxnet"]


def load_bmxnet(
    prefix: str | Path, epoch: int, word_bits: int | None = None
) -> tuple[mx.sym.Symbol, dict[str, Any], dict[str, Any]]:
    """Like ``mx.model.load_checkpoint``, for a model of BMXNet 1 with 1-bit layers.

    Its layers become ``mxops.sign`` and stock operators, and binarized weights become -1 and +1.
    Any other operator of BMXNet raises ValueError, and so do `word_bits` that are not the file's.
    """
    graph = read_checkpoint(*checkpoint_paths(prefix, epoch), word_bits)
    symbol, params = graph.symbol(), {k: as_ndarray(v) for k, v in graph.parameters().items()}
    states = {name: params.pop(name) for name in symbol.list_auxiliary_states() if name in params}
    return symbol, params, states


for _name in BMXNET_NAMES:
    register_bmxnet_name(_name)
