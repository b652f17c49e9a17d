"""Builds an ONNX model, node by node.

The loop is ours, because that of ``mx.onnx`` checks the result against the newest opset, whichever
was asked for, and tells a converter no shapes.
"""

from __future__ import annotations

import dataclasses
import math

from mxops._core import UNKNOWN, Operator
from mxops._core.dialects.onnx import OnnxDialect
from mxops._graph import VARIABLE, Graph, Grid, Node, Value
from mxops._graph.kinds import Clip, Concat, PixelShuffle, is_identity
from mxops._passes.lower import input_tensors
from mxops._targets.onnx import codes as integers
from mxops._targets.onnx.builder import Builder, assemble
from mxops._targets.onnx.kernels import Fused
from mxops._targets.onnx.paths import SHUFFLES, linear_grid
from mxops._targets.onnx.plan import IntegerPlan
from mxops._targets.onnx.runtime import OnnxExport, declare
from mxops._targets.onnx.stock import convert_stock
from mxops._targets.onnx.stock.site import NodeSite
from mxops._targets.onnx.weights import IntegerWeights

import numpy as np
from onnx import checker


def convert(graph: Graph, plan: IntegerPlan) -> OnnxExport:
    _make_names_unique(graph)
    return _Conversion(graph, plan).run()


def _make_names_unique(graph: Graph) -> None:
    """A block that is called twice repeats its nodes' names. Inputs, then outputs, keep theirs."""
    taken = set(graph.variables())
    for node in dict.fromkeys([*(value.producer for value in graph.outputs), *graph]):
        if node.op != VARIABLE and node.name in taken:
            node.name = graph.names.new(node.name)
        taken.add(node.name)


def _convert_custom(site: NodeSite, prop: Operator) -> list[str]:
    inputs = input_tensors(prop, site.node)
    if isinstance(prop, SHUFFLES) and site.output.dtype == "float32":
        is_plain = site.rank == 4 and prop.layout != "NHWC" and len(set(prop.factor)) == 1
        if is_plain and not prop.packs:
            return [site.emit("DepthToSpace", site.x, blocksize=prop.factor[0], mode=prop.order)]
        if is_plain and prop.order == "DCR":
            return [site.emit("SpaceToDepth", site.x, blocksize=prop.factor[0])]
    return [OnnxDialect(site.builder, dict(zip(inputs, site.inputs))).render(prop.trace(inputs))]


def _convert_plainly(site: NodeSite) -> list[str]:
    operator = site.node.operator
    return _convert_custom(site, operator) if operator else convert_stock(site)


def _add_channels(value: Value, count: int) -> None:
    widths = [(0, count if axis == 1 else 0) for axis in range(len(value.shape))]
    value.shapes = tuple((size[0], size[1] + count, *size[2:]) for size in value.shapes)
    value.recode(lambda array: np.pad(array, widths), lambda array: array[:, :-count])


