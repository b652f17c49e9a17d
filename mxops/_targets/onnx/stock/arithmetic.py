"""Operators that work element by element."""

from __future__ import annotations

import functools
import math

from mxops._graph.kinds import ARITHMETIC, IDENTITIES
from mxops._targets.onnx.stock.site import NodeSite, converts

UNARY = {
    "_npx_relu": "Relu",
    "_npx_sigmoid": "Sigmoid",
    "_contrib_sign_ste": "Sign",
    "_npi_exp": "Exp",
    "_npi_sqrt": "Sqrt",
    "_npi_tanh": "Tanh",
    "cosh": "Cosh",
    "sinh": "Sinh",
    "erf": "Erf",
    "sign": "Sign",
    "softsign": "Softsign",
}
BINARY = {op: {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div"}[s] for op, s in ARITHMETIC.items()}
BINARY |= {"_rminus_scalar": "Sub", "_npi_rsubtract_scalar": "Sub", "_rdiv_scalar": "Div"}
BINARY |= dict.fromkeys(("_power", "broadcast_power", "_power_scalar", "_rpower_scalar"), "Pow")
BINARY |= dict.fromkeys(("_maximum", "broadcast_maximum", "_maximum_scalar"), "Max")
BINARY |= dict.fromkeys(("_minimum", "broadcast_minimum", "_minimum_scalar"), "Min")
COMPARISONS = {
    op: name
    for word, name in {
        "equal": "Equal",
        "not_equal": "Equal",
        "greater": "Greater",
        "greater_equal": "GreaterOrEqual",
        "lesser": "Less",
        "lesser_equal": "LessOrEqual",
    }.items()
    for op in (f"_{word}", f"broadcast_{word}", f"_{word}_scalar")
}


@converts(*IDENTITIES, "MakeLoss", "make_loss")
def _identity(site: NodeSite) -> str:
    return site.x


@converts("Dropout")
def _dropout(site: NodeSite) -> str:
    if site.attrs["mode"] == "always":
        raise ValueError("Dropout with mode='always' has no form in ONNX")
    return site.x


@converts("Cast", "amp_cast")
def _cast(site: NodeSite) -> str:
    return site.promoted()


@converts("amp_multicast")
def _cast_together(site: NodeSite) -> list[str]:
    floats = [value.dtype for value in site.values if value.dtype.startswith("float")]
    common = (min if site.attrs["cast_narrow"] else max)(floats, default=None)
    return [
        site.cast(x, common) if common and value.dtype in floats else x
        for x, value in zip(site.inputs, site.values)
    ]


@converts(*UNARY)
def _unary(site: NodeSite) -> str:
    return site.emit(UNARY[site.op], site.x)


@converts("square")
def _square(site: NodeSite) -> str:
    return site.emit("Mul", site.x, site.x)


@converts("rsqrt")
def _reciprocal_root(site: NodeSite) -> str:
    return site.emit("Reciprocal", site.emit("Sqrt", site.x))


@converts("log2", "log10")
def _logarithm(site: NodeSite) -> str:
    return site.emit("Div", site.emit("Log", site.x), site.number(math.log(int(site.op[3:]))))


@converts("round", "_contrib_round_ste")
def _round_away(site: NodeSite) -> str:
    size = site.emit("Abs", site.x)
    whole = site.emit("Floor", size)
    goes_up = site.emit("GreaterOrEqual", site.emit("Sub", size, whole), site.number(0.5))
    rounded = site.emit("Add", whole, site.cast(goes_up, site.output.dtype))
    return site.emit("Mul", rounded, site.emit("Sign", site.x))


@converts("trunc", "fix")
def _toward_zero(site: NodeSite) -> str:
    whole = site.emit("Floor", site.emit("Abs", site.x))
    return site.emit("Mul", whole, site.emit("Sign", site.x))


@converts("clip")
def _clip(site: NodeSite) -> str:
    bounds = (site.number(site.attrs[name]) for name in ("a_min", "a_max"))
    return site.emit("Clip", site.x, *bounds)


@converts(*BINARY)
def _binary(site: NodeSite) -> str:
    operands = [site.promoted(place) for place in range(len(site.inputs))]
    if site.op.endswith("_scalar"):
        is_reversed = site.op.removeprefix("_npi").startswith("_r")
        operands.insert(0 if is_reversed else 1, site.number(site.attrs["scalar"]))
    return functools.reduce(functools.partial(site.emit, BINARY[site.op]), operands)


@converts(*COMPARISONS)
def _compare(site: NodeSite) -> str:
    operands = site.inputs
    if site.op.endswith("_scalar"):
        operands = [site.promoted(), site.number(site.attrs["scalar"])]
    truth = site.emit(COMPARISONS[site.op], *operands)
    return site.cast(site.emit("Not", truth) if "not" in site.op else truth, site.output.dtype)


@converts("broadcast_logical_and", "broadcast_logical_or", "broadcast_logical_xor", "logical_not")
def _logical(site: NodeSite) -> str:
    truths = (site.cast(x, "bool") for x in site.inputs)
    return site.cast(site.emit(site.op.rpartition("_")[2].title(), *truths), site.output.dtype)


@converts("where")
def _where(site: NodeSite) -> str:
    condition = site.cast(site.x, "bool")
    if site.rank == 1:  # It picks whole rows.
        condition = site.reshape(condition, [-1] + [1] * (len(site.output.shape) - 1))
    return site.emit("Where", condition, *site.inputs[1:])
