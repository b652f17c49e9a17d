"""A transposed convolution with computed weights trains. Stock MXNet would end the process."""

from processes import run_code

CODE = """
    import itertools
    import mxops, mxnet as mx, numpy as np

    class Layer(mx.gluon.HybridBlock):
        def hybrid_forward(self, F, x, weight):
            window = {"kernel": (4, 4), "stride": (2, 2), "num_group": groups}
            return F.Deconvolution(x, compute(weight), num_filter=filters, **window)

    def gradients(dtype, **flags):
        layer, arrays = Layer(), [mx.nd.array(each, dtype=dtype) for each in values]
        layer.hybridize(**flags)
        for array in arrays:
            array.attach_grad()
        for _ in range(2):
            with mx.autograd.record():
                loss = layer(*arrays).square()
            loss.backward()
        return [array.grad.asnumpy() for array in arrays]

    random = np.random.default_rng(0)
    shapes = [(64, 3, 1), (16, 16, 1), (32, 64, 1), (8, 8, 2), (1, 1, 1)]
    ways = [lambda w: mxops.quantize_weight(w, 1), lambda w: w.clip(-1, 1)]
    for (channels, filters, groups), compute in itertools.product(shapes, ways):
        sizes = (2, channels, 5, 5), (channels, filters // groups, 4, 4)
        values = [random.normal(size=size).astype("float32") for size in sizes]
        wanted = gradients("float64", active=False)  # oneDNN leaves this dtype to MXNet.
        for flags in ({"active": False}, {}, {"static_alloc": True, "static_shape": True}):
            for found, exact in zip(gradients("float32", **flags), wanted):
                np.testing.assert_allclose(found, exact, atol=1e-5 * np.abs(exact).max())
"""


def test_the_gradients_are_those_of_float64():
    run_code(CODE)
