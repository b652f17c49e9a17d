"""An export that runs on ONNX Runtime."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mxops._core import Array, Shape
from mxops._graph import Value
from mxops._targets.onnx.builder import assemble, onnx_type
from mxops._targets.result import Export, Runner

from onnx import ModelProto, NodeProto, helper

ONLY_FATAL_ERRORS = 4


@dataclass
class OnnxExport(Export):
    proto: ModelProto
    tensors: Mapping[Value, str]
    batch: Shape
    """The extents of the axis that is called "batch"."""

    def files(self, out: Path) -> dict[Path, bytes]:
        return {out: self.proto.SerializeToString()}

    def caller(self, inputs: Mapping[str, Array]) -> Callable[[], object]:
        session = _session(self.proto, fused=True)
        feed = {each.name: inputs[each.name] for each in self.proto.graph.input}
        return lambda: session.run(None, feed)

    def stored_bytes(self) -> int:
        return sum(len(each.raw_data) for each in self.proto.graph.initializer)

    def values(self) -> list[Value]:
        made = {name for node in self.proto.graph.node for name in node.output}
        return [value for value, name in self.tensors.items() if name in made]

    def runner(self, watched: Sequence[Value], cuts: Collection[Value], fused: bool) -> Runner:
        graph = self.proto.graph
        cut = {f"stand-in {place}": value for place, value in enumerate(cuts)}
        renamed = {self.tensors[value]: name for name, value in cut.items()}
        nodes = []
        for node in graph.node:
            nodes.append(NodeProto())
            nodes[-1].CopyFrom(node)
            nodes[-1].input[:] = [renamed.get(name, name) for name in node.input]
        inputs = [*graph.input, *(declare(name, value, self.batch) for name, value in cut.items())]
        names = [self.tensors[value] for value in watched]
        outputs = [
            helper.make_tensor_value_info(name, onnx_type(value.dtype), None)
            for name, value in zip(names, watched)
        ]
        session = _session(assemble(nodes, inputs, outputs, graph.initializer), fused)

        def run(arrays: Mapping[str, Array], stand_ins: Mapping[Value, Array]) -> list[Array]:
            feed = {each.name: arrays[each.name] for each in graph.input}
            feed.update((name, stand_ins[value]) for name, value in cut.items())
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
