"""Export to a graph whose low-bit layers run on integer kernels."""

from __future__ import annotations

from mxops._graph import Graph
from mxops._graph.kinds import is_packed
from mxops._passes import COMMON, after
from mxops._passes.guard import guard_fusions
from mxops._targets.packed.nodes import write_nodes
from mxops._targets.packed.plan import plan_nodes
from mxops._targets.result import Export


def export_packed(model: Graph) -> Export:
    graph = after(COMMON, model)
    plan = plan_nodes(graph)
    write_nodes(graph, plan)
    if not is_packed(graph):
        raise ValueError(
            "there is nothing to pack: no layer has weights from a quantizer of mxops, of up to 8 "
            "bits. Pass the net that mxops.nn.quantize or convert returns, not the float one, nor "
            "the result of mxops.inline, fold or another export"
        )
    guard_fusions(graph)
    width = max((len(name) for name, _ in plan.fates), default=0)
    return Export(graph, [f"{name:{width}}  {fate}" for name, fate in plan.fates])
