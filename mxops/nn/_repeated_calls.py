"""An input step for each call of a layer that a net calls several times."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mxops.nn._learned import LearnedQuantizer, widest
from mxops.nn._trees import blocks_in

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


class _CountingForward:
    """Stands in for a net's `forward`. Gluon would warn of hooks at every ``hybridize``."""

    def __init__(self, net: gluon.Block) -> None:
        self.net, self.counters = net, _counters_in(net)
        self.holders = [block for block in blocks_in(net)[1:] if _counters_in(block)]

    def __call__(self, *inputs: Any) -> Any:
        for holder in self.holders:  # Compiled by itself, it would keep its first call's step.
            holder._active = False
        for counter in self.counters:
            counter.calls = 0
        try:
            return type(self.net).forward(self.net, *inputs)
        finally:
            for counter in self.counters:
                counter.calls = None


def count_calls(net: gluon.Block) -> None:
    """Tells the quantizers in `net` when its passes begin and end, in place of any earlier net."""
    for block in blocks_in(net):
        if isinstance(block.forward, _CountingForward):
            del block.forward
    if _counters_in(net):
        net.forward = _CountingForward(net)


def _counters_in(net: gluon.Block) -> list[QuantizerPerCall]:
    return [block for block in blocks_in(net) if isinstance(block, QuantizerPerCall)]
