"""BatchNorm at inference: a gain and a shift for each channel."""

from __future__ import annotations

from mxops._core import Array
from mxops.export.attributes import attributes_of
from mxops.export.model import Model


def affine_of(model: Model, index: int) -> tuple[Array, Array] | None:
    """In float64. None unless the node is a BatchNorm of axis 1, with parameters for its state."""
    node = model.graph.nodes[index]
    if node["op"] != "BatchNorm":
        return None
    attributes = attributes_of(node)
    names = [model.graph.nodes[source]["name"] for source, _ in node["inputs"][1:]]
    axis = attributes["axis"] % len(model.values[node["inputs"][0]].shape)
    if axis != 1 or attributes["output_mean_var"] or not all(n in model.params for n in names):
        return None
    gamma, beta, mean, variance = (model.params[name].asnumpy().astype(float) for name in names)
    gain = (1 if attributes["fix_gamma"] else gamma) / (variance + attributes["eps"]) ** 0.5
    return gain, beta - gain * mean
