"""What is measured."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

MAIN = (32, 64, 56, 56)
MAIN_LAST = (32, 56, 56, 64)


@dataclass(frozen=True)
class Row:
    operator: str
    params: dict[str, Any] = field(default_factory=dict)
    shape: tuple[int, ...] = MAIN
    dtype: str = "float32"

    @property
    def label(self) -> str:
        settings = [f"{k}={v}" for k, v in self.params.items() if k != "keepdims"]
        shape = [] if self.shape in (MAIN, MAIN_LAST) else ["x".join(map(str, self.shape))]
        dtype = [] if self.dtype == "float32" else [self.dtype]
        return " ".join([self.operator, *settings, *shape, *dtype])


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
    "The six operators": SIX,
    "Quantizers and the other operators": [
        Row("sign"),
        Row("quantize_activation", {"bits": 2}),
        Row("quantize_weight", {"bits": 1}),
        Row("quantize_weight", {"bits": 2}),
        Row("quantize_gradient", {"bits": 6}),
        Row("pixel_unshuffle", {"factor": 2}),
        Row("upsample", {"factor": 2}, (32, 64, 28, 28)),
        Row("upsample", {"factor": 3}, (32, 64, 19, 19)),
        Row("upsample", {"factor": 2, "layout": "NHWC"}, (32, 28, 28, 64)),
        Row("space_to_batch", {"block": 2}),
        Row("batch_to_space", {"block": 2}),
        reducing("norm"),
        reducing("norm", axis=1),
        reducing("norm", ord=1, axis=(2, 3)),
        Row("cross", {"axis": 1}, (2**21, 3)),
        Row("cross", {"axis": 1}, (32, 3, 256, 256)),
    ],
    "Other float types": [replace(r, dtype=dtype) for dtype in ("float16", "float64") for r in SIX],
    "Axes, layouts and factors": [
        reducing("amax"),
        reducing("amax", axis=0),
        reducing("amax", axis=1),
        reducing("amax", axis=3),
        reducing("amax", axis=(2, 3)),
        reducing("amax", axis=(0, 2, 3)),
        reducing("channel_mean"),
        reducing("channel_mean", MAIN_LAST, layout="NHWC"),
        reducing("channel_mean", MAIN_LAST, layout="NHWC", broadcast=True),
        Row("pixel_shuffle", {"factor": 2, "order": "DCR"}),
        Row("pixel_shuffle", {"factor": 3}, (32, 63, 56, 56)),
        Row("pixel_shuffle", {"factor": 4}),
        Row("pixel_shuffle", {"factor": 2, "layout": "NHWC"}, MAIN_LAST),
        Row("pixel_shuffle", {"factor": 2, "layout": "NHWC", "order": "DCR"}, MAIN_LAST),
        Row("pixel_shuffle", {"factor": 3, "layout": "NHWC"}, (32, 56, 56, 63)),
        Row("pixel_shuffle", {"factor": 4, "layout": "NHWC"}, MAIN_LAST),
    ],
    "Small maps": [
        reducing("amax", (64, 2048, 7, 7), axis=(2, 3)),
        reducing("channel_mean", (64, 2048, 7, 7)),
        reducing("channel_mean", (64, 2048, 7, 7), broadcast=True),
        reducing("channel_mean", (64, 7, 7, 2048), layout="NHWC"),
        Row("pixel_shuffle", {"factor": 2}, (64, 2048, 7, 7)),
    ],
    "Sizes": [
        replace(row, shape=shape)
        for row in (SIX[0], SIX[4], SIX[5])
        for shape in ((1, 4, 8, 8), (1, 16, 32, 32), (1, 64, 56, 56), (320, 64, 56, 56))
    ],
}
