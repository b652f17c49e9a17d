"""The fused recurrent layer."""

from __future__ import annotations

from typing import Any

from mxops._targets.onnx.stock.site import NodeSite, converts

CELLS = {
    "lstm": ("LSTM", (0, 3, 1, 2)),
    "gru": ("GRU", (1, 0, 2)),
    "rnn_tanh": ("RNN", (0,)),
    "rnn_relu": ("RNN", (0,)),
}
"""ONNX's operator, and which of MXNet's gates each of its own is."""


@converts("RNN")
def _recurrent(site: NodeSite) -> list[str]:
    attrs = site.attrs
    for name in ("projection_size", "use_sequence_length", "lstm_state_clip_max"):
        if attrs[name]:
            raise ValueError(f"{name} has no form in ONNX")
    op, size, ways = CELLS[attrs["mode"]][0], attrs["state_size"], 1 + attrs["bidirectional"]
    options: dict[str, Any] = {"direction": "bidirectional" if ways == 2 else "forward"}
    if op == "GRU":
        options["linear_before_reset"] = 1
    if op == "RNN":
        options["activations"] = [attrs["mode"].removeprefix("rnn_").title()] * ways

    batch = site.vector([1, site.extents()[1], 1])
    states = [site.emit("Expand", state, batch) for state in site.inputs[2:]]
    x, finals = site.x, []
    for layer, weights in enumerate(_layer_weights(site, ways)):
        first = [site.slice(s, [0], [layer * ways], [(layer + 1) * ways]) for s in states]
        steps, *last = site.builder.emit_several(
            op, 1 + len(states), x, *weights, "", *first, hidden_size=size, **options
        )
        x = site.reshape(site.emit("Transpose", steps, perm=[0, 2, 1, 3]), [0, 0, ways * size])
        finals.append(last)
    if not attrs["state_outputs"]:
        return [x]
    return [x, *(site.emit("Concat", *parts, axis=0) for parts in zip(*finals))]


def _layer_weights(site: NodeSite, ways: int) -> list[list[str]]:
    """MXNet keeps them in one vector: all matrices, by layer and direction, then all biases."""
    gates, size, offset = CELLS[site.attrs["mode"]][1], site.attrs["state_size"], 0

    def take(*row: int) -> str:
        nonlocal offset
        start, offset = offset, offset + len(gates) * size * (row[0] if row else 1)
        by_gate = site.reshape(site.slice(site.inputs[1], [0], [start], [offset]), [len(gates), -1])
        return site.reshape(site.emit("Gather", by_gate, site.constant(gates)), [1, -1, *row])

    widths = [site.shape[2]] + [ways * size] * (site.attrs["num_layers"] - 1)
    layers = []
    for width in widths:
        pairs = [(take(width), take(size)) for _ in range(ways)]
        layers.append([site.emit("Concat", *parts, axis=0) for parts in zip(*pairs)])
    for weights in layers:
        biases = [site.emit("Concat", take(), take(), axis=1) for _ in range(ways)]
        weights.append(site.emit("Concat", *biases, axis=0))
    return layers
