"""What moves values or pools them."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import zip_longest

from mxops._core import UNKNOWN, Shape
from mxops._graph import Node, Value
from mxops._graph.kinds import RESHAPES, Concat, Pad, Pool
from mxops._targets.packed.builder import ProgramBuilder
from mxops._targets.packed.rules.rule import ANY_AXIS, OutsideError, Rule, windows
from mxops._targets.packed.streams import Buffer, Flow, Term
from mxops.ops.pixel_shuffle import PixelShuffleProp
from mxops.ops.upsample import UpsampleProp

import numpy as np

REDUCTIONS = {"mean": "avg", "_npi_mean": "avg", "max": "max", "_np_max": "max"}
"""With the kind of pooling that each is."""


def _concatenation(node: Node) -> Rule | None:
    """Each part is written where it belongs."""
    if not (concat := Concat.of(node)):
        return None
    rank = len(node.output.shape)
    axes = frozenset(axis for axis in ANY_AXIS if axis % rank == concat.axis)
    if not axes:
        raise OutsideError("it joins another axis than the channels")
    return Rule(node.inputs, lambda b: [term for v in node.inputs for term in b.flows[v]], axes)


def _cuts(node: Node) -> list[slice]:
    """For each axis."""
    given, cuts = node.settings, [slice(None)] * len(node.output.shape)
    if node.op == "slice_axis":
        cuts[given["axis"]] = slice(given["begin"], given["end"])
    else:
        ends = zip_longest(given["begin"], given["end"], given["step"])
        cuts[: len(given["begin"])] = (slice(*each) for each in ends)
    return cuts


def _margins(cut: slice) -> tuple[int, int]:
    """What it adds before and after, which is 0 or less at any size of the axis."""
    before, after = -(cut.start or 0), cut.stop or 0
    if max(before, after) > 0 or cut.step not in (None, 1):
        raise OutsideError("it takes more than some channels, and margins off an image")
    return before, after


def _slice(node: Node) -> Rule | None:
    if node.op not in ("slice_axis", "slice"):
        return None
    (data,), (samples, channels, *image) = node.inputs, _cuts(node)
    if any(_margins(samples)):
        raise OutsideError("it takes only some samples")
    *_, rows, columns = (0, 0), (0, 0), *map(_margins, image)

    def build(builder: ProgramBuilder) -> Flow:
        picked = np.arange(data.shape[1])[channels]
        return [builder.pick(node.name, data, picked, (*rows, *columns))]

    return Rule([data], build)


def _taking(node: Node) -> Rule | None:
    if node.op != "take" or node.settings["axis"] != 1:
        return None
    data, channels = node.inputs[0], node.inputs[1].constant
    if channels is None or channels.ndim != 1 or not np.isin(channels, range(data.shape[1])).all():
        return None
    return Rule([data], lambda builder: [builder.pick(node.name, data, channels.astype(int))])


def _padding(node: Node) -> Rule | None:
    if not (pad := Pad.of(node)):
        return None
    data, margins, mode = node.inputs[0], node.settings["pad_width"][4:], node.settings["mode"]
    if not any(margins):
        return Rule([data], lambda builder: builder.flows[data])
    return Rule([data], lambda b: [b.pick(node.name, data, None, margins, mode, pad.value or 0)])


def _flattening(node: Node) -> Rule | None:
    """To samples and channels, and perhaps further axes of one element."""
    data, shape = node.inputs[0], node.output.shape
    if node.op not in RESHAPES:
        return None
    if math.prod(shape[2:]) != 1 or UNKNOWN in shape[1:]:
        raise OutsideError("of reshapings, the engine has only flattening to a fixed length")

    def build(builder: ProgramBuilder) -> Flow:
        if len(data.shape) == 2:
            return builder.flows[data]
        buffer = builder.stored(data)
        unit = buffer.unit_for(shape[1])
        return [builder.begin(node.name, shape[1], "flatten", buffer, shape[1]).scaled(unit)]

    return Rule([data], build)


def _whole_image(node: Node) -> str | None:
    """The kind of pooling, if it takes all pixels."""
    rank = len(node.inputs[0].shape)
    if node.op == "Pooling":
        is_first = not (node.settings["layout"] or "").endswith("C")
        return node.settings["pool_type"] if node.settings["global_pool"] and is_first else None
    if node.op == "_contrib_AdaptiveAvgPooling2D":
        return "avg" if set(node.settings["output_size"]) <= {1} else None
    if node.op in REDUCTIONS and node.settings["axis"] and rank > 2:
        axes = {axis % rank for axis in node.settings["axis"]}
        axes = set(range(rank)) - axes if node.settings.get("exclude") else axes
        return REDUCTIONS[node.op] if axes == set(range(2, rank)) else None
    return None


def _pooling(node: Node) -> Rule | None:
    data, kind = node.inputs[0], _whole_image(node)
    pool = Pool(kind, (0, 0), (1, 1), (0, 0), False, False) if kind else Pool.of(node)
    if pool is None:
        return None
    if pool.kind not in ("max", "avg"):
        raise OutsideError("the engine has no such pooling")
    # To round the size up is to pad the end further, with what no average counts.
    after = tuple(p + (s - 1) * pool.rounds_up for p, s in zip(pool.pad, pool.stride))
    counts_padding = pool.kind == "avg" and pool.counts_padding and any(pool.pad)
    if counts_padding and after != pool.pad:
        raise OutsideError("it rounds its size up, and counts its padding")
    if not kind and any(margin >= kernel for margin, kernel in zip(after, pool.kernel)):
        raise OutsideError("a window could lie wholly in its padding")

    def maximum(builder: ProgramBuilder, term: Term) -> Term:
        """Right after the step that makes its rows, so that those never leave the cache."""
        term, rest = _without_rising(term)
        term.write(buffer := Buffer(term.stream.channels), 0)
        slides = windows(pool.kernel, pool.stride, (1, 1), pool.pad, pool.pad)
        source = "maximum", buffer, *slides, int(pool.rounds_up)
        return rest(builder.begin(node.name, buffer.channels, *source, after=term.stream))

    def build(builder: ProgramBuilder) -> Flow:
        if pool.kind == "max":
            return [maximum(builder, term) for term in builder.flows[data]]
        buffer = builder.stored(data)
        slides = windows(pool.kernel, pool.stride, (1, 1), pool.pad, after)
        source = "average", buffer, *slides, int(counts_padding)
        return [builder.begin(node.name, buffer.channels, *source).scaled(buffer.unit)]

    return Rule([data], build)


def _without_rising(term: Term) -> tuple[Term, Callable[[Term], Term]]:
    """The term to pool, and what is left to do after that.

    What keeps the order of values may as well follow their maximum, when they are fewer.
    """
    if term.stream.destinations is not None:
        return term, lambda pooled: pooled
    last, signs = term.result, np.where(term.gain < 0, -1.0, 1.0)
    keeps_order = last.name == "clip" or (last.name == "leak" and (last.constants[0] >= 0).all())
    if keeps_order and last.argument and (signs > 0).all():
        inner, rest = _without_rising(last.argument)

        def finish(pooled: Term) -> Term:
            return rest(pooled).apply(last.name, *last.constants).then(term.gain, term.shift)

        return inner, finish
    return Term(term.stream, last, signs), lambda x: x.then(term.gain * signs, term.shift)


def _enlarging(node: Node) -> Rule | None:
    """Pixel shuffle, and nearest upsampling."""
    data, operator, order = node.inputs[0], node.operator, None
    factors: Shape
    if isinstance(operator, (PixelShuffleProp, UpsampleProp)):
        if (operator.layout or "").endswith("C"):
            return None
        factors = operator.factor * (len(data.shape) - 2 if len(operator.factor) == 1 else 1)
        order = getattr(operator, "order", None)
    elif node.op == "depth_to_space":
        factors, order = (node.settings["block_size"],) * 2, "DCR"
    elif (
        node.op == "UpSampling"
        and node.settings["sample_type"] == "nearest"
        and not node.inputs[1:]
    ):
        factors = (node.settings["scale"],) * 2
    else:
        return None
    return Rule([data], lambda b: [_spread(b, node.name, data, (1, *factors)[-2:], order)])


def _spread(
    builder: ProgramBuilder, name: str, data: Value, factors: Shape, order: str | None
) -> Term:
    """The engine wants all channels of the first new pixel, then those of the second."""
    phases, sources = math.prod(factors), np.arange(data.shape[1])
    if order is None:
        sources = np.tile(sources, phases)
    elif order == "CRD":
        sources = sources.reshape(-1, phases).T.ravel()
    term, *others = builder.flows[data]
    stream, channels = term.stream, len(sources) // phases
    is_needed_as_it_is = others or stream.is_shared or stream.sinks
    if order and stream.takes_any_order and not stream.spread and not is_needed_as_it_is:
        stream.order, stream.destinations = sources, np.argsort(sources) % channels
    else:
        term = builder.pick(name, data, sources)
        term.stream.destinations = np.arange(len(sources)) % channels
    term.stream.spread, term.stream.channels = factors, channels
    return term


RECOGNIZERS = (_concatenation, _slice, _taking, _padding, _flattening, _pooling, _enlarging)
