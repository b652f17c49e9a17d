"""Which nodes the engine can run, and how."""

from __future__ import annotations

from dataclasses import replace

from mxops._core import UNKNOWN
from mxops._graph import Node
from mxops._targets.packed.rules import layers, moves, pointwise
from mxops._targets.packed.rules.rule import FIRST, LAST, OutsideError, Rule

RECOGNIZERS = (*layers.RECOGNIZERS, *pointwise.RECOGNIZERS, *moves.RECOGNIZERS)


def rule_for(node: Node) -> Rule:
    """Raises OutsideError, with the reason."""
    values = (*node.inputs[:1], node.output)
    if not node.inputs or any(value.readers for value in node.outputs[1:]):
        raise OutsideError("the engine has no such step")
    if (dtype := node.output.dtype) != "float32":
        raise OutsideError(f"it computes in {dtype}")
    if not all(value.shapes for value in values):
        raise OutsideError("its shape is unknown")
    if len(node.output.shape) < 2:
        raise OutsideError("its result has no axis of channels")
    rule = next(filter(None, (recognize(node) for recognize in RECOGNIZERS)), None)
    if rule is None:
        raise OutsideError("the engine has no such step")
    values = (*rule.operands, node.output)
    if any(value.constant is not None or value.dtype != "float32" for value in values):
        raise OutsideError("it has an operand that is not a float32 array from the input")
    if any(len(v.shape) < 2 or v.extents[0] != node.output.extents[0] for v in values):
        raise OutsideError("it does not keep an axis of samples and one of channels")
    axes = {axis for axis in rule.axes if all(v.shape[axis] != UNKNOWN for v in values)}
    if max(len(value.shape) for value in values) > 4:
        axes.discard(FIRST)
    if not axes:
        raise OutsideError("the engine takes a fixed number of channels, on up to two more axes")
    return replace(rule, axes=frozenset(axes))


__all__ = ["FIRST", "LAST", "OutsideError", "Rule", "rule_for"]
