"""Passes change a graph in place. Each value with an origin goes on standing for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from mxops._graph import Graph
from mxops._passes.fold import fold_constants
from mxops._passes.gains import hoist_gains
from mxops._passes.grids import mark_grids, share_quantizers
from mxops._passes.respell import respell
from mxops._passes.simplify import drop_identities, fold_padding, pool_first

Pass = Callable[[Graph], None]

SIMPLIFY: list[Pass] = [drop_identities, respell, fold_padding, pool_first]
"""These need no parameters, and leave them as they are."""
COMMON: list[Pass] = [
    *(drop_identities, hoist_gains, *SIMPLIFY),
    *(mark_grids, fold_constants, share_quantizers),
]


def after(passes: Iterable[Pass], original: Graph) -> Graph:
    graph = original.copy()
    for each in passes:
        each(graph)
    return graph
