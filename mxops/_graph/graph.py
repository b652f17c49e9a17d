"""Nodes and the values between them, to be changed in place.

A graph is what its outputs need. A node joins it when something in it first reads the node, and
leaves with its last reader. So `Value.readers` is always right, and nothing has to be pruned.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mxops._core import UNKNOWN, Array, Operator, Shape, registry
from mxops._graph.attributes import read_settings
from mxops._graph.grid import Grid

import mxnet as mx
from mxnet.ndarray.ndarray import _DTYPE_NP_TO_MX

CUSTOM = "Custom"
VARIABLE = "null"
OUTSIDE = "outside"
"""The op of the one node that reads the graph's outputs."""


@dataclass(frozen=True)
class Origin:
    """The value of the original graph that one of a copy stands for, perhaps in another form."""

    value: Value
    encode: Callable[[Array], Array] = lambda values: values
    decode: Callable[[Array], Array] = lambda values: values
    slack: float = 0
    """By how much the target's arithmetic may move the value or, for a quantizer, its input."""


@dataclass(eq=False, repr=False)
class Value:
    producer: Node
    index: int = 0
    readers: list[Node] = field(default_factory=list)
    """Once for each use."""
    dtype: str = ""
    shapes: tuple[Shape, ...] = ()
    """At the given input shapes, then at other sizes of the free axes. Empty if unknown."""
    constant: Array | None = None
    grid: Grid | None = None
    origin: Origin | None = None

    @property
    def name(self) -> str:
        return self.producer.name

    @property
    def extents(self) -> list[Shape]:
        """For each axis, its extents at all those sizes."""
        return list(zip(*self.shapes))

    @property
    def shape(self) -> Shape:
        """UNKNOWN where the extent follows the batch size or a dynamic axis."""
        return tuple(seen[0] if len(set(seen)) == 1 else UNKNOWN for seen in self.extents)

    @property
    def is_variable(self) -> bool:
        return self.producer.op == VARIABLE

    @property
    def is_output(self) -> bool:
        return any(reader.op == OUTSIDE for reader in self.readers)

    @property
    def sole_reader(self) -> Node | None:
        return self.readers[0] if len(self.readers) == 1 and not self.is_output else None

    def typed_like(self, other: Value) -> Value:
        self.dtype, self.shapes = other.dtype, other.shapes
        return self

    def hand_over(self, new: Value) -> None:
        """Its readers read `new` instead, which may itself be made from it."""
        for reader in dict.fromkeys(self.readers):
            reader.rewire(new if each is self else each for each in reader.inputs)

    def recode(self, encode: Callable[[Array], Array], decode: Callable[[Array], Array]) -> None:
        """Says that it now holds `encode` of what it held."""
        if old := self.origin:
            self.origin = Origin(
                old.value,
                lambda values: encode(old.encode(values)),
                lambda values: old.decode(decode(values)),
                old.slack,
            )


class Node:
    def __init__(
        self, op: str, name: str, inputs: Iterable[Value], attributes: Mapping[str, str]
    ) -> None:
        self.op, self.name, self.inputs = op, name, tuple(inputs)
        self.attributes = attributes
        """As text, to be written back unchanged."""
        self.subgraphs: list[Any] = []
        self.outputs = [Value(self)]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def label(self) -> str:
        """What users call its operator."""
        return self.attributes.get("op_type", self.op) if self.op == CUSTOM else self.op

    @property
    def is_needed(self) -> bool:
        return self.op == OUTSIDE or any(value.readers for value in self.outputs)

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """A stock operator's attributes as Python values, with the defaults."""
        with self.naming_errors():
            return read_settings(self.op, self.attributes)

    @functools.cached_property
    def operator(self) -> Operator | None:
        """That of a Custom node, if it is ours or made with `mxops.extend`."""
        if self.op != CUSTOM or self.label not in registry.operators:
            return None
        with self.naming_errors():
            given = {key: text for key, text in self.attributes.items() if key != "op_type"}
            operator = registry.operators[self.label](**given)
            if len(self.inputs) != (count := len(operator.arguments)):
                raise ValueError(f"{self.label} takes {count} inputs, got {len(self.inputs)}")
        return operator

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            raise ValueError(f"node {self.name!r}: {error}") from error

    def value(self, index: int) -> Value:
        self.outputs += (Value(self, place) for place in range(len(self.outputs), index + 1))
        return self.outputs[index]

    def rewire(self, inputs: Iterable[Value]) -> None:
        old, self.inputs = self.inputs, tuple(inputs)
        if self.is_needed:
            self._note_reads(self.inputs, list.append)
            self._note_reads(old, list.remove)

    def become(self, op: str, /, *inputs: Value, **attributes: object) -> None:
        """Computes its values in another way. They keep their name, their facts and readers."""
        self.op, self.attributes = op, {key: str(each) for key, each in attributes.items()}
        for derived in ("settings", "operator"):
            vars(self).pop(derived, None)
        self.rewire(inputs)

    def set(self, **attributes: object) -> None:
        self.become(self.op, *self.inputs, **{**self.attributes, **attributes})

    def _note_reads(
        self, inputs: Iterable[Value], change: Callable[[list[Node], Node], None]
    ) -> None:
        waiting = [(self, value) for value in inputs]
        for reader, value in waiting:
            was_needed = value.producer.is_needed
            change(value.readers, reader)
            if value.producer.is_needed != was_needed:
                waiting += ((value.producer, source) for source in value.producer.inputs)


def upstream(values: Iterable[Value], given: Container[Value] = ()) -> list[Node]:
    """The nodes that make the values, in MXNet's order. What is `given` needs none."""
    found: dict[Node, None] = {}
    waiting = [(value.producer, False) for value in values][::-1]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            found[node] = None
        elif node not in found:
            waiting.append((node, True))
            waiting += ((each.producer, False) for each in node.inputs[::-1] if each not in given)
    return list(found)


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


