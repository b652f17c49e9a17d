"""Calls a converter of ``mx.onnx``.

They compare attributes as text and assume defaults of their own, so they get all, as Python
prints them.
"""

from __future__ import annotations

import re
import warnings
from typing import Any, NamedTuple

from mxops._targets.onnx.builder import OPSET
from mxops._targets.onnx.stock.site import NodeSite

import numpy as np
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph
from onnx import NodeProto, TensorProto, numpy_helper


class Output(NamedTuple):
    """What the converters look up about their inputs."""

    name: str
    dtype: np.dtype[Any]


def borrowed_operators() -> set[str]:
    return {op for converters in MXNetGraph.registry_.values() for op in converters}


def convert_with_mx_onnx(site: NodeSite, **changed: object) -> list[str]:
    failure = f"mx.onnx cannot convert {site.op}"
    if site.op not in borrowed_operators():
        raise ValueError(failure)
    # They name their helpers by appending to this.
    name = site.builder.new_name(site.op) + "/"
    sources = [[Output(x, np.dtype(v.dtype))] for x, v in zip(site.inputs, site.values)]
    stated = {k: str(v) for k, v in {**site.attrs, **changed}.items() if v not in (None, (), "")}
    entries = [(place, 0) for place in range(len(sources))]
    node = {"op": site.op, "name": name, "attrs": stated, "inputs": entries}
    constants: list[TensorProto] = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            converted, _ = MXNetGraph.convert_layer(
                node,
                opset_version=OPSET,
                outputs_lookup=sources,
                initializer=constants,
            )
    except Exception as error:  # They raise all kinds.
        raise ValueError(f"{failure}: {error}") from error
    for constant in constants:
        site.builder.store(numpy_helper.to_array(constant), constant.name)
    parts = [part for part in converted if isinstance(part, NodeProto)]
    site.builder.extend(parts)
    # The outputs have the node's name, with a number if there are several.
    pattern = re.compile(f"{re.escape(name)}[0-9]*")
    names = [output for part in parts for output in part.output if pattern.fullmatch(output)]
    return sorted(names, key=lambda output: (len(output), output)) or [parts[-1].output[0]]
