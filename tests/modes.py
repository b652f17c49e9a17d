"""The ways of running an operator. Each gives the output and the gradients of a Sample."""

import functools

import mxops
from mxops.testing import _modes as general
from mxops.testing._modes import to_nd

import mxnet as mx
import numpy as np

NAMES = tuple("abcdefgh")


def function(sample):
    call = functools.partial(sample.table.function, **sample.params)
    return general.imperative(call, sample.inputs, sample.gradient)


def bare_custom(sample):
    custom = functools.partial(mx.nd.Custom, op_type=sample.table.op_type, **sample.params)
    return general.imperative(custom, sample.inputs, sample.gradient)


def through_the_block(mode):
    return lambda sample: mode(sample.table.block(**sample.params), sample.inputs, sample.gradient)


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


def inlined_symbol(sample):
    return mxops.inline(symbol(sample), sample.shapes)


MODES = {
    "function": function,
    "bare_custom": bare_custom,
    "simple_bind": simple_bind,
    "module": module,
    **{name: through_the_block(mode) for name, mode in general.MODES.items()},
}
inline, numpy_mode = MODES["inline"], MODES["numpy_mode"]
