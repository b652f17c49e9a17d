"""A table of a model's layers, with their bit widths and sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from mxops._graph.blocks import block_name, graph_of, working_nodes
from mxops._graph.kinds import Linear, Quantize, weight_chain
from mxops._graph.running import compiled
from mxops.nn._layers import QuantizedLayer, bits_of_block
from mxops.nn._reports import print_table
from mxops.nn._trees import WEIGHTED, blocks_in, input_names, on_arrays, predicting_block_by_block
from mxops.ops.program import PackedLayer, PackedOperator
from mxops.ops.quantize import FULL_PRECISION

import numpy as np
from mxnet import gluon
from mxnet.gluon.block import _flatten

HEADINGS = ("Layer", "Output", "Parameters", "Bits", "Values", "MACs", "Bytes*", "float32 bytes")
FOOTNOTE = (
    "Values: distinct weights in use. MACs: multiply-accumulates per sample, in dense and "
    "convolution layers.\n"
    "* An estimate, for weights packed at their bit width. Only a packed checkpoint holds them so."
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
    print_table([HEADINGS, *(row.cells() for row in (*rows, total))], text_columns=2)
    print(FOOTNOTE)


def measure(net: gluon.Block, *inputs: Any) -> list[Row]:
    """A row for each call of a block that has parameters or no children, in the order of calls.

    A `SymbolBlock` has a row for each node.
    """
    rows: list[Row] = []
    unfinished: list[tuple[int, Any]] = []
    # Layers may see another batch size than the net does, as after `space_to_batch`.
    tally = _Tally(samples=len(_flatten(inputs, "input")[0][0]))
    layers = [block for block in blocks_in(net) if isinstance(block, QuantizedLayer)]
    on_weights = {inner for layer in layers for inner in _weight_quantizers(layer)}

    def before(block: gluon.Block, inputs: Any) -> None:
        unfinished.append((len(rows), inputs))

    def after(block: gluon.Block, _: Any, output: Any) -> None:
        place, inputs = unfinished.pop()
        if isinstance(block, gluon.SymbolBlock):
            rows.extend(_node_rows(block, inputs, tally))
            return
        if block in layers and block.input_quantizer not in (None, *on_weights):
            place += 1
        rows.insert(place, _block_row(block, inputs, output, tally))

    with predicting_block_by_block(net), ExitStack() as hooks:
        for block in set(blocks_in(net)) - on_weights:
            if len(block.params.keys()) or not block._children:
                hooks.enter_context(block.register_forward_pre_hook(on_arrays(before)))
                hooks.enter_context(block.register_forward_hook(on_arrays(after)))
        net(*inputs)
    return rows


@dataclass
class _Tally:
    samples: int
    counted: set[object] = field(default_factory=set)
    owners: dict[object, Row] = field(default_factory=dict)

    def add_parameters(
        self, row: Row, parameters: Iterable[gluon.Parameter], bits: int | None = None
    ) -> None:
        """A parameter that is shared, or in a block that is called again, counts once."""
        for parameter in {each for each in parameters if each not in self.counted}:
            self.counted.add(parameter)
            array = parameter.list_data()[0]
            row.parameters += array.size
            row.packed_bytes += math.ceil(array.size * (bits or _float_bits(array)) / 8)

    def add_packed(
        self,
        row: Row,
        parameters: Iterable[gluon.Parameter],
        store: object,
        layers: Iterable[PackedLayer],
    ) -> list[Row]:
        """A row for each layer, then the node's own, with the bytes that are no weights."""
        rows = []
        self.add_parameters(row, parameters)
        for name, shape, step in layers:
            macs = step.products * shape[0] // self.samples
            layer = Row(name or row.name, str(shape), bits=step.weight_bits, macs=macs)
            if (store, step.weight_offset) not in self.counted:
                self.counted.add((store, step.weight_offset))
                layer.parameters = step.weight_count
                layer.packed_bytes = math.ceil(step.weight_count * step.weight_bits / 8)
            rows.append(layer)
        # All programs share a parameter, so a later one takes its weights from an earlier's rest.
        owner = self.owners.setdefault(store, row)
        owner.packed_bytes -= sum(layer.packed_bytes for layer in rows)
        row.parameters = 0
        return [*rows, row]

    def add_layer(self, row: Row, weight: Any, bits: int | None, filtered: Any) -> None:
        """Each element of `filtered` meets one slice of the weight's first axis."""
        row.bits = _float_bits(weight) if bits in (None, FULL_PRECISION) else bits
        row.values = np.unique(weight.asnumpy()).size
        row.macs = filtered.size * math.prod(weight.shape[1:]) // self.samples