class _Conversion:
    def __init__(self, graph: Graph, plan: IntegerPlan) -> None:
        self.graph, self.plan, self.builder = graph, plan, Builder(graph.names)
        self.tensors: dict[Value, str] = {}
        self.codes: dict[Value, tuple[str, Grid]] = {}
        """The uint8 tensors from which values are dequantized."""
        self.with_spares: dict[Value, tuple[str, int]] = {}
        """A layer's result before it is rounded, and how many channels of zeros that ends with."""

    def run(self) -> OnnxExport:
        graph = self.graph
        for node in graph:
            self.builder.prefix = node.name
            with node.naming_errors():
                (self._add_variable if node.op == VARIABLE else self._add_node)(node)

        inputs = [value for name, value in graph.variables().items() if name in graph.input_shapes]
        outputs = self._outputs()
        batch = next((value.extents[0] for value in inputs if value.shape[0] == UNKNOWN), ())
        declared = [declare(name, value, batch) for name, value in zip(outputs, graph.outputs)]
        proto = assemble(
            self.builder.nodes,
            [declare(value.name, value, batch) for value in inputs],
            declared,
            self.builder.constants(declared),
        )
        try:
            checker.check_model(proto)
        except checker.ValidationError as error:
            raise ValueError(f"the converted graph is not valid ONNX: {error}") from None
        for value, (name, grid) in self.codes.items():
            self.tensors[value], value.dtype = name, "uint8"
            value.recode(grid.encode, grid.decode)
        for value, (name, count) in self.with_spares.items():
            self.tensors[value] = name
            _add_channels(value, count)
        return OnnxExport(graph, [], proto, self.tensors, batch)

    def _add_variable(self, node: Node) -> None:
        value = node.output
        self.tensors[value] = node.name
        if value.grid and value.constant is not None and value.shape and not value.is_output:
            weights = IntegerWeights.of(value)
            self.tensors[value] = integers.expand_weights(
                self.builder, weights, value.dtype, value in self.plan.veiled
            )
        elif value.constant is not None:
            self.builder.store(value.constant, node.name)
        elif node.name not in self.graph.input_shapes:
            raise ValueError("an output needs it, but it is neither a parameter nor an input")

    def _add_node(self, node: Node) -> None:
        if not all(value.shapes for value in (node.output, *node.inputs)):
            raise ValueError("its shape depends on its data")
        site = NodeSite(self.builder, node, [self._tensor(value) for value in node.inputs])
        start = len(self.builder.nodes)
        results = self._convert(site)
        for value, result in zip(node.outputs, results):
            if value.shapes and UNKNOWN not in value.shape and math.prod(value.shape) == 1:
                # Whether one number is a scalar or has shape (1,) depends on MXNet's mode.
                result = site.reshape(result, value.shape)
            name = self.graph.names.new(f"{node.name}{value.index}") if results[1:] else node.name
            self.builder.call(result, name, start)
            self.tensors[value] = name

    def _convert(self, site: NodeSite) -> list[str]:
        plan, node = self.plan, site.node
        if node.inputs and node.inputs[0] in self.codes:
            codes, grid = self.codes[node.inputs[0]]
            kernel = plan.kernels.get(node)
            if isinstance(kernel, Fused):
                result = integers.fused_layer(site, codes, grid, kernel)
                if kernel.spare_filters:
                    self.with_spares[node.output] = result, kernel.spare_filters
                output = plan.on_codes.get(node.output.readers[0])
                return [integers.trimmed(site, result, kernel, output) if output else result]
            if kernel:
                return [integers.summing_layer(site, codes, grid, kernel)]
            if node in plan.shielded:
                site.inputs[0] = integers.expand(
                    self.builder, codes, grid.spacing, grid.zero, "float32"
                )
        if node not in plan.on_codes:
            prelu = integers.quick_prelu(site) if plan.on_codes else None
            return [prelu] if prelu else _convert_plainly(site)
        grid = plan.on_codes[node]
        codes = self._on_codes(site, grid)
        self.codes[node.output] = codes, grid
        return [integers.dequantize(self.builder, codes, grid)]

    def _on_codes(self, site: NodeSite, grid: Grid) -> str:
        builder, node = self.builder, site.node
        if Concat.of(node):
            return self._joined(site, grid)
        given, its_grid = self.codes.get(node.inputs[0], ("", None))
        codes = given if its_grid is grid else integers.quantize(builder, site.x, grid)
        if node in self.plan.absorbed:
            return codes
        if linear_grid(node):
            codes = integers.limit(builder, codes, grid)
        elif bounds := Clip.of(node):
            codes = integers.clip(builder, codes, grid, bounds)
        elif not is_identity(node):
            site.inputs[0], site.output = codes, dataclasses.replace(node.output, dtype="uint8")
            shuffle = PixelShuffle.of(node)
            codes = integers.shuffled_codes(site, shuffle) if shuffle else _convert_plainly(site)[0]
        # The verifier tells the original's values apart by their names.
        is_shared = codes == given and node.inputs[0].origin
        return builder.emit("Identity", codes) if is_shared else codes

    def _joined(self, site: NodeSite, grid: Grid) -> str:
        builder, pieces = self.builder, site.values
        if not any(each in self.codes or each.producer in self.plan.kernels for each in pieces):
            site.inputs = [integers.quantize(builder, x, grid) for x in site.inputs]
            return _convert_plainly(site)[0]
        # As floats between codes, it takes each input on the grid that it has.
        site.inputs = [
            x
            if value in self.codes
            else integers.dequantize(builder, integers.quantize(builder, x, grid), grid)
            for x, value in zip(site.inputs, pieces)
        ]
        return integers.quantize(builder, _convert_plainly(site)[0], grid)

    def _tensor(self, value: Value) -> str:
        if value not in self.tensors:
            raise ValueError(f"output {value.index} of node {value.name!r} has no form in ONNX")
        return self.tensors[value]

    def _outputs(self) -> list[str]:
        """An input, or a value that is an output twice, needs a second name."""
        outputs: list[str] = []
        for value in self.graph.outputs:
            name = self._tensor(value)
            if name in outputs or value.is_variable:
                name = self.graph.names.new(name)
                self.builder.call(self.tensors[value], name, len(self.builder.nodes))
            outputs.append(name)
        return outputs
