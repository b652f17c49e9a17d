"""The calls whose kernels are measured."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

MAIN = (32, 64, 56, 56)
MAIN_LAST = (32, 56, 56, 64)


def extents(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


@dataclass(frozen=True)
class Row:
    operator: str
    params: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = MAIN
    dtype: str = "float32"

    @property
    def label(self) -> str:
        settings = [f"{k}={v}" for k, v in self.params.items() if k != "keepdims"]
        shape = [] if self.shape in (MAIN, MAIN_LAST) else [extents(self.shape)]
        dtype = [] if self.dtype == "float32" else [self.dtype]
        return " ".join([self.operator, *settings, *shape, *dtype])

    def case(self, direction: str) -> str:
        return f"{self.label} {direction}"

    def inputs(self) -> list[Any]:
        random = np.random.default_rng(0)
        count = 2 if self.operator == "cross" else 1
        arrays = [random.standard_normal(self.shape, np.float32) for _ in range(count)]
        if self.operator == "fake_quantize":
            # Peers differ from us near a bound and on a tie. This step leaves the bounds far out,
            # and the last bit takes every value off the ties.
            arrays[0].view(np.uint32)[...] |= 1
            steps = self.shape[self.params["axis"]] if "axis" in self.params else 1
            arrays.append(np.full(steps, 1 / 16, np.float32))
        return [array.astype(self.dtype) for array in arrays]


def reducing(operator: str, shape: tuple[int, ...] = MAIN, **params: Any) -> Row:
    return Row(operator, {"keepdims": True, **params}, shape)


SIX = [
    Row("tanh"),
    Row("clip"),
    Row("round"),
    reducing("amax", broadcast=True),
    reducing("channel_mean", broadcast=True),
    Row("pixel_shuffle", {"factor": 2}),
]

GROUPS = {
    "Quantizers": [
        Row("sign"),
        Row("quantize_activation", {"bits": 2}),
        Row("quantize_weight", {"bits": 1}),
        Row("quantize_weight", {"bits": 2}),
        Row("quantize_weight", {"bits": 4}),
        Row("quantize_gradient", {"bits": 6}),
    ],
    "`fake_quantize`": [
        Row("fake_quantize", {"bits": 8, "signed": True}),
        Row("fake_quantize", {"bits": 8, "signed": True, "axis": 0}, (1400, 512, 3, 3)),
    ],
    "Reductions": [
        reducing("amax"),
        reducing("amax", axis=0),
        reducing("amax", axis=1),
        reducing("amax", axis=3),
        reducing("amax", axis=(2, 3)),
        reducing("amax", axis=(0, 2, 3)),
        reducing("channel_mean"),
        reducing("channel_mean", MAIN_LAST, layout="NHWC"),
        reducing("channel_mean", MAIN_LAST, layout="NHWC", broadcast=True),
        reducing("norm"),
        reducing("norm", axis=1),
        reducing("norm", ord=1, axis=(2, 3)),
    ],
    "Rearrangements": [
        Row("pixel_shuffle", {"factor": 2, "order": "DCR"}),
        Row("pixel_shuffle", {"factor": 3}, (32, 63, 56, 56)),
        Row("pixel_shuffle", {"factor": 4}),
        Row("pixel_shuffle", {"factor": 2, "layout": "NHWC"}, MAIN_LAST),
        Row("pixel_shuffle", {"factor": 2, "layout": "NHWC", "order": "DCR"}, MAIN_LAST),
        Row("pixel_shuffle", {"factor": 3, "layout": "NHWC"}, (32, 56, 56, 63)),
        Row("pixel_shuffle", {"factor": 4, "layout": "NHWC"}, MAIN_LAST),
        Row("pixel_unshuffle", {"factor": 2}),
        Row("space_to_batch", {"block": 2}),
        Row("batch_to_space", {"block": 2}),
    ],
    "`upsample`": [
        Row("upsample", {"factor": 2}, (32, 64, 28, 28)),
        Row("upsample", {"factor": 3}, (32, 64, 19, 19)),
        Row("upsample", {"factor": 2, "layout": "NHWC"}, (32, 28, 28, 64)),
    ],
    "`cross`": [
        Row("cross", {"axis": 1}, (2**21, 3)),
        Row("cross", {"axis": 1}, (32, 3, 256, 256)),
    ],
    "7x7 maps": [
        reducing("amax", (64, 2048, 7, 7), axis=(2, 3)),
        reducing("channel_mean", (64, 2048, 7, 7)),
        reducing("channel_mean", (64, 2048, 7, 7), broadcast=True),
        reducing("channel_mean", (64, 7, 7, 2048), layout="NHWC"),
        Row("pixel_shuffle", {"factor": 2}, (64, 2048, 7, 7)),
    ],
    **{
        f"Core operators in {dtype}": [replace(row, dtype=dtype) for row in SIX]
        for dtype in ("float16", "float64")
    },
}
