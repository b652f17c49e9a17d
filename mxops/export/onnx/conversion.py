"""Builds an ONNX model, node by node.

The loop is ours, because that of ``mx.onnx`` checks the result against the newest opset, whichever
was asked for, and tells a converter no shapes.
"""

from __future__ import annotations

import dataclasses
import math

from mxops._core import UNKNOWN
from mxops._core.dialects.onnx import OnnxDialect
from mxops.export.graph import CUSTOM, VARIABLE, Entry, Node, operator_of
from mxops.export.labels import LOSS_OUTPUTS, prediction_nodes
from mxops.export.lowering import input_tensors
from mxops.export.model import Model
from mxops.export.naming import points_of
from mxops.export.onnx import integer_nodes as integers
from mxops.export.onnx.builder import Builder, assemble
from mxops.export.onnx.integer_plan import IntegerPlan
from mxops.export.onnx.runtime import SATURATION_NOTE, Located, OnnxExport, declare
from mxops.export.onnx.stock import convert_stock
from mxops.export.onnx.stock.site import Site
from mxops.export.result import UNCHANGED, Codec
from mxops.ops.pixel_shuffle import PixelShuffleProp, PixelUnshuffleProp

from onnx import checker, numpy_helper


def convert(model: Model, plan: IntegerPlan) -> OnnxExport:
    return _Conversion(model, plan).run()


def _convert_custom(site: Site) -> list[str]:
    prop, builder = operator_of(site.node), site.builder
    inputs = input_tensors(prop, site.values)
    if isinstance(prop, (PixelShuffleProp, PixelUnshuffleProp)) and inputs[0].dtype == "float32":
        is_plain = (
            len(inputs[0].shape) == 4 and prop.layout != "NHWC" and len(set(prop.factor)) == 1
        )
        if is_plain and not prop.packs:
            return [builder.emit("DepthToSpace", site.x, blocksize=prop.factor[0], mode=prop.order)]
        if is_plain and prop.order == "DCR":
            return [builder.emit("SpaceToDepth", site.x, blocksize=prop.factor[0])]
    return [OnnxDialect(builder, dict(zip(inputs, site.inputs))).render(prop.trace(inputs))]


