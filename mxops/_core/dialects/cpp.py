"""Elementwise formulas as kernels on the vector types of cpp/simd. A value is a C++ variable.

No text of the user's goes into the source. Numbers are the kernel's arguments, so the source
depends on the structure of the formula alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mxops._core.dialects.base import Dialect
from mxops._core.tensor import COMPARISONS, Tensor

TYPES = {"float16": "Half", "float32": "float", "float64": "double"}
FUNCTIONS = "abs sqrt exp expm1 log log1p softplus sigmoid tanh erf floor"
EXPRESSIONS = {
    **{name: f"{name}({{}})" for name in FUNCTIONS.split()},
    "negative": "-{}",
    "round_even": "round_ties_even({})",
    "round_away": "round_ties_away({})",
    "round_small": "round_signed_small({})",
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "maximum": "maximum({}, {})",
    "minimum": "minimum({}, {})",
    "power": "power({}, {})",
    "clip": "clamp({}, {}[0], {}[0])",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
}
OPERATIONS = {
    *EXPRESSIONS,
    "input",
    "constant",
    "choose",
    "full_like",
    "detach",
    "straight_through",
}

KERNEL = """
MXOPS_KERNEL({name}, Types<{type}>,
             Integers extents, Integers strides, int64_t tile, Integers routes{numbers}) {{
  using V = Vec<Compute<S>>;
  map_broadcast<S>(
      call, std::make_index_sequence<{inputs}>(), std::make_index_sequence<{results}>(),
      {{extents, strides, tile, routes}}, [=]({parameters}) {{
        {body}
      }});
}}
"""
LIBRARY = """#include "kernels/broadcast.h"
#include "kernels/registry.cpp"
#include "simd/functions.h"

namespace mxops {{
namespace {{
{kernels}
}}  // namespace
}}  // namespace mxops
"""


class RenderedKernel(NamedTuple):
    source: str
    numbers: dict[str, float]
    """Its arguments besides those of the loop."""


class CppDialect(Dialect[str]):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__({x: f"x{place}" for place, x in enumerate(inputs)})
        self.statements: list[str] = []
        self.numbers: dict[str, float] = {}

    def _define(self, expression: str) -> str:
        name = f"v{len(self.statements)}"
        self.statements.append(f"const V {name} = {expression};")
        return name

    def _expression(self, y: Tensor) -> str:
        operands = [self.render(x) for x in y.operands]
        if y.op == "power" and y.operands[1].op == "constant":
            operands[1] += "[0]"
        return EXPRESSIONS[y.op].format(*operands)

    def apply(self, y: Tensor, *operands: Tensor) -> str:
        suffix = " ? V{} + 1 : V{}" if y.op in COMPARISONS else ""
        return self._define(self._expression(y) + suffix)

    def softplus(self, y: Tensor, x: Tensor) -> str:
        return self.apply(y, x)

    def constant(self, y: Tensor) -> str:
        name = f"number{len(self.numbers)}"
        self.numbers[name] = y.detail
        return self._define(f"splat({name})")

    def full_like(self, y: Tensor, x: Tensor) -> Tensor:
        return x.constant(y.detail)

    def choose(self, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> str:
        is_test = condition.op in COMPARISONS
        test = self._expression(condition) if is_test else f"{self.render(condition)} != 0"
        return self._define(f"{test} ? {self.render(a)} : {self.render(b)}")


def render_kernel(
    name: str, dtype: str, inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> RenderedKernel:
    dialect = CppDialect(inputs)
    returned = f"return std::array{{{', '.join(map(dialect.render, results))}}};"
    source = KERNEL.format(
        name=name,
        type=TYPES[dtype],
        numbers="".join(f", Compute<S> {number}" for number in dialect.numbers),
        inputs=len(inputs),
        results=len(results),
        parameters=", ".join(f"V {dialect.render(x)}" for x in inputs),
        body="\n        ".join([*dialect.statements, returned]),
    )
    return RenderedKernel(source, dialect.numbers)


def library_source(kernels: Sequence[RenderedKernel]) -> str:
    return LIBRARY.format(kernels="".join(kernel.source for kernel in kernels))
