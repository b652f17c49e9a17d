"""Walking, watching and copying the tree of blocks that a Gluon model is."""

from __future__ import annotations

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.gluon import nn

WEIGHTED = (nn.Dense, nn.conv_layers._Conv)
ARRAYS = (mx.nd.NDArray, np.ndarray)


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
    needed = optional = 0
    for argument in _arguments(net):
        if argument.kind is argument.VAR_POSITIONAL:
            return max(needed, 1), sys.maxsize
        needed += argument.default is argument.empty
        optional += argument.default is None
    return needed, needed + optional


def input_names(net: gluon.Block) -> list[str]:
    if isinstance(net, gluon.SymbolBlock):
        return [variable.name for variable in net._cached_graph[0]]
    return [each.name for each in _arguments(net) if each.kind is not each.VAR_POSITIONAL]


def _arguments(net: gluon.Block) -> list[inspect.Parameter]:
    is_hybrid = inspect.unwrap(type(net).forward) is gluon.HybridBlock.forward
    signature = inspect.signature(type(net).hybrid_forward if is_hybrid else type(net).forward)
    after_self_and_f = list(signature.parameters.values())[2 if is_hybrid else 1 :]
    positional = (each for each in after_self_and_f if each.kind < each.KEYWORD_ONLY)
    return [each for each in positional if each.name not in net._reg_params]


@contextmanager
def predicting_block_by_block(net: gluon.Block) -> Iterator[None]:
    """So that hooks see every call: a hybridized block would not call its children."""
    with ExitStack() as restore, mx.autograd.pause():
        for block in blocks_in(net):
            if getattr(block, "_active", False):
                block._active = False
                restore.callback(setattr, block, "_active", True)
        yield


@contextmanager
def without_hooks(net: gluon.Block) -> Iterator[None]:
    """The user's hooks are for the user's own calls. Hooks that are added meanwhile do run."""
    every = [hooks for b in blocks_in(net) for hooks in (b._forward_pre_hooks, b._forward_hooks)]
    held = [{key: hooks.pop(key) for key in list(hooks)} for hooks in every]
    try:
        yield
    finally:
        for hooks, own in zip(every, held):
            hooks.update(own)


def map_arrays(
    function: Callable[[Any], Any], nested: Any, others: Callable[[Any], Any] = lambda each: each
) -> Any:
    """Over the arrays or symbols in nested lists, tuples and dicts."""
    if isinstance(nested, (list, tuple)):
        return [map_arrays(function, each, others) for each in nested]
    if isinstance(nested, dict):
        return {key: map_arrays(function, each, others) for key, each in nested.items()}
    return function(nested) if isinstance(nested, (*ARRAYS, mx.sym.Symbol)) else others(nested)


def arrays_in(nested: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, nested)
    return found


def predict(net: gluon.Block, inputs: list[Any]) -> list[Any]:
    """The outputs as NumPy arrays. The net gets copies, which it may change in place."""
    with mx.autograd.pause():
        return [y.asnumpy() for y in arrays_in(net(*map_arrays(lambda x: x.copy(), inputs)))]


def assign(parameter: gluon.Parameter, values: Any) -> None:
    """Also to one that has no values yet. That takes their dtype."""
    old = parameter._data[0] if parameter._data else values
    is_numpy = isinstance(old, mx.np.ndarray) if parameter._data else mx.is_np_array()
    array = (mx.np.array if is_numpy else mx.nd.array)(values, dtype=old.dtype)
    if parameter._data:  # MXNet can't write into all the layouts that oneDNN leaves weights in.
        parameter._init_impl(array, parameter.list_ctx())
    else:
        parameter._load_init(array, None, cast_dtype=True, dtype_source="saved")
    parameter.shape = array.shape  # A SymbolBlock's would stay unknown.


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