class _Conversion:
    def __init__(self, model: Model, plan: IntegerPlan) -> None:
        self.model, self.graph, self.values, self.plan = model, model.graph, model.values, plan
        self.builder = Builder(self.graph.names())
        self.tensors: dict[Entry, str] = {}
        self.codes: dict[Entry, integers.Codes] = {}

    def run(self) -> OnnxExport:
        graph = self.graph
        needed = prediction_nodes(graph, losses=True)
        for index in sorted(needed):
            node = graph.nodes[index]
            self.builder.prefix = node["name"]
            try:
                (self._add_variable if node["op"] == VARIABLE else self._add_node)(index, node)
            except ValueError as error:
                raise ValueError(f"node {node['name']!r}: {error}") from error

        variables = graph.variables()
        inputs = [entry for name, entry in variables.items() if name in self.model.input_shapes]
        inputs = [entry for entry in inputs if entry in self.tensors]
        outputs = self._outputs()
        batches = (self.values[entry].extents[0] for entry in inputs)
        batch = next((extents for extents in batches if len(set(extents)) > 1), ())
        proto = assemble(
            self.builder.nodes,
            [declare(self.tensors[entry], self.values[entry], batch) for entry in inputs],
            [declare(name, self.values[head], batch) for name, head in zip(outputs, graph.heads)],
            self.builder.initializers,
        )
        try:
            checker.check_model(proto)
        except checker.ValidationError as error:
            raise ValueError(f"the converted graph is not valid ONNX: {error}") from None
        points = {p: self._locate(e) for p, e in points_of(graph).items() if e in self.tensors}
        notes = [SATURATION_NOTE] if self.plan.can_saturate else []
        return OnnxExport(proto, points, batch, self._codecs(), notes)

    def _add_variable(self, index: int, node: Node) -> None:
        name = self.tensors[index, 0] = node["name"]
        if name in self.plan.weights:
            weights, dtype = self.plan.weights[name], self.values[index, 0].dtype
            self.tensors[index, 0] = integers.expand_weights(self.builder, weights, dtype)
        elif name in self.model.params:
            array = self.model.params[name].asnumpy()
            self.builder.initializers.append(numpy_helper.from_array(array, name))
        elif name not in self.model.input_shapes:
            raise ValueError("an output needs it, but it is neither a parameter nor an input")

    def _add_node(self, index: int, node: Node) -> None:
        sources = node["inputs"][:1] if node["op"] in LOSS_OUTPUTS else node["inputs"]
        first = index, 0
        if not all(entry in self.values for entry in (first, *sources)):
            raise ValueError("its shape depends on its data")
        inputs, values = [self._tensor(e) for e in sources], [self.values[e] for e in sources]
        site = Site(self.builder, node, inputs, values, self.values[first])
        start = len(self.builder.nodes)
        results = self._convert(index, site)
        for output, result in enumerate(results):
            value = self.values.get((index, output))
            if value and UNKNOWN not in value.shape and math.prod(value.shape) == 1:
                # Whether one number is a scalar or has shape (1,) depends on MXNet's mode.
                result = site.reshape(result, value.shape)
            name = node["name"]
            if len(results) > 1:
                name = self.builder.names.new(f"{name}{output}")
            self.builder.call(result, name, start)
            self.tensors[index, output] = name

    def _convert(self, index: int, site: Site) -> list[str]:
        builder, plan, name = self.builder, self.plan, site.node["name"]
        data = self.codes.get(site.node["inputs"][0]) if site.inputs else None
        if name in plan.quantizers:
            self.codes[index, 0] = integers.quantize(builder, site.x, plan.quantizers[name])
            return [integers.dequantize(builder, self.codes[index, 0])]
        if data and name in plan.carriers:
            site.inputs[0], site.output = data.name, dataclasses.replace(site.output, dtype="uint8")
            moved = site.x if site.op == CUSTOM else convert_stock(site)[0]
            moved = builder.emit("Identity", moved) if moved == data.name else moved
            self.codes[index, 0] = integers.Codes(moved, data.levels)
            return [integers.dequantize(builder, self.codes[index, 0])]
        if data and name in plan.kernels:
            weight, *bias = (self.graph.nodes[i]["name"] for i, _ in site.node["inputs"][1:])
            if site.op == "FullyConnected":
                return [integers.integer_dense(site, data, plan.weights[weight])]
            values = self.model.params[bias[0]].asnumpy() if bias else None
            return [integers.integer_convolution(site, data, plan.weights[weight], values)]
        if data and name in plan.shielded:
            levels = data.levels
            site.inputs[0] = integers.expand(
                builder, data.name, levels.scale, levels.zero, "float32"
            )
        return _convert_custom(site) if site.op == CUSTOM else convert_stock(site)

    def _tensor(self, entry: Entry) -> str:
        if entry not in self.tensors:
            name = self.graph.nodes[entry[0]]["name"]
            raise ValueError(f"output {entry[1]} of node {name!r} has no form in ONNX")
        return self.tensors[entry]

    def _outputs(self) -> list[str]:
        """An input, or a value that is an output twice, needs a second name."""
        outputs: list[str] = []
        for head in self.graph.heads:
            name = self._tensor(head)
            if name in outputs or self.graph.nodes[head[0]]["op"] == VARIABLE:
                name = self.builder.names.new(name)
                self.builder.call(self.tensors[head], name, len(self.builder.nodes))
            outputs.append(name)
        return outputs

    def _locate(self, entry: Entry) -> Located:
        if entry in self.codes:
            value = dataclasses.replace(self.values[entry], dtype="uint8")
            return Located(self.codes[entry].name, value)
        return Located(self.tensors[entry], self.values[entry])

    def _codecs(self) -> dict[str, Codec]:
        codecs = {k: dataclasses.replace(UNCHANGED, slack=v) for k, v in self.plan.slack.items()}
        slack: dict[Entry, float] = {}
        for entry, codes in self.codes.items():
            node = self.graph.nodes[entry[0]]
            slack[entry] = self.plan.slack.get(node["name"], slack.get(node["inputs"][0], 0))
            codecs[node["name"]] = Codec(codes.levels.encode, codes.levels.decode, slack[entry])
        return codecs
