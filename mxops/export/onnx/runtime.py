"""An export that runs on ONNX Runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxops._core import Array, Shape
from mxops.export.inference import Value
from mxops.export.naming import Point
from mxops.export.onnx.builder import assemble, onnx_type
from mxops.export.result import Codec, Runner

from onnx import ModelProto, NodeProto, helper

ONLY_FATAL_ERRORS = 4
EXACT_PRODUCTS = "session.x64quantprecision"
"""Without VNNI and this option, a convolution's products of 8 bits by 8 saturate."""
SATURATION_NOTE = (
    f"On an x86 processor without VNNI, set ONNX Runtime's session option {EXACT_PRODUCTS} to 1, "
    "or its convolutions with 8-bit weights can saturate."
)


@dataclass(frozen=True)
class Located:
    tensor: str
    value: Value


@dataclass
class OnnxExport:
    proto: ModelProto
    located: Mapping[Point, Located]
    batch: Shape
    """The extents of the axis that is called "batch"."""
    codecs: Mapping[str, Codec]
    notes: Sequence[str] = ()

    def files(self, out: Path) -> dict[Path, bytes]:
        return {out: self.proto.SerializeToString()}

    def points(self) -> Collection[Point]:
        made = {name for node in self.proto.graph.node for name in (*node.input, *node.output)}
        return {point for point, located in self.located.items() if located.tensor in made}

    def runner(self, watched: Sequence[Point], cuts: Collection[Point], fused: bool) -> Runner:
        graph = self.proto.graph
        stand_in_names = {self.located[point].tensor: f"{point} stand-in" for point in cuts}
        nodes = []
        for node in graph.node:
            nodes.append(NodeProto())
            nodes[-1].CopyFrom(node)
            nodes[-1].input[:] = [stand_in_names.get(name, name) for name in node.input]
        cut = {stand_in_names[self.located[point].tensor]: point for point in cuts}
        inputs = [declare(name, self.located[p].value, self.batch) for name, p in cut.items()]
        names = [self.located[point].tensor for point in watched]
        outputs = [
            helper.make_tensor_value_info(name, onnx_type(self.located[point].value.dtype), None)
            for name, point in zip(names, watched)
        ]
        session = _session(
            assemble(nodes, [*graph.input, *inputs], outputs, graph.initializer), fused
        )

        def run(arrays: Mapping[str, Array], stand_ins: Mapping[Point, Array]) -> list[Array]:
            feed = {each.name: arrays[each.name] for each in graph.input}
            feed.update((name, stand_ins[point]) for name, point in cut.items())
            with _blaming_the_model():
                return list(session.run(names, feed))

        return run


def declare(name: str, value: Value, batch: Shape) -> Any:
    """ONNX Runtime takes free extents of one name to be equal, so only the batch size has one."""
    shape = [
        extents[0] if len(set(extents)) == 1 else "batch" if extents == batch else f"{name}_{axis}"
        for axis, extents in enumerate(value.extents)
    ]
    return helper.make_tensor_value_info(name, onnx_type(value.dtype), shape)


def _session(proto: ModelProto, fused: bool) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError(
            "Verifying needs pip install onnxruntime. verify=False and --no-verify skip it."
        ) from error
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ONLY_FATAL_ERRORS
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry(EXACT_PRODUCTS, "1")
    if not fused:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with _blaming_the_model():
        return onnxruntime.InferenceSession(
            proto.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )


@contextlib.contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Its errors have no base class of their own.
        raise ValueError(f"ONNX Runtime cannot run the exported model: {error}") from error
