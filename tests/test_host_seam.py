"""Where our nodes meet MXNet's engine, profiler and signals."""

import json

import mxops

import mxnet as mx
import numpy as np
import pytest

from processes import run_code

FUNCTION_BESIDE_A_CONVOLUTION = """
    import mxops, mxnet as mx

    class StraightThrough(mx.autograd.Function):
        def forward(self, x):
            return x * 1

        def backward(self, gradient):
            return gradient * 1

    x, weight = (mx.nd.random.normal(shape=s) for s in ((1, 16, 32, 32), (16, 16, 3, 3)))
    x.attach_grad()

    def gradient(layer):
        with mx.autograd.record():
            y = mx.nd.Convolution(layer(x), weight, no_bias=True, kernel=(3, 3), num_filter=16)
        y.backward()
        return x.grad.asnumpy()

    wanted = gradient(lambda x: x * 1)
    print(sum((gradient(StraightThrough()) != wanted).any() for _ in range(50)))
"""

ERROR_INSIDE_A_USERS_OPERATOR = """
    import mxops, mxnet as mx, pytest

    class Careless(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            x = in_data[0].copy()
            x.attach_grad()
            with mx.autograd.record():
                y = mxops.tanh(x)
            y.backward(mx.nd.ones(3, dtype="float64"))
            self.assign(out_data[0], req[0], x.grad)

    @mx.operator.register("careless")
    class CarelessProp(mx.operator.CustomOpProp):
        def create_operator(self, ctx, in_shapes, in_dtypes):
            return Careless()

    with pytest.raises(mx.MXNetError):
        mx.nd.Custom(mx.nd.ones(3), op_type="careless").asnumpy()
    print(mxops.clip(mx.nd.array([2])).asscalar())
"""

INTERRUPTED = """
    import collections, itertools, signal, mxops, mxnet as mx

    signal.signal(signal.SIGALRM, signal.default_int_handler)
    x, bounds, seen = mx.nd.ones(3), itertools.count(1), collections.Counter()
    calls = lambda k: mxops.clip(x, 0, k), lambda k: mx.nd.Custom(x, op_type="mxops_clip", a_max=k)
    # Python drops an interrupt that arrives in a finalizer, so these arrays are kept.
    kept = []
    for trial in range(60):
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.003 + trial / 1e5)
            for _ in range(10_000):
                kept.append(calls[trial % 2](next(bounds)))
        except BaseException as error:
            seen[type(error).__name__] += 1
    print(*seen)
"""


def test_an_autograd_function_is_right_beside_a_convolution():
    assert run_code(FUNCTION_BESIDE_A_CONVOLUTION, MALLOC_PERTURB_="165").stdout == "0\n"


@pytest.mark.parametrize("chosen", ["kernels", "nd"])
def test_an_error_inside_a_users_operator_does_not_hang(chosen):
    assert (
        run_code(ERROR_INSIDE_A_USERS_OPERATOR, timeout=60, MXOPS_BACKEND=chosen).stdout == "1.0\n"
    )


def test_an_interrupt_stays_an_interrupt():
    assert run_code(INTERRUPTED).stdout == "KeyboardInterrupt\n"


def test_an_output_of_which_only_the_shape_is_used(path):
    a = mx.sym.var("a")
    executor = (a + mx.sym.zeros_like(mxops.round(a))).bind(
        mx.current_context(), [mx.nd.array([1.5])]
    )
    assert executor.forward()[0].asscalar() == 1.5


def test_graphs_bound_under_different_seeds_draw_different_noise(path):
    gradient = mx.nd.array(np.random.default_rng(0).uniform(-1, 1, (4, 64)))
    executors = []
    for seed in (0, 1):
        mx.random.seed(seed)
        graph = mxops.quantize_gradient(mx.sym.var("x"), 1)
        executors.append(graph.simple_bind(gradient.context, x=gradient.shape))
    for executor in executors:
        executor.forward(is_train=True)
        executor.backward(gradient)
    first, second = (executor.grad_arrays[0].asnumpy() for executor in executors)
    assert (first != second).any()


@pytest.mark.parametrize("chosen", ["kernels", "nd"])
def test_the_profiler_has_a_row_each_way_only_while_it_runs(chosen, tmp_path):
    code = """
        import mxops, mxnet as mx
        x = mx.nd.ones(3)
        x.attach_grad()
        mx.profiler.set_config(profile_all=True, aggregate_stats=True)
        for state, passes in (("stop", 1), ("run", 3), ("stop", 1)):
            mx.profiler.set_state(state)
            for _ in range(passes):
                with mx.autograd.record():
                    y = mxops.tanh(x)
                y.backward()
            mx.nd.waitall()
        print(mx.profiler.dumps(format="json"))
    """
    tables = json.loads(run_code(code, cwd=tmp_path, MXOPS_BACKEND=chosen).stdout)["Time"]
    rows = {name: row["Count"] for table in tables.values() for name, row in table.items()}
    suffix = "::pure_python" if chosen == "nd" else ""
    assert rows[f"mxops_tanh{suffix}"] == rows[f"_backward_mxops_tanh{suffix}"] == 3
