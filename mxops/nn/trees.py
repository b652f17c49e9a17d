"""Walking and copying the tree of blocks that a Gluon model is."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from mxnet import gluon


def walk(block: gluon.Block, path: str = "") -> Iterator[tuple[str, gluon.Block]]:
    """Parents first, in the order of registration, with paths such as ``features.0``."""
    yield path, block
    for key, child in block._children.items():
        yield from walk(child, f"{path}.{key}" if path else key)


def copy_model(net: gluon.Block) -> gluon.Block:
    """A deep copy. On its own, ``deepcopy`` would share compiled graphs and lose gradients."""
    stand_ins: dict[int, Any] = {id(p): _copy_parameter(p) for p in net.collect_params().values()}
    for _, block in walk(net):
        if isinstance(block, gluon.HybridBlock):
            stand_ins[id(block._cached_op)] = None
    duplicate = copy.deepcopy(net, stand_ins)
    for _, block in walk(duplicate):
        if isinstance(block, gluon.HybridBlock):
            block._clear_cached_op()
    return duplicate


def _copy_parameter(parameter: gluon.Parameter) -> gluon.Parameter:
    duplicate = copy.copy(parameter)
    duplicate._trainer = None
    if parameter._data is not None:
        duplicate._init_impl(parameter._reduce(), parameter.list_ctx())
    return duplicate
