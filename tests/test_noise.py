"""quantize_gradient's noise: unbiased, fresh at each step, and governed by mx.random.seed."""

import mxops

import mxnet as mx
import numpy as np
import pytest

from processes import run_code

GRADIENT = np.random.default_rng(0).uniform(-1, 1, (4, 64)).astype("float32")


def stepper(mode, bits=2, gradient=GRADIENT):
    x, incoming = mx.nd.zeros(gradient.shape), mx.nd.array(gradient)
    x.attach_grad()
    block = mxops.nn.QuantizeGradient(bits)
    block.hybridize(mode != "imperative", static_alloc=True, static_shape=True)
    node = mx.sym.Custom(mx.sym.var("x"), op_type="mxops_quantize_gradient", bits=bits)
    executor = node.bind(x.context, [x], [x.grad]) if mode == "bound" else None

    def step():
        if executor:
            executor.forward(is_train=True)
            executor.backward(incoming)
        else:
            with mx.autograd.record():
                y = block(x)
            y.backward(incoming)
        return x.grad.asnumpy()

    return step


@pytest.mark.parametrize("mode", ["imperative", "static", "bound"])
def test_fresh_at_each_step_and_repeated_by_the_seed(mode, path):
    step = stepper(mode)
    runs = []
    for seed in (1, 1, 2):
        mx.random.seed(seed)
        runs.append([step().tobytes() for _ in range(3)])
    assert runs[0] == runs[1]
    assert len({*runs[1], *runs[2]}) == 6


def test_levels_span_each_samples_own_range(backend):
    gradient = GRADIENT * np.array([[1], [1e-30], [0], [3e38]], "float32")
    found = stepper("imperative", gradient=gradient)()
    for row, top in zip(found, np.abs(gradient).max(axis=1)):
        levels = np.array([-1, -1 / 3, 1 / 3, 1]) * top
        np.testing.assert_allclose(np.unique(row), np.unique(levels), rtol=1e-6)


@pytest.mark.parametrize("bits", [1, 3])
def test_unbiased_and_independent(bits, backend):
    mx.random.seed(0)
    count, spacing = 20000, 2 / (2**bits - 1)
    gradient = np.tile(np.array([-1, -0.77, -0.1, 0, 0.3, 0.95], "float32"), (count, 1))
    step = stepper("static", bits, gradient)
    error, next_error = step() - gradient, step() - gradient
    # Each error lies in an interval of one spacing, so its deviation is at most half of that.
    assert np.abs(error.mean(axis=0)).max() < 4 * spacing / 2 / np.sqrt(count)
    pairs = (
        (error[:, 2], error[:, 3]),
        (error[1:, 3], error[:-1, 3]),
        (error[:, 3], next_error[:, 3]),
    )
    for a, b in pairs:
        assert abs(np.corrcoef(a, b)[0, 1]) < 4 / np.sqrt(count)


def test_two_nodes_draw_different_noise(path):
    inputs = [mx.sym.var(name) for name in "ab"]
    graph = mx.sym.Group([mxops.quantize_gradient(x, 1) for x in inputs])
    executor = graph.simple_bind(mx.current_context(), a=GRADIENT.shape, b=GRADIENT.shape)
    executor.forward(is_train=True)
    executor.backward([mx.nd.array(GRADIENT)] * 2)
    assert (executor.grad_arrays[0] != executor.grad_arrays[1]).sum() > 0


def test_a_seed_that_was_set_before_the_import_counts():
    code = """
        import sys, numpy
        vars(numpy).update(bool=bool, int=int)
        import mxnet as mx
        mx.random.seed(int(sys.argv[1]))
        from test_noise import stepper
        print(stepper("imperative")().tolist())
    """
    first, again, other = (run_code(code, seed).stdout for seed in (1, 1, 2))
    assert first == again != other
