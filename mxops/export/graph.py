"""A symbol's JSON, as a list of nodes that can be rewritten."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import Operator
from mxops._runtime import bridge

import mxnet as mx

Node = dict[str, Any]
Entry = tuple[int, int]
"""A node's index, and which of its outputs."""

CUSTOM = "Custom"
VARIABLE = "null"


def cause_of(error: Exception) -> str:
    """The cause in an MXNet error, without the C++ traceback."""
    frames = re.compile(r'^(Traceback \(most|  File "|  \[bt\]).*\n', re.MULTILINE)
    return frames.sub("", str(error)).strip().rpartition("MXNetError: ")[2].partition("\n")[0]


def evaluate(symbol: mx.sym.Symbol, arrays: dict[str, Any]) -> list[Any]:
    arguments = {name: arrays[name] for name in symbol.list_arguments()}
    states = {name: arrays[name] for name in symbol.list_auxiliary_states()}
    executor = symbol.bind(mx.cpu(), arguments, aux_states=states, grad_req="null")
    return list(executor.forward(is_train=False))


def make_node(op: str, name: str, inputs: Sequence[Entry] = (), **attrs: str) -> Node:
    return {"op": op, "name": name, "attrs": attrs, "inputs": list(inputs)}


def operator_of(node: Node) -> Operator:
    """The operator of a Custom node, which has to be one of ours."""
    attributes = dict(node["attrs"])
    op_type = attributes.pop("op_type", None)
    if op_type not in bridge.operators:
        raise ValueError(
            f"node {node['name']!r} is the Custom operator {op_type!r}, which is not mxops' and "
            "cannot be exported; rewrite it with built-in or mxops operators"
        )
    try:
        prop = bridge.operators[op_type](**attributes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"node {node['name']!r}: {error}") from None
    assert isinstance(prop, Operator)
    if len(node["inputs"]) != len(prop.arguments):
        raise ValueError(
            f"node {node['name']!r}: {op_type} takes {len(prop.arguments)} inputs, "
            f"got {len(node['inputs'])}"
        )
    return prop


@dataclass
class Graph:
    nodes: list[Node]
    """In an order in which they can run."""
    heads: list[Entry]
    attrs: dict[str, Any]

    @classmethod
    def of(cls, symbol: mx.sym.Symbol) -> Graph:
        if not isinstance(symbol, mx.sym.Symbol):
            raise TypeError(f"sym must be a Symbol, got {type(symbol).__name__}")
        saved = json.loads(symbol.tojson(remove_amp_cast=False))
        nodes = [
            {"attrs": {}, **node, "inputs": [(entry[0], entry[1]) for entry in node["inputs"]]}
            for node in saved["nodes"]
        ]
        return cls(nodes, [(entry[0], entry[1]) for entry in saved["heads"]], saved["attrs"])

    def symbol(self, heads: Sequence[Entry] | None = None) -> mx.sym.Symbol:
        """Nodes that no head needs are dropped."""
        variables = [index for index, node in enumerate(self.nodes) if node["op"] == VARIABLE]
        saved = {"nodes": self.nodes, "arg_nodes": variables, "heads": heads or self.heads}
        return mx.sym.load_json(json.dumps({**saved, "attrs": self.attrs}, ensure_ascii=False))

    def add(self, node: Node) -> Entry:
        self.nodes.append(node)
        return len(self.nodes) - 1, 0

    def rewrite(self, replace: Callable[[Graph, int, Node], Entry | None]) -> Graph:
        """Copies the graph through ``replace(copy, index, node)``, whose node is wired to the copy.

        That returns the entry that stands for the node's output, or None to keep the node.
        """
        copy = Graph([], [], self.attrs)
        moved: list[Entry] = []

        def follow(entries: Sequence[Entry]) -> list[Entry]:
            return [(moved[index][0], moved[index][1] + output) for index, output in entries]

        for index, old in enumerate(self.nodes):
            node = {**old, "attrs": dict(old["attrs"]), "inputs": follow(old["inputs"])}
            if "control_deps" in node:
                node["control_deps"] = [moved[other][0] for other in node["control_deps"]]
            moved.append(replace(copy, index, node) or copy.add(node))
        copy.heads = follow(self.heads)
        return copy

    def custom_nodes(self) -> dict[int, Operator]:
        for node in self.nodes:
            if f'"op": "{CUSTOM}"' in json.dumps(node.get("subgraphs")):
                raise ValueError(
                    f"node {node['name']!r} holds a Custom operator in a control-flow subgraph, "
                    "which cannot be exported"
                )
        return {i: operator_of(node) for i, node in enumerate(self.nodes) if node["op"] == CUSTOM}
