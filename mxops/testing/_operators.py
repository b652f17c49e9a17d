"""Runs an operator through the dtypes, modes, paths and exports that ours go through."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mxops._core import FLOATS, Array, Spec
from mxops._core.walking import ordered
from mxops._graph import Graph
from mxops._graph.model import model_of
from mxops._graph.running import evaluate, without_logging
from mxops._runtime import backend
from mxops.export import to_builtin, to_onnx
from mxops.testing import _modes as modes
from mxops.testing._gradients import check_gradients
from mxops.testing._modes import Function

import mxnet as mx
import numpy as np


def check_operator(
    f: Function,
    reference: Callable[..., Any],
    *inputs: Any,
    gradient: Callable[..., Any] | None = None,
    ulps: float = 64,
) -> None:
    """Compares ``f(*inputs)`` with `reference`, a NumPy function, in every way of running it.

    `f` is an operator's function or block, without trainable parameters. The inputs are small
    arrays or lists. Gradients are compared with ``gradient(g, *inputs)``, which returns one per
    input. Without it they are held to central differences, or if the formula has `detach` or
    `straight_through`, to each other. An element may be off by `ulps` times the dtype's epsilon,
    times its size or 1; float16 by 2 of its own more than float32.

    Raises AssertionError, which says where it ran, the element, and both values.
    """
    if not inputs:
        raise TypeError(
            "check_operator needs at least one input after the function and the reference"
        )
    arrays = [np.atleast_1d(x.asnumpy() if isinstance(x, mx.nd.NDArray) else x) for x in inputs]
    arrays = [
        x if isinstance(given, (np.ndarray, mx.nd.NDArray)) else x.astype(float)
        for x, given in zip(arrays, inputs)
    ]
    with _restored(f):
        shapes = {name: x.shape for name, x in _by_name(arrays).items()}
        graph = model_of(_symbol(f, arrays), None, shapes)
        for dtype in FLOATS:
            if all(dtype in node.operator.dtypes for node in graph if node.operator):
                _Trial(f, reference, gradient, _as_floats(arrays, dtype), ulps).run()
        wide = _as_floats(arrays, "float64")
        if gradient is None and not _has_surrogate(graph):
            try:
                check_gradients(lambda *floats: f(*_merged(wide, floats)), *_floats_among(wide))
            except AssertionError as error:
                raise AssertionError(f"{error}. If that is meant, pass gradient=...") from None


@contextlib.contextmanager
def _restored(f: Function) -> Iterator[None]:
    """The modes hybridize a block."""
    is_active, flags = getattr(f, "_active", False), dict(getattr(f, "_flags", ()))
    modes.as_block(f).hybridize(False)
    try:
        yield
    finally:
        modes.as_block(f).hybridize(is_active, **flags)


def _floats_among(arrays: Sequence[Array]) -> list[Array]:
    return [x for x in arrays if x.dtype.kind == "f"]


def _merged(arrays: Sequence[Array], floats: Sequence[Any]) -> list[Any]:
    replacements = iter(floats)
    return [next(replacements) if x.dtype.kind == "f" else modes.to_nd(x) for x in arrays]


def _as_floats(arrays: Sequence[Array], dtype: str) -> list[Array]:
    return [x.astype(dtype) if x.dtype.kind == "f" else x for x in arrays]


def _by_name(arrays: Sequence[Array]) -> dict[str, Array]:
    return {f"input{place}": x for place, x in enumerate(arrays)}


def _symbol(f: Function, arrays: Sequence[Array]) -> mx.sym.Symbol:
    return f(*(mx.sym.var(name, dtype=x.dtype) for name, x in _by_name(arrays).items()))


def _has_surrogate(graph: Graph) -> bool:
    for node, prop in ((node, node.operator) for node in graph if node.operator):
        traced = prop.trace(prop.input_tensors([Spec(v.shapes[0], v.dtype) for v in node.inputs]))
        if prop.constants:
            return True
        for x in ordered([traced]):
            # A mean has one too, only to keep it from overflowing.
            if x.op == "detach" or (x.op == "straight_through" and x.operands[1].op != "mean"):
                return True
    return False


class _Trial:
    """At one dtype."""

    def __init__(
        self,
        f: Function,
        reference: Function,
        gradient: Function | None,
        inputs: list[Array],
        ulps: float,
    ) -> None:
        self.f, self.inputs, self.ulps = f, inputs, ulps
        wide = _as_floats(inputs, "float64")
        self.dtype = next((x.dtype for x in _floats_among(inputs)), inputs[0].dtype)
        self.output = np.atleast_1d(reference(*wide))
        found = f(*map(modes.to_nd, inputs)).asnumpy()
        self.compare(found, self.output, "the output, on the default path")
        self.incoming = np.random.default_rng(0).uniform(0.5, 1.5, found.shape).astype(found.dtype)
        (incoming,) = _as_floats([self.incoming], "float64")
        if gradient is None:
            self.gradients = modes.imperative(f, wide, incoming)[1]
        else:
            given = gradient(incoming, *wide)
            self.gradients = list(given) if isinstance(given, (tuple, list)) else [given]
            if len(self.gradients) != len(inputs):
                raise TypeError(f"gradient must return {len(inputs)} arrays, one for each input")

    def run(self) -> None:
        paths = [(name, mx.cpu()) for name in dict.fromkeys([backend.current(), backend.ND])]
        for name, device in (*paths, *((backend.ND, gpu) for gpu in backend.usable_gpus())):
            with backend.using(name), device:
                for mode, run in modes.MODES.items():
                    if name == backend.ND or mode != "inline":
                        where = f"on {name}, {device}, as {mode}"
                        self.check(run(self.f, self.inputs, self.incoming), where)
                self.check(
                    self.adding(device), f"on {name}, {device}, with grad_req='add'", added_to=1
                )
        self.check_exports()

    def adding(self, device: mx.Context) -> modes.Outcome:
        arrays = {name: modes.to_nd(x) for name, x in _by_name(self.inputs).items()}
        gradients = {name: mx.nd.ones_like(x) for name, x in arrays.items()}
        with without_logging():
            executor = _symbol(self.f, self.inputs).bind(device, arrays, gradients, "add")
        (output,) = executor.forward(is_train=True)
        executor.backward(modes.to_nd(self.incoming))
        return output.asnumpy(), [each.asnumpy() for each in gradients.values()]

    def check_exports(self) -> None:
        symbol, arrays = _symbol(self.f, self.inputs), _by_name(self.inputs)
        shapes = {name: x.shape for name, x in arrays.items()}
        builtin = Graph.of(to_builtin(symbol, shapes))
        self.compare(
            evaluate(builtin, arrays)[0],
            self.output,
            "the output, exported to builtin",
        )
        if self.dtype == np.float32 and importlib.util.find_spec("onnxruntime"):
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, "operator.onnx")
                to_onnx(symbol, {}, shapes, path, verify=False, verbose=False)
                session = importlib.import_module("onnxruntime").InferenceSession(str(path))
            (found,) = session.run(None, {x.name: arrays[x.name] for x in session.get_inputs()})
            self.compare(found, self.output, "the output, exported to ONNX")

    def check(self, outcome: modes.Outcome, where: str, added_to: int = 0) -> None:
        output, gradients = outcome
        self.compare(output, self.output, f"the output, {where}")
        for place, (x, found, wanted) in enumerate(zip(self.inputs, gradients, self.gradients)):
            if x.dtype.kind == "f":
                self.compare(found, wanted + added_to, f"the gradient of input {place}, {where}")

    def compare(self, found: Array, wanted: Array, what: str) -> None:
        found, wanted = np.atleast_1d(found, wanted)
        if found.shape != wanted.shape:
            raise AssertionError(
                f"{what}: it has shape {found.shape}, the reference {wanted.shape}"
            )
        allowed = 0.0
        if found.dtype.kind == "f":
            own, computed = (np.finfo(np.promote_types(found.dtype, t)).eps for t in ("f2", "f4"))
            allowed = 2 * float(own) + self.ulps * float(computed)
        with np.errstate(all="ignore"):
            is_same = (found == wanted.astype(found.dtype)) | (np.isnan(found) & np.isnan(wanted))
            excess = np.abs(found - wanted) / np.maximum(np.abs(wanted), 1) - allowed
        wrong = ~(is_same | (excess <= 0))
        if wrong.any():
            worst = np.unravel_index(np.argmax(np.where(wrong, excess, -np.inf)), wrong.shape)
            raise AssertionError(
                f"{what}, in {self.dtype}: element {tuple(map(int, worst))} is {found[worst]:.9g}, "
                f"and should be {wanted[worst]:.9g} ({wrong.sum()} of {wrong.size} elements differ)"
            )
