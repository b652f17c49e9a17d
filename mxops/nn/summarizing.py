"""A table of a model's layers, with their bit widths and sizes."""

from __future__ import annotations

import math
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from mxops.nn.blocks import QuantizeActivation, Sign
from mxops.nn.conversion import WEIGHTED
from mxops.nn.layers import QuantizedLayer
from mxops.nn.trees import walk
from mxops.ops.quantize import FULL_PRECISION, quantize_weight

import mxnet as mx
import numpy as np
from mxnet import gluon

HEADINGS = ("Layer", "Output", "Parameters", "Bits", "Values", "MACs", "Bytes*", "float32 bytes")
FOOTNOTE = (
    "Values: distinct weights in use. MACs: multiply-accumulates per sample.\n"
    "* An estimate, for weights packed at their bit width. Checkpoints hold them in float."
)


@dataclass
class Row:
    name: str
    output: str = ""
    parameters: int = 0
    bits: int | None = None
    values: int | None = None
    macs: int = 0
    packed_bytes: int = 0

    def cells(self) -> list[str]:
        counts = (self.parameters, self.bits, self.values, self.macs, self.packed_bytes)
        numbers = (*counts, 4 * self.parameters)
        return [self.name, self.output, *(f"{number:,}" if number else "" for number in numbers)]


def summary(net: gluon.Block, x: Any, *more_inputs: Any) -> None:
    """Runs `net` on `x` once, in prediction mode, and prints a row per layer and the totals."""
    rows = measure(net, x, *more_inputs)
    total = Row(
        "Total",
        parameters=sum(row.parameters for row in rows),
        macs=sum(row.macs for row in rows),
        packed_bytes=sum(row.packed_bytes for row in rows),
    )
    table = [list(HEADINGS), *(row.cells() for row in (*rows, total))]
    widths = [max(map(len, column)) for column in zip(*table)]
    for line in table:
        cells = [
            cell.ljust(width) if column < 2 else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths))
        ]
        print("  ".join(cells).rstrip())
    print(FOOTNOTE)


def measure(net: gluon.Block, *inputs: Any) -> list[Row]:
    """A row for each call of a block that has parameters or no children, in the order of calls."""
    rows: list[Row] = []
    unfinished: list[tuple[int, Any]] = []
    counted: set[gluon.Parameter] = set()

    def before(block: gluon.Block, inputs: Any) -> None:
        unfinished.append((len(rows), inputs))

    def after(block: gluon.Block, _: Any, output: Any) -> None:
        place, inputs = unfinished.pop()
        rows.insert(place, _row(block, inputs[0], output, counted))

    with ExitStack() as restore, mx.autograd.pause():
        for block in {block for _, block in walk(net)}:
            if getattr(block, "_active", False):
                # A hybridized block would not call its children.
                block._active = False
                restore.callback(setattr, block, "_active", True)
            if len(block.params.keys()) or not block._children:
                restore.enter_context(block.register_forward_pre_hook(_on_arrays(before)))
                restore.enter_context(block.register_forward_hook(_on_arrays(after)))
        net(*inputs)
    return rows


def _on_arrays(hook: Any) -> Any:
    """Deferred initialisation also calls blocks, on symbols."""
    return lambda block, inputs, *rest: (
        None if isinstance(inputs[0], mx.sym.Symbol) else hook(block, inputs, *rest)
    )


def _row(block: gluon.Block, x: Any, output: Any, counted: set[gluon.Parameter]) -> Row:
    """A parameter that is shared, or in a block that is called again, counts once."""
    outputs = output if isinstance(output, (list, tuple)) else [output]
    shapes = " ".join(str(each.shape) for each in outputs if hasattr(each, "shape"))
    row = Row(f"{block.name} ({type(block).__name__})", shapes)
    if isinstance(block, (QuantizeActivation, Sign)):
        row.bits = int(block.settings.get("bits", 1))
    low_bit = isinstance(block, QuantizedLayer) and block.weight_bits != FULL_PRECISION
    if isinstance(block, WEIGHTED):
        weight = block.weight.data(x.context)
        used = quantize_weight(weight, block.weight_bits, block.per) if low_bit else weight
        row.bits = block.weight_bits if low_bit else 8 * np.dtype(weight.dtype).itemsize
        row.values = np.unique(used.asnumpy()).size
        # Each element on the side of the weight's first axis meets one slice of the weight.
        transposed = getattr(block, "_op_name", "").lower() == "deconvolution"
        row.macs = (x if transposed else output).size * math.prod(weight.shape[1:]) // x.shape[0]
    for parameter in set(block.params.values()) - counted:
        counted.add(parameter)
        size, bits = parameter.list_data()[0].size, 8 * np.dtype(parameter.dtype).itemsize
        if low_bit and parameter is block.weight:
            bits = block.weight_bits
        row.parameters += size
        row.packed_bytes += math.ceil(size * bits / 8)
    return row
