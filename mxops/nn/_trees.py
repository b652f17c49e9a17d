"""Walking, watching and copying the tree of blocks that a Gluon model is."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mxnet as mx
from mxnet import gluon
from mxnet.gluon import nn

WEIGHTED = (nn.Dense, nn.conv_layers._Conv)


def walk(block: gluon.Block, path: str = "") -> Iterator[tuple[str, gluon.Block]]:
    """Parents first, in the order of registration, with paths such as ``features.0``."""
    yield path, block
    for key, child in block._children.items():
        yield from walk(child, f"{path}.{key}" if path else key)


def blocks_in(net: gluon.Block) -> list[gluon.Block]:
    """In the order of `walk`. A block that is registered twice is listed once."""
    return list(dict.fromkeys(block for _, block in walk(net)))


def blocks_named(net: gluon.Block, name: str) -> list[gluon.Block]:
    """The blocks with that name or path, and all inside them."""
    named = (block for path, block in walk(net) if name in (path, block.name))
    return [inner for block in named for inner in blocks_in(block)]


def has_weights(parameters: Iterable[gluon.Parameter]) -> bool:
    """As against biases, and the vectors of a normalisation."""
    return any(p.name.endswith("weight") or len(p.shape or ()) > 1 for p in parameters)


def count_inputs(net: gluon.Block) -> tuple[int, int]:
    """How many arrays the net needs, and how many it takes."""
    if isinstance(net, gluon.SymbolBlock):
        return len(net._in_format), len(net._in_format)
    is_hybrid = inspect.unwrap(type(net).forward) is gluon.HybridBlock.forward
    signature = inspect.signature(type(net).hybrid_forward if is_hybrid else type(net).forward)
    after_self_and_f = list(signature.parameters.values())[2 if is_hybrid else 1 :]
    needed = optional = 0
    for argument in after_self_and_f:
        if argument.kind is argument.VAR_POSITIONAL:
            return max(needed, 1), sys.maxsize
        if argument.kind < argument.KEYWORD_ONLY and argument.name not in net._reg_params:
            needed += argument.default is argument.empty
            optional += argument.default is None
    return needed, needed + optional


@contextmanager
def predicting_block_by_block(net: gluon.Block) -> Iterator[None]:
    """So that hooks see every call: a hybridized block would not call its children."""
    with ExitStack() as restore, mx.autograd.pause():
        for block in blocks_in(net):
            if getattr(block, "_active", False):
                block._active = False
                restore.callback(setattr, block, "_active", True)
        yield


def on_arrays(hook: Any) -> Any:
    """Keeps from a hook the calls on symbols that deferred initialisation makes."""
    return lambda block, inputs, *rest: (
        None if inputs and isinstance(inputs[0], mx.sym.Symbol) else hook(block, inputs, *rest)
    )


def copy_model(net: gluon.Block) -> gluon.Block:
    """A deep copy. On its own, ``deepcopy`` would share compiled graphs and lose gradients."""
    stand_ins: dict[int, Any] = {id(p): _copy_parameter(p) for p in net.collect_params().values()}
    for block in blocks_in(net):
        if isinstance(block, gluon.HybridBlock):
            stand_ins[id(block._cached_op)] = None
    duplicate = copy.deepcopy(net, stand_ins)
    for parameter in duplicate.collect_params().values():
        # A learned step refers to the weights that it starts from.
        parameter.__dict__.update(
            {
                k: stand_ins[id(v)]
                for k, v in vars(parameter).items()
                if v is not None and id(v) in stand_ins
            }
        )
    clear_compiled_graphs(duplicate)
    return duplicate


def clear_compiled_graphs(net: gluon.Block) -> None:
    for block in blocks_in(net):
        if isinstance(block, gluon.HybridBlock):
            block._clear_cached_op()


def _copy_parameter(parameter: gluon.Parameter) -> gluon.Parameter:
    duplicate = copy.copy(parameter)
    # The old variable may date from before the shape was known.
    duplicate._trainer = duplicate._var = None
    if parameter._data is not None:
        data = parameter._reduce()
        duplicate.shape = data.shape  # Loading leaves a SymbolBlock's unknown.
        duplicate._init_impl(data, parameter.list_ctx())
    return duplicate
