"""The names of math_ops.py: their values, and the identity as their gradient."""

import mxops

import mxnet as mx
import numpy as np
import pytest

from deployments import run_builtin, run_onnx
from processes import run_code

X = (np.random.default_rng(0).integers(-8, 8, (2, 3, 4, 5)) / 4).astype("float32")
OLD_NAMES = [
    ("tanh", X, np.tanh(X)),
    ("clip_by_0_1", X, X.clip(0, 1)),
    ("around", X, np.trunc(X + np.copysign(0.5, X))),
    ("amax", X, np.full_like(X, X.max())),
    ("pro_channel_reduce_mean", X, X.mean((2, 3), keepdims=True) + 0 * X),
    ("pro_channel_reduce_mean", X[0], X[0].mean(2, keepdims=True) + 0 * X[0]),
    ("pro_channel_reduce_mean", X[0, 0], X[0, 0]),
    ("pro_channel_reduce_mean", X[0, 0, 0], X[0, 0, 0]),
    ("debug", X, X),
]
each_name = pytest.mark.parametrize(
    ("op_type", "x", "wanted"), OLD_NAMES, ids=[n[0] for n in OLD_NAMES]
)


@each_name
def test_values_and_gradients(op_type, x, wanted, backend):
    graph = mx.sym.Custom(data=mx.sym.var("x"), op_type=op_type)
    executor = graph.simple_bind(mx.current_context(), x=x.shape)
    np.testing.assert_allclose(executor.forward(True, x=x)[0].asnumpy(), wanted, atol=1e-6)
    executor.backward(mx.nd.array(x + 1))
    np.testing.assert_array_equal(executor.grad_arrays[0].asnumpy(), x + 1)


@each_name
def test_export(op_type, x, wanted, tmp_path):
    graph = mx.sym.Custom(mx.sym.var("x"), op_type=op_type)
    mxops.export.to_onnx(graph, {}, {"x": x.shape}, tmp_path / "model.onnx")
    builtin = mxops.export.to_builtin(graph, {"x": x.shape})
    for (found,) in (run_builtin(builtin, x=x), run_onnx(tmp_path / "model.onnx", x=x)):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_the_names_are_opt_in():
    code = """
        import mxops
        print(sorted(name for name in mxops._core.registry.operators if "mxops_" not in name))
    """
    assert run_code(code).stdout == "[]\n"
