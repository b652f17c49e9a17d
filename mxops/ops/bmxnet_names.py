"""The operators of BMXNet's ``math_ops.py``. The gradient of every one of them is the identity."""

from __future__ import annotations

from mxops._core import Operator, Shape, registry
from mxops.ops.amax import AmaxProp
from mxops.ops.channel_mean import ChannelMeanProp
from mxops.ops.clip import ClipProp
from mxops.ops.debug import DebugProp
from mxops.ops.round import RoundProp
from mxops.ops.tanh import TanhProp


class OldChannelMeanProp(ChannelMeanProp):
    def reduced_axes(self, shape: Shape) -> tuple[int, ...]:
        return super().reduced_axes(shape) if len(shape) > 2 else ()


BMXNET_NAMES: dict[str, tuple[type[Operator], dict[str, object]]] = {
    "tanh": (TanhProp, {"grad": "ste"}),
    "clip_by_0_1": (ClipProp, {"grad": "ste"}),
    "around": (RoundProp, {"ties": "away"}),
    "amax": (AmaxProp, {"broadcast": True, "grad": "ste"}),
    "pro_channel_reduce_mean": (OldChannelMeanProp, {"broadcast": True, "grad": "ste"}),
    "debug": (DebugProp, {"values": True}),
}


def register_bmxnet_name(op_type: str) -> None:
    """If it is one, and no user's operator has it."""
    if op_type in BMXNET_NAMES and op_type not in registry.operators:
        base, defaults = BMXNET_NAMES[op_type]
        type(op_type, (base,), {**defaults, "__module__": __name__}, op_type=op_type)
