"""The ways of running an operator. Each gives the output and the gradients of a Sample."""

import functools

import mxops

import mxnet as mx
import numpy as np

NAMES = tuple("abcdefgh")


def to_nd(array):
    return mx.nd.array(array if array.ndim or mx.is_np_shape() else [array], dtype=array.dtype)


def to_np(array):
    return mx.np.array(array, dtype=array.dtype)


def differentiate(sample, call, convert=to_nd, passes=1):
    for _ in range(passes):
        inputs = [convert(x) for x in sample.inputs]
        for x in inputs:
            # A dirty buffer shows an element that is never written.
            mx.autograd.mark_variables(x, convert(np.full(x.shape, 7, x.dtype)))
        with mx.autograd.record():
            output = call(*inputs)
        output.backward(convert(sample.gradient))
    assert type(output) is type(inputs[0])
    return output.asnumpy(), [x.grad.asnumpy() for x in inputs]


def function(sample):
    return differentiate(sample, functools.partial(sample.table.function, **sample.params))


def bare_custom(sample):
    custom = functools.partial(mx.nd.Custom, op_type=sample.table.op_type, **sample.params)
    return differentiate(sample, custom)


def block(sample, convert=to_nd, **hybridization):
    net = sample.table.block(**sample.params)
    # Without inline_limit=0, so small a graph would be run like imperative code.
    net.hybridize(**{"active": bool(hybridization), "inline_limit": 0, **hybridization})
    return differentiate(sample, net, convert, passes=2)


def numpy_mode(sample, **hybridization):
    with mx.np_shape(), mx.util.np_array():
        return block(sample, to_np, **hybridization)


def symbol(sample):
    inputs = [mx.sym.var(name, dtype=x.dtype) for name, x in zip(NAMES, sample.inputs)]
    return mx.sym.Custom(*inputs, op_type=sample.table.op_type, name="op", **sample.params)


def simple_bind(sample, graph=None):
    graph = symbol(sample) if graph is None else graph
    inputs = dict(zip(NAMES, sample.inputs))
    executor = graph.simple_bind(mx.current_context(), **{k: x.shape for k, x in inputs.items()})
    for _ in range(2):
        executor.forward(is_train=True, **inputs)
        executor.backward(to_nd(sample.gradient))
    return executor.outputs[0].asnumpy(), [g.asnumpy() for g in executor.grad_arrays]


def module(sample):
    # Module wants outputs with the batch size of the inputs.
    rows = sample.case.shape[0]
    graph = symbol(sample).reshape((1, -1)).tile((rows, 1))
    # What has no batch axis is a parameter.
    arrays = dict(zip(NAMES, map(to_nd, sample.inputs)))
    data = {name: x for name, x in arrays.items() if x.shape == sample.case.shape}
    model = mx.mod.Module(graph, list(data), label_names=None, context=mx.current_context())
    model.bind([(name, x.shape) for name, x in data.items()], inputs_need_grad=True)
    model.init_params(arg_params={name: arrays[name] for name in arrays if name not in data})
    model.forward(mx.io.DataBatch(list(data.values())))
    model.backward([to_nd(np.pad(sample.gradient.reshape(1, -1), [(0, rows - 1), (0, 0)]))])
    output = model.get_outputs()[0][0].asnumpy().reshape(sample.gradient.shape)
    return output, [g.asnumpy() for g in model._exec_group.execs[0].grad_arrays]


def inline(sample):
    net = mxops.inline(sample.table.block(**sample.params), *map(to_nd, sample.inputs))
    return differentiate(sample, net, passes=2)


def inlined_symbol(sample):
    return mxops.inline(symbol(sample), sample.shapes)


MODES = {
    "function": function,
    "bare_custom": bare_custom,
    "block": block,
    "hybridized": functools.partial(block, active=True),
    "static_alloc": functools.partial(block, static_alloc=True),
    "static_shape": functools.partial(block, static_alloc=True, static_shape=True),
    "simple_bind": simple_bind,
    "module": module,
    "inline": inline,
    "numpy_mode": numpy_mode,
    "numpy_mode_hybridized": functools.partial(numpy_mode, active=True),
}
