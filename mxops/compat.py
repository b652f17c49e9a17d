"""Importing this registers the operator names of BMXNet's ``math_ops.py``.

Scripts and checkpoints that were made with that file then run unchanged. The names are opt-in
because, as in the original, the gradient of every one of them is the identity.
"""

from __future__ import annotations

from mxops._core import Shape
from mxops.ops.amax import AmaxProp
from mxops.ops.channel_mean import ChannelMeanProp
from mxops.ops.clip import ClipProp
from mxops.ops.debug import DebugProp
from mxops.ops.round import RoundProp
from mxops.ops.tanh import TanhProp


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
