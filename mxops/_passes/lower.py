"""Replaces Custom nodes by their formulas in stock operators, for inference or for training."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping

from mxops._core import FLOATS, Operator, Spec, Tensor
from mxops._core.dialects.mxnet import MXNetDialect, Step
from mxops._core.dialects.trainable_mxnet import TrainableMXNetDialect
from mxops._core.trainable import trainable_formula
from mxops._core.walking import ordered
from mxops._graph import Graph, Node, Value

import mxnet as mx

WITH_OWN_GRADIENT = frozenset({"elemwise_div", "elemwise_sub", "exp"})
"""Some of the operators that read the incoming gradient, and don't just hand on its array."""


def input_tensors(prop: Operator, node: Node) -> list[Tensor]:
    return prop.input_tensors([Spec(value.shape, value.dtype) for value in node.inputs])


def lower(graph: Graph) -> None:
    operators = {node: node.operator for node in graph if node.operator}
    is_rigid = not all(prop.fits_any_size for prop in operators.values())
    lower_nodes(graph, operators, rigid=is_rigid, trainable=False)


def lower_nodes(graph: Graph, nodes: Container[Node], *, rigid: bool, trainable: bool) -> None:
    """With `rigid`, the result refuses inputs that differ in an extent which is not free."""
    needs_its_dtype = False
    for node in graph:
        if node in nodes and (prop := node.operator):
            inputs = input_tensors(prop, node)
            needs_its_dtype = needs_its_dtype or _suits_one_dtype(prop, inputs, trainable)
            with node.naming_errors():
                result = trainable_formula(prop, inputs) if trainable else prop.trace(inputs)
                if result is not None:
                    _splice(graph, node, inputs, result, trainable)
    for name, value in graph.variables().items():
        if name in graph.input_shapes and not value.is_output:
            checked = _with_checked_shape(graph, value) if rigid else value
            if needs_its_dtype and value.dtype in FLOATS:
                checked = graph.add("Cast", f"{name}_as_{value.dtype}", checked, dtype=value.dtype)
            value.hand_over(checked.typed_like(value))


def _suits_one_dtype(prop: Operator, inputs: list[Tensor], trainable: bool) -> bool:
    """Whether it adds a large number to round. In another dtype, that would silently not round."""
    ops = {"round_small", "round_even", *(["straight_through"] if trainable else [])}
    with contextlib.suppress(ValueError):  # Splicing it will name the node.
        return any(x.op in ops for x in ordered([prop.trace(inputs)]))
    return False


def _with_checked_shape(graph: Graph, data: Value) -> Value:
    """A formula's reshapes would take a larger image for a larger batch. This makes it an error."""
    name = f"{data.name}_must_have_its_exported_shape"
    wanted = tuple(max(extent, 0) for extent in data.shape)
    # The broadcast alone would let an extent of 1 through.
    model = graph.add("broadcast_to", f"{name}_model", data, shape=wanted)
    return graph.add("_identity_with_attr_like_rhs", name, data, model)


def _splice(
    graph: Graph, node: Node, inputs: list[Tensor], result: Tensor, trainable: bool
) -> None:
    """Adds the nodes of a formula. The Custom node becomes the last of them."""
    # A dialect may go by the operator that makes an input.
    placed = {Step(value.producer.op): value for value in node.inputs}
    # The legacy operators don't take scalars.
    known = {x: step if x.shape else _reshaped(step, (1,)) for x, step in zip(inputs, placed)}
    dialect = TrainableMXNetDialect if trainable else MXNetDialect
    last = dialect(known, extents_agree=_extents_agree(node)).render(result)
    if not result.shape and mx.is_np_shape():
        last = _reshaped(last, ())
    if last in placed:
        graph.replace(node.output, placed[last])
        return
    # Such as __ctx_group__, which puts a node on a device.
    hints = {name: text for name, text in node.attributes.items() if name.startswith("__")}
    clips = []
    for number, step in enumerate(ordered([last])):
        wired, attributes = [placed[each] for each in step.operands], {**hints, **step.attrs}
        if step is last:
            node.become(step.op, *wired, **attributes)
        elif step not in placed:
            placed[step] = graph.add(step.op, f"{node.name}_step{number}", *wired, **attributes)
        if trainable and step.op == "clip" and step.operands:
            clips.append(node if step is last else placed[step].producer)
    for clip in clips:  # Only now are the readers of their inputs known.
        _guard_clip(graph, clip, hints)


def _extents_agree(node: Node) -> bool:
    """Whether one input has all the free extents of the others, at every size that was tried."""
    free = [{seen for seen in value.extents if len(set(seen)) > 1} for value in node.inputs]
    return all(each <= max(free, key=len) for each in free)


def _guard_clip(graph: Graph, clip: Node, hints: Mapping[str, str]) -> None:
    """Unfused, its backward pass overwrites a gradient that it should add to."""
    (x,) = clip.inputs
    if x.sole_reader is None or x.producer.op not in WITH_OWN_GRADIENT:
        # MXNet merges equal nodes, and must not merge the guards of unequal clips.
        bounds = {f"__{key}__": clip.attributes[key] for key in ("a_min", "a_max")}
        guard = graph.add("_mul_scalar", f"{clip.name}_input", x, scalar=1, **hints, **bounds)
        clip.rewire([guard])


def _reshaped(step: Step, shape: tuple[int, ...]) -> Step:
    return Step("_np_reshape", [step], {"newshape": str(shape)})
