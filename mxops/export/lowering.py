"""Replaces Custom nodes by their formulas in stock operators, for inference or for training."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Mapping, Sequence

from mxops._core import FLOATS, UNKNOWN, Operator, Spec, Tensor
from mxops._core.dialects.mxnet import MXNetDialect, Step, variable
from mxops._core.dialects.trainable_mxnet import TrainableMXNetDialect
from mxops._core.trainable import trainable_formula
from mxops._core.walking import ordered
from mxops.export.graph import VARIABLE, Entry, Graph, Node, make_node
from mxops.export.inference import Value

import mxnet as mx


def input_tensors(prop: Operator, values: Iterable[Value]) -> list[Tensor]:
    return prop.input_tensors([Spec(value.shape, value.dtype) for value in values])


def lower(
    graph: Graph,
    operators: Mapping[int, Operator],
    values: Mapping[Entry, Value],
    inputs: Collection[str],
    *,
    rigid: bool,
    trainable: bool = False,
) -> Graph:
    """Lowers `operators`, which are by node. With `trainable`, one that has no such form stays.

    With `rigid`, the result refuses `inputs` that differ in an extent which `values` has as fixed.
    """

    specs = {
        index: input_tensors(prop, (values[x] for x in graph.nodes[index]["inputs"]))
        for index, prop in operators.items()
    }
    needs_its_dtype = any(_suits_one_dtype(operators[i], specs[i], trainable) for i in operators)

    def replace(copy: Graph, index: int, node: Node) -> Entry | None:
        is_output = (index, 0) in graph.heads
        if index in operators:
            return _splice(copy, node, operators[index], specs[index], is_output, trainable)
        if node["op"] != VARIABLE or (index, 0) not in values:
            return None
        shape = values[index, 0].shape
        if node["name"] in inputs:
            if is_output:
                return None
            entry = _add_checked_input(copy, node, shape) if rigid else copy.add(node)
            dtype = values[index, 0].dtype
            if needs_its_dtype and dtype in FLOATS:
                return copy.add(
                    make_node("Cast", f"{node['name']}_as_{dtype}", [entry], dtype=dtype)
                )
            return entry
        if UNKNOWN not in shape:
            # A weight's shape can't be inferred backwards through a formula.
            node["attrs"]["__shape__"] = str(shape)
        return None

    return graph.rewrite(replace)


def _suits_one_dtype(prop: Operator, inputs: Sequence[Tensor], trainable: bool) -> bool:
    """Whether it adds a large number to round. In another dtype, that would silently not round."""
    ops = {"round_small", "round_even", *(["straight_through"] if trainable else [])}
    with contextlib.suppress(ValueError):  # Splicing it will name the node.
        return any(x.op in ops for x in ordered([prop.trace(inputs)]))
    return False


def _add_checked_input(graph: Graph, variable: Node, shape: Sequence[int]) -> Entry:
    """A formula's reshapes would take a larger image for a larger batch. This makes it an error."""
    wanted = str(tuple(max(extent, 0) for extent in shape))
    name = f"{variable['name']}_must_have_its_exported_shape"
    data = graph.add(variable)
    model = graph.add(make_node("broadcast_to", f"{name}_model", [data], shape=wanted))
    # The broadcast alone would let an extent of 1 through.
    return graph.add(make_node("_identity_with_attr_like_rhs", name, [data, model]))


def _splice(
    graph: Graph, node: Node, prop: Operator, inputs: list[Tensor], is_output: bool, trainable: bool
) -> Entry | None:
    """Adds the nodes of an operator's formula. The last takes the Custom node's name."""
    placed = {variable(): entry for entry in node["inputs"]}
    # The legacy operators don't take scalars.
    known = {x: step if x.shape else _reshaped(step, (1,)) for x, step in zip(inputs, placed)}
    try:
        result = trainable_formula(prop, inputs) if trainable else prop.trace(inputs)
        if result is None:
            return None
        last = (TrainableMXNetDialect if trainable else MXNetDialect)(known).render(result)
    except ValueError as error:
        raise ValueError(f"node {node['name']!r}: {error}") from None
    if not result.shape and mx.is_np_shape():
        last = _reshaped(last, ())
    if last in placed and is_output:
        last = Step("_copy", [last])

    # Such as __ctx_group__, which puts a node on a device.
    hints = {name: text for name, text in node["attrs"].items() if name.startswith("__")}
    for number, step in enumerate(ordered([last])):
        if step not in placed:
            name = node["name"] if step is last else f"{node['name']}_step{number}"
            wired = [placed[each] for each in step.operands]
            placed[step] = graph.add(make_node(step.op, name, wired, **hints, **step.attrs))
    entry: Entry = placed[last]
    return entry


def _reshaped(step: Step, shape: tuple[int, ...]) -> Step:
    return Step("_np_reshape", [step], {"newshape": str(shape)})
