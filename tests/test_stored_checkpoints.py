"""What earlier releases saved still opens, and gives the outputs and gradients that it gave."""

import mxnet as mx
import numpy as np
import pytest

from processes import TESTS


@pytest.mark.parametrize("folder", sorted((TESTS / "stored").iterdir()), ids=lambda f: f.name)
def test_checkpoint(folder, backend):
    graph, weights, states = mx.model.load_checkpoint(str(folder / "model"), 0)
    with np.load(folder / "expected.npz") as stored:
        expected = dict(stored)
    data = expected.pop("data")
    is_packed = folder.name.endswith("-packed")
    device, request = (mx.cpu(), "null") if is_packed else (mx.current_context(), "write")
    executor = graph.simple_bind(device, request, data=data.shape)
    executor.copy_params_from(weights, states)
    outputs = executor.forward(data=data)
    found = {name: output.asnumpy() for name, output in zip(graph.list_outputs(), outputs)}
    if not is_packed:
        executor.forward(is_train=True)
        executor.backward([mx.nd.ones_like(output) for output in outputs])
        found["data_gradient"] = executor.grad_dict["data"].asnumpy()
    assert set(found) == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=1e-4, atol=1e-4, err_msg=name)
