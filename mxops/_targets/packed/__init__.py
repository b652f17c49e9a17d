"""Export to a graph whose low-bit layers, and all around them, run as programs of the engine."""

from __future__ import annotations

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from mxops._graph import CUSTOM, Graph, Node, Value
from mxops._graph.kinds import is_packed
from mxops._graph.labels import LOSS_OUTPUTS
from mxops._passes import COMMON, after
from mxops._passes.guard import guard_fusions
from mxops._passes.shuffles import find_channel_shuffles, find_pixel_shuffles
from mxops._runtime.assembly import NumberPool
from mxops._targets.packed.partition import Part, partition
from mxops._targets.packed.profile import profile
from mxops._targets.packed.spellings import respell_for_engine
from mxops._targets.packed.tables import Table, find_tables
from mxops._targets.packed.writing import write_program
from mxops._targets.result import Export
from mxops.ops.program import ProgramProp


@dataclass
class PackedExport(Export):
    """A program shows no value inside it, so the verifier's pieces are each packed on their own."""

    unpacked: Graph

    def values(self) -> list[Value]:
        return self.unpacked.values()

    def cut(self, watched: Sequence[Value], cuts: dict[Value, str]) -> Graph:
        part = self.unpacked.copy(watched, cuts)
        pack(part)
        return part

    def breakdown(self) -> list[str]:
        return profile(self.graph)


def export_packed(model: Graph) -> Export:
    unpacked = after(
        [*COMMON, find_pixel_shuffles, find_channel_shuffles, respell_for_engine], model
    )
    graph = unpacked.copy()
    outside = pack(graph)
    if not is_packed(graph):
        raise ValueError(
            "there is nothing to pack: no layer has weights from a quantizer of mxops, of up to 8 "
            "bits. Pass the net that mxops.nn.quantize or convert returns, not the float one, nor "
            "the result of mxops.inline, fold or another export"
        )
    return PackedExport(graph, outside, unpacked)


def pack(graph: Graph) -> list[str]:
    """Returns a line on each node that stays outside the programs."""
    parts, reasons = partition(graph)
    labels = {node: node.label for node in reasons if not _needs_no_word(node)}
    tables = list(find_tables(graph, list(reasons)))
    programs: list[Part | Table] = [*parts, *tables]
    if programs:
        _write(graph, programs)
    guard_fusions(graph)
    return [f"Outside the engine: {n.name} ({label}): {reasons[n]}" for n, label in labels.items()]


def _needs_no_word(node: Node) -> bool:
    is_table = node.op == "Embedding" and node.inputs[1].grid is not None
    return is_table or is_packed([node]) or node.op in LOSS_OUTPUTS


def _write(graph: Graph, programs: Collection[Part | Table]) -> None:
    """They share one parameter, so weights that several use are stored once."""
    pool = NumberPool(len(programs))
    written = [write_program(each.streams(), pool) for each in programs]
    numbers = graph.add_parameter("packed_numbers", pool.sealed([text for text, _ in written]))
    for each, (text, names) in zip(programs, written):
        inputs = each.inputs
        operator = ProgramProp(
            version=ProgramProp.format_version,
            steps=text,
            names=json.dumps(names),
            ranks=tuple(len(value.shape) for value in (*inputs, each.root.output)),
            size=numbers.shape[0],
        )
        each.root.become(
            CUSTOM, *inputs, numbers, op_type=operator.op_type, **operator.attributes()
        )
