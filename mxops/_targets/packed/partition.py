"""Cuts a graph into the longest runs that the engine supports."""

from __future__ import annotations

from dataclasses import dataclass, field

from mxops._graph import Graph, Node, Value
from mxops._targets.packed.builder import ProgramBuilder
from mxops._targets.packed.rules import FIRST, OutsideError, Rule, rule_for
from mxops._targets.packed.streams import Stream
from mxops.ops.program import MOST_PROGRAM_INPUTS


@dataclass(eq=False)
class Part:
    """A node has one output, so a part is a node with all that only it needs."""

    root: Node
    axes: frozenset[int]
    rules: dict[Node, Rule] = field(default_factory=dict)
    """From the root backwards."""

    @property
    def inputs(self) -> list[Value]:
        operands = (value for rule in reversed(self.rules.values()) for value in rule.operands)
        return list(dict.fromkeys(value for value in operands if value.producer not in self.rules))

    @property
    def is_crowded(self) -> bool:
        return len(self.inputs) > MOST_PROGRAM_INPUTS

    def streams(self) -> list[Stream]:
        builder = ProgramBuilder(self.inputs, has_channels_last=FIRST not in self.axes)
        for node, rule in reversed(self.rules.items()):
            builder.flows[node.output] = flow = rule.build(builder)
            for term in flow:
                term.stream.is_shared |= len(node.output.readers) > 1
        return builder.finish(self.root.output)


def partition(graph: Graph) -> tuple[list[Part], dict[Node, str]]:
    """The parts that have a low-bit layer, and why each other node stays outside."""
    rules, reasons = {}, {}
    for node in graph:
        try:
            if not node.output.is_variable:
                rules[node] = rule_for(node)
        except OutsideError as error:
            reasons[node] = str(error)
    ends: set[Node] = set()
    parts = _gather(rules, ends)
    while crowded := next((part for part in parts if part.is_crowded), None):
        while crowded.is_crowded:
            crowded.rules.popitem()
        ends.update(value.producer for value in crowded.inputs)
        if not crowded.rules:
            del rules[crowded.root]
            reasons[crowded.root] = f"a program has at most {MOST_PROGRAM_INPUTS} inputs"
        parts = _gather(rules, ends)
    wanted = [part for part in parts if any(rule.is_low_bit for rule in part.rules.values())]
    for part in set(parts).difference(wanted):
        reasons |= dict.fromkeys(part.rules, "it is in no run with a low-bit layer")
    return wanted[::-1], {node: reasons[node] for node in graph if node in reasons}


def _gather(rules: dict[Node, Rule], ends: set[Node]) -> list[Part]:
    """Each of `ends` is the root of a part."""
    owners: dict[Node, Part] = {}
    for node, rule in reversed(rules.items()):
        value = node.output
        readers = (r if r in rules and value in rules[r].operands else None for r in value.readers)
        part, *others = {owners[reader] if reader else None for reader in readers}
        if part is None or others or node in ends or not part.axes & rule.axes:
            part = Part(node, rule.axes)
        part.axes &= rule.axes
        part.rules[node], owners[node] = rule, part
    return list(dict.fromkeys(owners.values()))
