"""Applies an operator to any kind of array that the public functions take."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, TypeVar, cast

from mxops._core import Array, Operator, Spec
from mxops._core.literals import spell
from mxops._core.specs import dtype_name
from mxops._runtime import bridge

import mxnet as mx
import numpy as np
from mxnet.symbol.numpy._symbol import _Symbol as NumpySymbol

Data = TypeVar("Data")
"""An NDArray, a Symbol, their ``mx.np`` kinds, or a NumPy array. A list counts as the last."""

_KINDS = (
    (mx.np.ndarray, mx.np.ndarray),
    (mx.nd.NDArray, mx.nd.NDArray),
    (NumpySymbol, NumpySymbol),
    (mx.sym.Symbol, mx.sym.Symbol),
    ((np.ndarray, np.generic, list, tuple, int, float), np.ndarray),
)


def apply(operator: type[Operator], *inputs: Data, name: str | None, **parameters: object) -> Data:
    attributes = {key: spell(value) for key, value in parameters.items()}
    kind = _kind(operator, inputs[0])
    if any(_kind(operator, other) is not kind for other in inputs[1:]):
        got = " and ".join(type(each).__name__ for each in inputs)
        raise TypeError(f"{operator.op_type}: the inputs must be of one kind, got {got}")
    if kind is np.ndarray:
        result = _on_numpy(operator(**attributes), inputs)
    elif issubclass(kind, mx.sym.Symbol):
        result = _on_symbols(operator(**attributes), inputs, name)
    elif kind is mx.np.ndarray and not mx.is_np_shape():
        with mx.np_shape(True):
            result = _on_ndarrays(operator, inputs, attributes, kind)
    else:
        result = _on_ndarrays(operator, inputs, attributes, kind)
    return cast(Data, result)


def _kind(operator: type[Operator], data: object) -> Any:
    for types, kind in _KINDS:
        if isinstance(data, types):
            return kind
    raise TypeError(
        f"{operator.op_type}: the input must be an NDArray, a Symbol, a NumPy array or a list, "
        f"got {type(data).__name__}"
    )


def _on_ndarrays(
    operator: type[Operator], inputs: tuple[Any, ...], attributes: dict[str, str], kind: Any
) -> Any:
    # The bridge remembers valid calls, so Python checks a call only after it has failed.
    handle = bridge.invoke(inputs, {"op_type": operator.op_type, **attributes})
    if handle:
        return kind(ctypes.c_void_p(handle))
    host_error = mx.base.get_last_ffi_error()
    # Outside NumPy mode, MXNet takes an empty array or a scalar for one of unknown shape.
    if not mx.is_np_shape() and any(0 in (array.shape or (0,)) for array in inputs):
        with mx.np_shape(True):
            return _on_ndarrays(operator, inputs, attributes, kind)
    prop = operator(**attributes)
    _output_spec(prop, inputs)
    prop.infer_storage_type([array.as_nd_ndarray().stype for array in inputs])
    raise host_error


def _output_spec(prop: Operator, arrays: Sequence[Any]) -> Spec:
    if len(arrays) != len(prop.arguments):
        names = ", ".join(prop.arguments)
        raise TypeError(f"{prop.op_type}: it takes the arrays {names}, got {len(arrays)}")
    return prop.complete([Spec(array.shape, dtype_name(array.dtype)) for array in arrays])[1]


def _on_symbols(prop: Operator, inputs: tuple[Any, ...], name: str | None) -> Any:
    legacy = [symbol.as_nd_ndarray() for symbol in inputs]
    for symbol in legacy:
        if len(symbol) != 1:
            raise ValueError(f"{prop.op_type}: an input must have one output, got {len(symbol)}")
    attributes = {"op_type": prop.op_type, **prop.attributes()}
    node = mx.sym.Custom(*legacy, name=name, **attributes)
    return node.as_np_ndarray() if isinstance(inputs[0], NumpySymbol) else node


def _dense(prop: Operator, data: Any) -> Array:
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; pass array.filled(value)")
    if not isinstance(data, (np.ndarray, np.generic)):
        try:
            as_floats = np.array(data, dtype=np.float64)
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"a list must hold numbers and not be ragged: {error}") from None
        data = np.array(data)
        if data.dtype.kind == "i" and data.dtype.name not in prop.dtypes:
            data = as_floats
    native = data.dtype.newbyteorder("=")
    return np.require(data, native, ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"]).reshape(data.shape)


def _on_numpy(prop: Operator, inputs: tuple[Any, ...]) -> Array:
    """Runs on the arrays' own memory, but on the engine's thread, which owns the OpenMP team."""
    with prop.naming_errors():
        arrays = [_dense(prop, data) for data in inputs]
    shape, dtype = _output_spec(prop, arrays)
    output = np.empty(shape or (), dtype)
    with mx.np_shape(True):
        attributes = {"op_type": prop.op_type, **prop.attributes()}
        mx.base.check_call(bridge.invoke_on_buffers(arrays, output, attributes))
    return output
