"""Runs an exported graph in stock MXNet: SYMBOL PARAMS INPUT.npy OUTPUT.npy {python,c}."""

import ctypes
import sys
from pathlib import Path

import numpy as np

vars(np).update(bool=bool, int=int)  # For Python 3.12.

import mxnet as mx  # noqa: E402


def through_python(symbol, params, x):
    net = mx.gluon.SymbolBlock.imports(symbol, ["data"], params)
    return net(mx.nd.array(x)).asnumpy()


def through_the_c_predict_api(symbol, params, x):
    def call(name, *arguments):
        mx.base.check_call(getattr(mx.base._LIB, f"MXPred{name}")(*arguments))

    def unsigned(*numbers):
        return (ctypes.c_uint * len(numbers))(*numbers)

    graph, weights = Path(symbol).read_bytes(), Path(params).read_bytes()
    predictor, on_cpu = ctypes.c_void_p(), (1, 0)
    inputs = (1, (ctypes.c_char_p * 1)(b"data"), unsigned(0, x.ndim), unsigned(*x.shape))
    call("Create", graph, weights, len(weights), *on_cpu, *inputs, ctypes.byref(predictor))
    call("SetInput", predictor, b"data", x.ctypes.data_as(ctypes.c_void_p), x.size)
    call("Forward", predictor)
    shape, rank = ctypes.POINTER(ctypes.c_uint)(), ctypes.c_uint()
    call("GetOutputShape", predictor, 0, ctypes.byref(shape), ctypes.byref(rank))
    output = np.empty(shape[: rank.value], np.float32)
    call("GetOutput", predictor, 0, output.ctypes.data_as(ctypes.c_void_p), output.size)
    call("Free", predictor)
    return output


if __name__ == "__main__":
    *model, source, target, route = sys.argv[1:]
    run = through_python if route == "python" else through_the_c_predict_api
    np.save(target, run(*model, np.ascontiguousarray(np.load(source))))
    assert "mxops" not in sys.modules
