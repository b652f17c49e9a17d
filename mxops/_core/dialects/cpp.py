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
LONG_FUNCTIONS = ("exp", "expm1", "log", "log1p", "softplus", "sigmoid", "tanh", "erf")
EXPRESSIONS = {
    **{name: f"{name}({{}})" for name in (*LONG_FUNCTIONS, "abs", "sqrt", "floor")},
    "softplus": "softplus({}, {})",
    "sigmoid": "sigmoid({}, {})",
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
    "broadcast",
    "detach",
    "positive",
    "straight_through",
}

KERNEL = """
MXOPS_KERNEL({name}, Types<{type}>,
             Integers extents, Integers strides, int64_t axis, int64_t steps,
             Integers starts{numbers}) {{
  using V [[maybe_unused]] = Vec<Compute<S>>;
  map_broadcast<S>(
      call, std::make_index_sequence<{inputs}>(), std::make_index_sequence<{results}>(),
      {{extents, strides, axis, steps, starts}}, [=]({parameters}) {{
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
        super().__init__({x: f"x{place}[k]" for place, x in enumerate(inputs)})
        self.stages: list[list[str]] = [[]]
        """Each is a loop over a batch, with at most one long function."""
        self.variables: list[str] = []
        self._decays: dict[Tensor, Tensor] = {}
        self.numbers: dict[str, float] = {}

    def _define(self, expression: str) -> str:
        self.variables.append(f"v{len(self.variables)}")
        self.stages[-1].append(f"{self.variables[-1]}[k] = {expression};")
        return f"{self.variables[-1]}[k]"

    def _expression(self, y: Tensor, *tensors: Tensor) -> str:
        operands = [self.render(x) for x in tensors]
        if y.op == "power" and y.operands[1].op == "constant":
            operands[1] += "[0]"
        return EXPRESSIONS[y.op].format(*operands)

    def apply(self, y: Tensor, *operands: Tensor) -> str:
        suffix = " ? V{} + 1 : V{}" if y.op in COMPARISONS else ""
        value = self._define(self._expression(y, *operands) + suffix)
        if y.op in (*LONG_FUNCTIONS, "power"):
            self.stages.append([])
        return value

    def softplus(self, y: Tensor, x: Tensor) -> str:
        # One is the other's derivative, and the two share this.
        return self.apply(y, x, self._decays.setdefault(x, (-abs(x)).exp()))

    sigmoid = softplus

    def constant(self, y: Tensor) -> str:
        name = f"number{len(self.numbers)}"
        self.numbers[name] = y.detail
        return f"splat({name})"

    def broadcast(self, y: Tensor, x: Tensor) -> Tensor:
        return x

    def full_like(self, y: Tensor, x: Tensor) -> Tensor:
        return x.constant(y.detail)

    def choose(self, y: Tensor, condition: Tensor, a: Tensor, b: Tensor) -> str:
        is_test = condition.op in COMPARISONS
        test = (
            self._expression(condition, *condition.operands)
            if is_test
            else f"{self.render(condition)} != 0"
        )
        return self._define(f"{test} ? {self.render(a)} : {self.render(b)}")


def render_kernel(
    name: str, dtype: str, inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> RenderedKernel:
    dialect = CppDialect(inputs)
    for place, result in enumerate(results):
        value = dialect.render(result)
        dialect.stages[-1].append(f"y{place}[k] = {value};")
    body = [f"Batch<S> {name};" for name in dialect.variables]
    for stage in filter(None, dialect.stages):
        body += ["across_batch([&](int k) {", *(f"  {line}" for line in stage), "});"]
    parameters = [f"Batch<S>& y{place}" for place in range(len(results))]
    parameters += [f"const Batch<S>& x{place}" for place in range(len(inputs))]
    source = KERNEL.format(
        name=name,
        type=TYPES[dtype],
        numbers="".join(f", Compute<S> {number}" for number in dialect.numbers),
        inputs=len(inputs),
        results=len(results),
        parameters=", ".join(parameters),
        body="\n        ".join(body),
    )
    return RenderedKernel(source, dialect.numbers)


def library_source(kernels: Sequence[RenderedKernel]) -> str:
    return LIBRARY.format(kernels="".join(kernel.source for kernel in kernels))
