"""Replaces Custom nodes by their formulas in stock operators, for inference or for training."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence

from mxops._core import UNKNOWN, Operator, Spec, Tensor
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

    def replace(copy: Graph, index: int, node: Node) -> Entry | None:
        is_output = (index, 0) in graph.heads
        if index in operators:
            tensors = input_tensors(
                operators[index], (values[x] for x in graph.nodes[index]["inputs"])
            )
            return _splice(copy, node, operators[index], tensors, is_output, trainable)
        if node["op"] != VARIABLE or (index, 0) not in values:
            return None
        shape = values[index, 0].shape
        if node["name"] in inputs:
            return _add_checked_input(copy, node, shape) if rigid and not is_output else None
        if UNKNOWN not in shape:
            # A weight's shape can't be inferred backwards through a formula.
            node["attrs"]["__shape__"] = str(shape)
        return None

    return graph.rewrite(replace)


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