class Graph:
    def __init__(self, outputs: Iterable[Value], header: Mapping[str, Any]) -> None:
        self._outside = Node(OUTSIDE, "", (), {})
        self.set_outputs(outputs)
        self.header = header
        """The attributes of the whole, such as MXNet's version."""
        self.names = Names(node.name for node in self)
        self.input_shapes: Mapping[str, Shape] = {}
        self.dynamic_axes: Mapping[str, tuple[int, ...]] = {}

    @classmethod
    def of(cls, symbol: mx.sym.Symbol) -> Graph:
        if not isinstance(symbol, mx.sym.Symbol):
            raise TypeError(f"sym must be a Symbol, got {type(symbol).__name__}")
        return cls.parse(json.loads(symbol.tojson(remove_amp_cast=False)))

    @classmethod
    def parse(cls, saved: Mapping[str, Any]) -> Graph:
        """From a symbol's JSON, of any release. Variables of one name become one."""
        nodes: list[Node] = []
        variables: dict[str, Node] = {}
        for each in saved["nodes"]:
            inputs = (nodes[source].value(index) for source, index, *_ in each["inputs"])
            attributes = {**each.get("param", {}), **each.get("attr", {}), **each.get("attrs", {})}
            node = Node(each["op"], each["name"], inputs, attributes)
            node.subgraphs = each.get("subgraphs", [])
            nodes.append(variables.setdefault(node.name, node) if node.op == VARIABLE else node)
        outputs = (nodes[source].value(index) for source, index, *_ in saved["heads"])
        return cls(outputs, saved.get("attrs", {}))

    def symbol(self, outputs: Sequence[Value] = ()) -> mx.sym.Symbol:
        outputs = outputs or self.outputs
        places = {node: place for place, node in enumerate(upstream(outputs))}

        def entries(values: Iterable[Value]) -> list[tuple[int, int]]:
            return [(places[value.producer], value.index) for value in values]

        nodes = [
            {"op": n.op, "name": n.name, "attrs": n.attributes, "inputs": entries(n.inputs)}
            | ({"subgraphs": n.subgraphs} if n.subgraphs else {})
            for n in places
        ]
        variables = [place for node, place in places.items() if node.op == VARIABLE]
        saved = {"nodes": nodes, "arg_nodes": variables, "heads": entries(outputs)}
        return mx.sym.load_json(json.dumps({**saved, "attrs": self.header}, ensure_ascii=False))

    def __iter__(self) -> Iterator[Node]:
        """In an order in which they can run. A loop may change the graph, and meets no new node."""
        return (node for node in upstream(self.outputs) if node.is_needed)

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self._outside.inputs

    def set_outputs(self, outputs: Iterable[Value]) -> None:
        self._outside.rewire(outputs)

    def values(self) -> list[Value]:
        return [value for node in self for value in node.outputs if value.readers]

    def variables(self) -> dict[str, Value]:
        return {node.name: node.output for node in self if node.op == VARIABLE}

    def parameters(self) -> dict[str, Array]:
        return {k: v.constant for k, v in self.variables().items() if v.constant is not None}

    def add(self, op: str, wish: str, /, *inputs: Value, **attributes: object) -> Value:
        """The first output of a new node, whose name is `wish` if that is free."""
        texts = {key: str(each) for key, each in attributes.items()}
        return Node(op, self.names.new(wish), inputs, texts).output

    def add_parameter(self, wish: str, array: Array) -> Value:
        value = self.add(VARIABLE, wish, **stating(array))
        value.constant, value.dtype, value.shapes = array, array.dtype.name, (array.shape,)
        return value

    def add_twin(self, node: Node, wish: str) -> Value:
        """A new node that computes the same, so that `node` can become something after it."""
        return self.add(node.op, wish, *node.inputs, **node.attributes).typed_like(node.output)

    def replace(self, old: Value, new: Value) -> None:
        """Hands `new` to the readers of `old`. An output keeps its name."""
        new.origin = new.origin or old.origin
        if old.is_output:
            named = Node("_copy", old.name, [new], {}).output.typed_like(old)
            named.origin = old.origin
            self.set_outputs(named if each is old else each for each in self.outputs)
        old.hand_over(new)

    def copy(self, outputs: Sequence[Value] = (), cuts: Mapping[Value, str] | None = None) -> Graph:
        """Its values have ours as origins. Who reads a cut gets a variable of that name."""
        outputs, cuts = outputs or self.outputs, cuts or {}
        stand_ins = {
            v: Node(VARIABLE, name, (), {}).output.typed_like(v) for v, name in cuts.items()
        }
        for value, stand_in in stand_ins.items():
            stand_in.grid = value.grid
        twins: dict[Value, Value] = {}
        for node in upstream(outputs, cuts):
            inputs = (stand_ins.get(value) or twins[value] for value in node.inputs)
            twin = Node(node.op, node.name, inputs, node.attributes)
            twin.subgraphs = node.subgraphs
            twin.outputs = [
                dataclasses.replace(value, producer=twin, readers=[], origin=Origin(value))
                for value in node.outputs
            ]
            twins.update(zip(node.outputs, twin.outputs))
        copy = Graph((twins[value] for value in outputs), self.header)
        copy.input_shapes, copy.dynamic_axes = self.input_shapes, self.dynamic_axes
        return copy


def stating(array: Array) -> dict[str, str]:
    """The attributes by which a variable states the array's shape and dtype."""
    return {"__shape__": str(array.shape), "__dtype__": str(_DTYPE_NP_TO_MX[array.dtype.type])}