def _float_bits(array: Any) -> int:
    return 8 * np.dtype(array.dtype).itemsize


def _weight_quantizers(layer: QuantizedLayer) -> list[gluon.Block]:
    """They count as a part of their layer."""
    return [] if layer.weight_quantizer is None else blocks_in(layer.weight_quantizer)


def _block_row(block: gluon.Block, inputs: Any, output: Any, tally: _Tally) -> Row:
    outputs = output if isinstance(output, (list, tuple)) else [output]
    shapes = " ".join(str(each.shape) for each in outputs if hasattr(each, "shape"))
    row = Row(f"{block.name} ({type(block).__name__})", shapes, bits=bits_of_block(block))
    if isinstance(block, WEIGHTED):
        weight, bits = block.weight.data(inputs[0].context), None
        if isinstance(block, QuantizedLayer):
            weight = block.quantized(weight)
            bits = bits_of_block(block.weight_quantizer) or block.weight_bits
            for quantizer in _weight_quantizers(block):
                tally.add_parameters(row, quantizer.params.values())
        transposed = getattr(block, "_op_name", "").lower() == "deconvolution"
        tally.add_layer(row, weight, bits, inputs[0] if transposed else outputs[0])
        tally.add_parameters(row, [block.weight], row.bits)
    elif isinstance(block, QuantizedLayer):  # An embedding.
        row.bits = bits_of_block(block.weight_quantizer)
        tally.add_parameters(row, [block.weight], row.bits)
        for quantizer in _weight_quantizers(block):
            tally.add_parameters(row, quantizer.params.values())
    tally.add_parameters(row, block.params.values())
    return row


def _node_rows(block: gluon.SymbolBlock, inputs: Any, tally: _Tally) -> Iterator[Row]:
    graph = graph_of(block)
    shown = working_nodes(block, graph)
    read = [value for node in shown if Linear.of(node) for value in node.inputs[:2]]
    read += (v for node in shown if isinstance(node.operator, PackedOperator) for v in node.inputs)
    values = [*(node.output for node in shown), *read]
    given = dict(zip(input_names(block), _flatten(inputs, "input")[0]))
    device = next(iter(given.values())).context
    given |= {name: parameter.data(device) for name, parameter in block.params.items()}
    plain = {name: array.as_nd_ndarray() for name, array in given.items()}
    arrays = dict(zip(values, compiled(graph.copy(values))(plain)))
    for node, parameters in shown.items():
        output, quantizer = arrays[node.output], Quantize.of(node)
        row = Row(f"{block_name(node)} ({node.label})", str(output.shape))
        row.bits = quantizer.bits if quantizer else None
        if isinstance(node.operator, PackedOperator):
            layers = node.operator.layers(*(arrays[value].shape for value in node.inputs))
            store = node.inputs[node.operator.weights_at]
            yield from tally.add_packed(row, parameters, store, layers)
            continue
        if linear := Linear.of(node):
            bits = linear.weight_quantizer.bits if linear.weight_quantizer else None
            filtered = arrays[linear.data] if linear.is_transposed else output
            tally.add_layer(row, arrays[linear.weight], bits, filtered)
            name = weight_chain(linear.weight)[-1].name
            tally.add_parameters(row, (p for p in parameters if p.name == name), row.bits)
        elif node.op == "Embedding" and (of_table := Quantize.of(node.inputs[1].producer)):
            row.bits, name = of_table.bits, weight_chain(node.inputs[1])[-1].name
            tally.add_parameters(row, (p for p in parameters if p.name == name), row.bits)
        tally.add_parameters(row, parameters)
        yield row
