"""Draws docs/quantizers.png: each of DoReFa's quantizers, and its gradient."""

from pathlib import Path

import mxops

import mxnet as mx
from matplotlib.figure import Figure

quantizers = {
    "sign": mxops.nn.Sign(),
    "quantize_activation, 2 bits": mxops.nn.QuantizeActivation(2),
    "quantize_weight, 1 bit": mxops.nn.QuantizeWeight(1),
    "quantize_weight, 2 bits": mxops.nn.QuantizeWeight(2),
    "quantize_gradient, 2 bits": mxops.nn.QuantizeGradient(2),
}
figure = Figure(figsize=(12, 4), layout="constrained")
x = mx.nd.linspace(-2, 2, 400).reshape((1, -1))
x.attach_grad()
for column, (title, quantizer) in zip(figure.subplots(2, 5).T, quantizers.items()):
    # A gradient quantizer shows best with an incoming gradient that varies.
    incoming = x.detach() if "gradient" in title else mx.nd.ones_like(x)
    with mx.autograd.record():
        y = quantizer(x)
    y.backward(incoming)
    labels = ("output", "gradient, for g = x" if "gradient" in title else "gradient, for g = 1")
    for axes, values, label in zip(column, (y, x.grad), labels):
        axes.plot(x[0].asnumpy(), values[0].asnumpy(), ".", markersize=2)
        axes.set_ylabel(label)
    column[0].set_title(title, fontsize=10)
figure.savefig(Path(__file__).parent.parent / "docs" / "quantizers.png")
