"""An input step for each call of a layer that a net calls several times."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxops.nn._learned import LearnedQuantizer, widest
from mxops.nn._trees import OwnHook, blocks_in

from mxnet import gluon


class QuantizerPerCall(gluon.HybridBlock):
    """Takes its quantizers in turn during a pass of the whole net, and otherwise the widest."""

    def __init__(self, quantizers: Mapping[int, LearnedQuantizer]) -> None:
        super().__init__(prefix="")
        for number, quantizer in sorted(quantizers.items()):
            self.register_child(quantizer, str(number))
        self.calls: int | None = None

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        quantizer = self._children.get(str(self.calls)) or widest(self._children.values())
        if self.calls is not None:
            self.calls += 1
        return quantizer(x)


class _PassMarker(OwnHook):
    def __init__(self, net: gluon.Block, calls: int | None) -> None:
        self.calls = calls
        self.counters = _counters_in(net)
        self.holders = [block for block in blocks_in(net)[1:] if _counters_in(block)]

    def __call__(self, *_: Any) -> None:
        for counter in self.counters:
            counter.calls = self.calls
        # A part that is compiled on its own would keep the step of its first call.
        for holder in self.holders:
            holder._active = False


def count_calls(net: gluon.Block) -> None:
    """Tells the quantizers in `net` when its passes begin and end, in place of any earlier net."""
    for block in blocks_in(net):
        for hooks in (block._forward_pre_hooks, block._forward_hooks):
            for key in [key for key, hook in hooks.items() if isinstance(hook, _PassMarker)]:
                del hooks[key]
    if _counters_in(net):
        net.register_forward_pre_hook(_PassMarker(net, 0))
        net.register_forward_hook(_PassMarker(net, None))


def _counters_in(net: gluon.Block) -> list[QuantizerPerCall]:
    return [block for block in blocks_in(net) if isinstance(block, QuantizerPerCall)]
