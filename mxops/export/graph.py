"""A symbol's JSON, as a list of nodes that can be rewritten."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mxops._core import Operator, registry

import mxnet as mx
import numpy as np
from mxnet.ndarray.ndarray import _DTYPE_NP_TO_MX

Node = dict[str, Any]
Entry = tuple[int, int]
"""A node's index, and which of its outputs."""

CUSTOM = "Custom"
VARIABLE = "null"
LOG_PREFIX = r"\[\d\d:\d\d:\d\d\] \S+:\d+: "
"""The time and the place in MXNet's source."""
OUTSIDE = -1
"""Stands among an entry's readers for whoever takes the graph's outputs."""


def cause_of(error: Exception) -> str:
    """The cause in an MXNet error, without the C++ traceback."""
    frames = re.compile(r'^(Traceback \(most|  File "|  \[bt\]).*\n', re.MULTILINE)
    line = frames.sub("", str(error)).strip().rpartition("MXNetError: ")[2].partition("\n")[0]
    return re.sub(LOG_PREFIX, "", line)


def make_node(op: str, name: str, inputs: Sequence[Entry] = (), **attrs: str) -> Node:
    return {"op": op, "name": name, "attrs": attrs, "inputs": list(inputs)}


def make_variable(name: str, like: Any) -> Node:
    """A variable with the shape and dtype of an array."""
    flag = _DTYPE_NP_TO_MX[np.dtype(like.dtype).type]
    return make_node(VARIABLE, name, __shape__=str(like.shape), __dtype__=str(flag))


class Names:
    """Hands out names that are not yet taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._uses = dict.fromkeys(taken, 1)

    def new(self, wish: str) -> str:
        name = wish
        while name in self._uses:
            name = f"{wish}_{self._uses[wish]}"
            self._uses[wish] += 1
        self._uses[name] = 1
        return name


def operator_of(node: Node) -> Operator:
    """The operator of a Custom node, which has to be one of ours."""
    attributes = dict(node["attrs"])
    op_type = attributes.pop("op_type", None)
    if op_type not in registry.operators:
        raise ValueError(
            f"node {node['name']!r} is the Custom operator {op_type!r}, which mxops doesn't "
            "know; import the module that defines it with mxops.extend (--import), or rewrite it so"
        )
    try:
        prop = registry.operators[op_type](**attributes)
    except (TypeError, ValueError) as error:
        raise ValueError(f"node {node['name']!r}: {error}") from None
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

    def names(self) -> Names:
        return Names(node["name"] for node in self.nodes)

    def variables(self) -> dict[str, Entry]:
        return {n["name"]: (i, 0) for i, n in enumerate(self.nodes) if n["op"] == VARIABLE}

    def readers(self) -> dict[Entry, list[int]]:
        """The nodes that read an entry, once per use. Any entry may be looked up."""
        readers = defaultdict(list)
        for index, node in enumerate(self.nodes):
            for entry in node["inputs"]:
                readers[entry].append(index)
        for entry in self.heads:
            readers[entry].append(OUTSIDE)
        return readers

    def entries(self) -> list[Entry]:
        """Every node's first output, and the others that are read."""
        return list(dict.fromkeys([*((i, 0) for i in range(len(self.nodes))), *self.readers()]))

    def needed_for(self, entries: Iterable[Entry], given: Container[Entry] = ()) -> set[int]:
        """The nodes that the entries come from, however indirectly, unless by way of `given`."""
        needed: set[int] = set()
        waiting = [index for index, _ in entries]
        while waiting:
            index = waiting.pop()
            if index not in needed:
                needed.add(index)
                waiting += (entry[0] for entry in self.nodes[index]["inputs"] if entry not in given)
                waiting += self.nodes[index].get("control_deps", ())
        return needed

    def pruned(
        self, heads: Sequence[Entry] | None = None, cuts: Mapping[Entry, str] | None = None
    ) -> Graph:
        """Without the nodes that no head needs. Who reads a cut gets a variable of that name."""
        heads, cuts, part = heads or self.heads, cuts or {}, Graph([], [], self.attrs)
        variables = {entry: part.add(make_node(VARIABLE, name)) for entry, name in cuts.items()}
        moved: dict[int, int] = {}
        for index in sorted(self.needed_for(heads, cuts)):
            node = {**self.nodes[index], "attrs": dict(self.nodes[index]["attrs"])}
            node["inputs"] = [variables.get(e) or (moved[e[0]], e[1]) for e in node["inputs"]]
            if "control_deps" in node:
                node["control_deps"] = [moved[other] for other in node["control_deps"]]
            moved[index], _ = part.add(node)
        part.heads = [(moved[index], output) for index, output in heads]
        return part.pruned() if cuts else part

    def rewrite(self, replace: Callable[[Graph, int, Node], Entry | list[Entry] | None]) -> Graph:
        """Copies the graph through ``replace(copy, index, node)``, whose node is wired to the copy.

        That returns the entry that stands for the node's output, a list if it has several, or
        None to keep the node.
        """
        copy = Graph([], [], self.attrs)
        moved: list[list[Entry]] = []

        def follow(entries: Sequence[Entry]) -> list[Entry]:
            return [
                moved[i][output] if moved[i][1:] else (moved[i][0][0], moved[i][0][1] + output)
                for i, output in entries
            ]

        for index, old in enumerate(self.nodes):
            node = {**old, "attrs": dict(old["attrs"]), "inputs": follow(old["inputs"])}
            if "control_deps" in node:
                node["control_deps"] = [moved[other][0][0] for other in node["control_deps"]]
            result = replace(copy, index, node) or copy.add(node)
            moved.append(result if isinstance(result, list) else [result])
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
