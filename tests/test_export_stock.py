"""Stock operators in ONNX, against what MXNet computes."""

import itertools
from random import Random

from mxops._targets.onnx.stock.borrowed import borrowed_operators
from mxops._targets.onnx.stock.site import CONVERTERS
from mxops.export import to_onnx

import mxnet as mx
import numpy as np
import pytest

from deployments import run_onnx
from stock_cases import RANDOM, ROWS, Drawn


def spelled(value, choose):
    """In one of the ways in which the front ends write it."""
    if isinstance(value, bool):
        return choose([str(value), str(value).lower(), str(int(value))])
    if isinstance(value, tuple) and value:
        text = ",".join(map(str, value))
        longs = ", ".join(f"{n}L" if isinstance(n, int) else str(n) for n in value)
        return choose([str(value), f"[{text}]", f"({longs})"])
    return str(value)


def one_node(op, count, attributes):
    inputs = [mx.sym.var(f"x{place}") for place in range(count)]
    handle = mx.base.OpHandle()
    mx.base.check_call(mx.base._LIB.NNGetOpHandle(op.encode(), mx.base.ctypes.byref(handle)))
    keys, values = list(attributes), list(attributes.values())
    return mx.sym._internal._symbol_creator(handle.value, inputs, {}, keys, values, "node", False)


def draw(inputs, random):
    arrays = [x.draw(random) if isinstance(x, Drawn) else random.normal(size=x) for x in inputs]
    return {
        f"x{i}": array if isinstance(x, Drawn) else array.astype("float32")
        for i, (x, array) in enumerate(zip(inputs, arrays))
    }


def on_mxnet(graph, op, arrays):
    if op.startswith("amp_"):  # MXNet cannot run these on a CPU.
        dtypes = graph.infer_type(**{name: array.dtype for name, array in arrays.items()})[1]
        return [array.astype(dtype) for array, dtype in zip(arrays.values(), dtypes)]
    onednn_errs = op == "SoftmaxOutput" or "target_shape" in graph.list_attr()
    if onednn_errs and arrays["x0"].dtype == "float32":  # It leaves float64 to MXNet's own code.
        wide = {name: array.astype(float) for name, array in arrays.items()}
        return [output.astype("float32") for output in on_mxnet(graph, op, wide)]
    executor = graph.bind(
        mx.cpu(),
        [mx.nd.array(arrays[k], dtype=arrays[k].dtype) for k in graph.list_arguments()],
        aux_states=[mx.nd.array(arrays[k]) for k in graph.list_auxiliary_states()],
    )
    return [output.asnumpy() for output in executor.forward()]


def check(op, inputs, attributes, free, model):
    random = np.random.default_rng(0)
    graph, arrays = one_node(op, len(inputs), attributes), draw(inputs, random)
    graph = graph[0] if op == "LeakyReLU" else graph  # rrelu shows its mask too.
    params = {name: arrays.pop(name) for name in graph.list_auxiliary_states()}
    shapes = {name: array.shape for name, array in arrays.items()}
    needed = zip(graph.list_arguments(), graph.infer_shape(**shapes)[0]) if inputs else ()
    params |= {k: random.normal(size=n).astype("float32") for k, n in needed if k not in shapes}
    dtypes = {name: array.dtype for name, array in arrays.items()}
    axes = {name: free for name in shapes if len(shapes[name]) == len(shapes["x0"])}
    to_onnx(graph, params, shapes, model, dtypes, axes, verify=False)

    trials = [arrays]
    if free:
        grown = [np.add(x, [2 * (a in free) * a for a in range(len(x))]) for x in inputs]
        trials.append(draw(grown, random))
    for arrays in trials:
        wanted, found = on_mxnet(graph, op, arrays | params), run_onnx(model, **arrays)
        assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
        for one, other in zip(found, wanted):
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("op", "row"), [pytest.param(op, row, id=op) for row in ROWS for op in row.ops]
)
def test_an_operator_over_its_attributes_spellings_and_ranks(op, row, tmp_path):
    chooser = Random(op)
    every = list(itertools.product(row.inputs, *row.attributes.values()))
    for inputs, *values in chooser.sample(every, min(len(every), 1 + len(every).bit_length())):
        stated = {k: v for k, v in zip(row.attributes, values) if v is not None}
        attributes = {name: spelled(value, chooser.choice) for name, value in stated.items()}
        print(inputs, attributes)
        check(op, inputs, attributes, row.free, tmp_path / "model.onnx")


def test_every_accepted_operator_has_a_row():
    tried = {op for row in ROWS for op in row.ops}
    assert {*CONVERTERS, *borrowed_operators()} - tried == {"null", *RANDOM}
