"""For users of BMXNet: its checkpoints, and the names of its custom operators.

Importing this registers the operator names of BMXNet's ``math_ops.py``.

Scripts and checkpoints that were made with that file then run unchanged. The names are opt-in
because, as in the original, the gradient of every one of them is the identity.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from mxops._core import Shape
from mxops.export import files
from mxops.ops.amax import AmaxProp
from mxops.ops.channel_mean import ChannelMeanProp
from mxops.ops.clip import ClipProp
from mxops.ops.debug import DebugProp
from mxops.ops.round import RoundProp
from mxops.ops.tanh import TanhProp

import mxnet as mx


def load_bmxnet(
    prefix: str | Path, epoch: int, word_bits: int | None = None
) -> tuple[mx.sym.Symbol, dict[str, Any], dict[str, Any]]:
    """Like ``mx.model.load_checkpoint``, for a model of BMXNet 1 with 1-bit layers.

    Its layers become ``mxops.sign`` and stock operators, and binarized weights become -1 and +1.
    Any other operator of BMXNet raises ValueError. A binarized dense layer needs `word_bits`, 32 or
    64 as the converter was built, unless its weights are stored in 64-bit elements.
    """
    symbol, params = files.load_checkpoint(*files.checkpoint_paths(prefix, epoch), word_bits)
    states = {name: params.pop(name) for name in symbol.list_auxiliary_states() if name in params}
    return symbol, params, states


class OldTanhProp(TanhProp, op_type="tanh"):
    grad = "ste"


class OldClipProp(ClipProp, op_type="clip_by_0_1"):
    grad = "ste"


class OldRoundProp(RoundProp, op_type="around"):
    ties = "away"


class OldAmaxProp(AmaxProp, op_type="amax"):
    broadcast = True
    grad = "ste"


class OldChannelMeanProp(ChannelMeanProp, op_type="pro_channel_reduce_mean"):
    broadcast = True
    grad = "ste"

    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        return super().reduced_axes(shape) if len(shape) > 2 else ()


class OldDebugProp(DebugProp, op_type="debug"):
    values = True
