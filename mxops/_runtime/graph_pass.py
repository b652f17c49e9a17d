"""Plans a pass as a graph of MXNet's operators, traced from the formula. This is the GPU path."""

from __future__ import annotations

import json

from mxops._core import OUTPUT, Shape, Tensor
from mxops._core.dialects.mxnet import MXNetDialect, Step, variable
from mxops._core.tensor import SEED
from mxops._core.walking import ordered, substitute
from mxops._runtime import bridge
from mxops._runtime.passes import Application, Pass, SerializedGraph

VIEWS = frozenset({"reshape", "squeeze", "unsqueeze"})
"""At either end of a graph, the bridge does these without a node."""
TRANSPARENT = frozenset({"detach", "straight_through"})
MXNET_VERSION = 10901


def graph_pass(node: Application, *, backward: bool) -> Pass:
    results = _constants(node, node.fills(backward=backward))
    if not node.is_empty:
        results.update(_gradients(node) if backward else {OUTPUT: node.prop.trace(node.inputs)})
    written = {name: result for name, result in results.items() if 0 not in result.shape}
    return Pass(graph=_serialize(node, written, backward=backward) if written else None)


def _constants(node: Application, values: dict[str, float]) -> dict[str, Tensor]:
    targets = {name: node.slots[node.slot_to_write(name)] for name in values}
    return {name: x.constant(values[name]).broadcast_like(x) for name, x in targets.items()}


def _gradients(node: Application) -> dict[str, Tensor]:
    prop = node.prop
    value = prop.trace(node.inputs)
    found = dict(zip(prop.arguments, prop.trace_gradients(node.gradient, value, node.inputs)))
    results = {name: gradient for name, gradient in found.items() if gradient is not None}
    if OUTPUT in prop.saved_names():
        results = dict(
            zip(results, substitute([*results.values()], _recovered(value, node.output)))
        )
    return {**_constants(node, dict.fromkeys(found, 0)), **results}


def _recovered(value: Tensor, output: Tensor) -> dict[Tensor, Tensor]:
    """The last steps of the forward pass, from its saved output."""
    known = {value: output}
    while value.op in VIEWS or value.op == "cast":
        value = value.operands[0]
        known[value] = output.reshape(value.shape).cast(value.dtype)
    return known


def _unwrapped(x: Tensor) -> Tensor:
    while x.op in VIEWS or x.op in TRANSPARENT:
        x = x.operands[0]
    return x


def _serialize(node: Application, results: dict[str, Tensor], *, backward: bool) -> SerializedGraph:
    prop = node.prop
    readable = (node.gradient.detail, *prop.saved_names()) if backward else prop.arguments
    slots = {SEED: bridge.SEED_SLOT, **{name: node.slot_to_read(name) for name in readable}}
    tensors = [_unwrapped(result) for result in results.values()]
    known: dict[Tensor, Step] = {}
    feeds: dict[Step, tuple[int, Shape]] = {}
    for tensor in ordered(tensors):
        source = _unwrapped(tensor)
        if source.op == "input" and source.detail in slots:
            known[tensor] = variable()
            feeds[known[tensor]] = slots[source.detail], tensor.shape or (1,)

    dialect = MXNetDialect(known)
    with prop.naming_errors():
        outputs = [dialect.render(tensor) for tensor in tensors]
    if not backward and outputs[0] in feeds:
        # The output may overlap the input.
        outputs = [Step("_np_copy", outputs)]
    if feeds.keys().isdisjoint(ordered(outputs)):
        # A cached graph must have an input.
        outputs.append(variable())
        feeds[outputs[-1]] = bridge.SEED_SLOT, (1,)

    steps = ordered(outputs)
    return SerializedGraph(
        _as_json(steps, outputs),
        [feeds[step] for step in steps if step in feeds],
        [(node.slot_to_write(name), x.shape or (1,)) for name, x in zip(results, tensors)],
    )


def _as_json(steps: list[Step], outputs: list[Step]) -> str:
    entries = {step: (index, 0) for index, step in enumerate(steps)}
    nodes = [
        {
            "op": s.op,
            "name": f"step{i}",
            "attrs": s.attrs,
            "inputs": [entries[x] for x in s.operands],
        }
        for i, s in enumerate(steps)
    ]
    return json.dumps(
        {
            "nodes": nodes,
            "arg_nodes": [index for index, step in enumerate(steps) if step.op == "null"],
            "heads": [entries[output] for output in outputs],
            "attrs": {"mxnet_version": ["int", MXNET_VERSION]},
        }
    )
