"""The operators of packed format 1, which stored models hold. Each runs as a short program.

docs/formats.md defines them. Their arithmetic is spelled out, so that it rounds as it always did.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Optional

from mxops._core import UNKNOWN, Launch, Shape, Spec, Tensor
from mxops._core.literals import Literal
from mxops._core.parameters import Bound, Flag, integer, integers, literal, one_of, require
from mxops._core.shapes import MAX_SIZE
from mxops._runtime import engine
from mxops._runtime.assembly import FLOAT_BITS, NumberPool, as_words, statement, text_of
from mxops.ops.program import Count, PackedLayer, PackedOperator, Sizes, as_image

import numpy as np

MAX_BITS = 8
WORD_BITS, WORD_BYTES = 32, 4
UNSIGNED, SIGNED, ODD = "unsigned", "signed", "odd"
CHANNELS_FIRST, CHANNELS_LAST, CODES = "channels_first", "channels_last", "codes"
FORMS = {CHANNELS_FIRST: "planes", CHANNELS_LAST: "pixels", CODES: "bytes"}
"""With the engine's words for them."""


@dataclass(frozen=True)
class Coding:
    """Code c stands for ``levels[c] * step / gain``."""

    bits: int
    kind: str
    step: float = 1.0
    gain: int = 1
    zero: int = 0
    """The code of level 0, for the unsigned kind."""

    def __str__(self) -> str:
        rest = "" if self.step == self.gain == 1 else f", {self.step}, {self.gain}"
        rest = f", {self.step}, {self.gain}, {self.zero}" if self.zero else rest
        return f"({self.bits}, {self.kind}{rest})"

    @property
    def is_odd(self) -> bool:
        return self.kind == ODD

    @property
    def levels(self) -> range:
        count = 2**self.bits
        return {
            UNSIGNED: range(-self.zero, count - self.zero),
            SIGNED: range(-count // 2, count // 2),
            ODD: range(1 - count, count, 2),
        }[self.kind]

    @property
    def largest_level(self) -> int:
        return max(-self.levels[0], self.levels[-1])


def _read_coding(value: Any, of_weights: bool) -> Coding | None:
    if value is None:
        return None
    require(isinstance(value, tuple) and len(value) in ((2,) if of_weights else (2, 4, 5)))
    bits, kind, step, gain, zero = value + (1.0, 1, 0)[len(value) - 2 :]
    kind = str(kind).strip("'")  # As Python prints a word in a tuple.
    require(integer(bits, least=1) <= MAX_BITS and kind in (UNSIGNED, SIGNED, ODD))
    require(of_weights or kind != ODD or bits == 1)
    require(type(step) in (int, float) and 0 < step <= float(np.finfo(np.float32).max))
    require(integer(zero, least=0) < (2**bits if kind == UNSIGNED else 1))
    return Coding(int(bits), kind, float(step), integer(gain, least=1), int(zero))


def _per_axis(value: Literal, least: int) -> Shape:
    extents = integers(value, least)
    require(len(extents) <= 2)
    return extents


_KINDS = f"1 to {MAX_BITS} bits and a kind ({UNSIGNED}, {SIGNED} or {ODD})"
Extents = Annotated[Shape, literal("up to two positive integers", lambda v: _per_axis(v, 1))]
Padding = Annotated[Shape, literal("up to two integers >= 0", lambda v: _per_axis(v, 0))]
Form = Annotated[str, one_of(*FORMS)]
WeightCoding = Annotated[
    Optional[Coding], literal(f"a tuple of {_KINDS}, or None", lambda v: _read_coding(v, True))
]
ValueCoding = Annotated[
    Optional[Coding],
    literal(
        f"a tuple of {_KINDS}, with {ODD} only at 1 bit, and perhaps a step, a gain and "
        f"an {UNSIGNED} one's zero point; or None",
        lambda value: _read_coding(value, False),
    ),
]


def _slide(extent: int, kernel: int, stride: int, dilation: int, pad: int, ceil: bool) -> int:
    room = extent + 2 * pad - (kernel - 1) * dilation - 1
    if extent != UNKNOWN and room < 0:
        raise ValueError(f"an extent of {extent} is too small for a window of {kernel}")
    return UNKNOWN if extent == UNKNOWN else 1 + (-(-room // stride) if ceil else room // stride)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _packed_bytes(rows: int, length: int, coding: Coding) -> int:
    return rows * _round_up(length, WORD_BITS) // 8 * coding.bits


def _dtype(form: str) -> str:
    return "uint8" if form == CODES else "float32"


class _Listing:
    """A program that is being written. Its last step is open for further instructions."""

    def __init__(self) -> None:
        self.numbers = NumberPool()
        self.images: list[Shape] = []
        self._tensors: list[str] = []
        self._steps: list[list[str]] = []

    @property
    def text(self) -> str:
        return text_of([*([tensor] for tensor in self._tensors), *self._steps])

    def begin(self, *words: object) -> None:
        self._steps.append([statement(*words)])

    def then(self, instruction: str, *constants: float) -> None:
        self._steps[-1].append(statement(instruction, *map(self.numbers.constant, constants)))

    def read(self, image: Shape, form: str, coding: Coding | None = None) -> None:
        """Codes become levels."""
        mask = [2**coding.bits - 1] if coding and form == CODES else []
        self.begin("input", len(self.images), image[1], FORMS[form], *mask)
        self.images.append(image)
        if coding and form == CODES:
            self.then("scale", coding.levels.step, coding.levels.start)

    def to_levels(self, coding: Coding) -> None:
        if coding.gain != 1:
            self.then("scale", coding.gain, 0)
        if coding.step != 1:
            self.then("divide", coding.step)

    def store(self, channels: int, coding: Coding | None = None, border: int = 0) -> int:
        tensor = len(self._tensors)
        if coding is None:
            self._tensors.append(statement("floats", channels))
            self.then(f"store {tensor} 0")
            return tensor
        zero = self.numbers.constant(-coding.levels.start)
        kind = (
            ("signs", channels) if coding.is_odd else ("codes", channels, 2**coding.bits - 1, zero)
        )
        self._tensors.append(statement(*kind, border))
        self.then(f"encode {tensor} 0", 1, 0)
        return tensor

    def apply_affine(self, channels: int) -> None:
        """It follows the constants, at a place that `launch` fills in."""
        self._steps[-1].append(f"scale {{gains}} {channels} {self.numbers.constant(0)}")
        self._steps[-1].append(f"scale {self.numbers.constant(1)} {{shifts}} {channels}")

    def finish(self, channels: int, form: str, coding: Coding | None = None) -> None:
        if coding:
            self.to_levels(coding)
        self.begin("output", self.store(channels, coding), FORMS[form])

    def placed(self, filters: int) -> str:
        start, size = len(self.numbers.content), WORD_BYTES * filters
        return self.text.format(gains=start, shifts=start + size, weights=start + 2 * size)

    def launch(
        self, reads: Sequence[str], filters: int = 0, weight_bytes: int = 0, layout: Shape = ()
    ) -> Launch:
        arguments: dict[str, Any] = {
            "text": as_words(self.placed(filters).encode()),
            "shapes": [extent for image in self.images for extent in image],
            "constants": as_words(bytes(self.numbers.content)),
            "affine_bytes": 2 * WORD_BYTES * filters,
            "weight_bytes": weight_bytes,
            "layout": layout,
        }
        return Launch("first_format_program", arguments, reads=reads, dtype="float32")


def _windows(kernel: Shape, stride: Shape, dilate: Shape, pad: Shape) -> str:
    axes = [(1, 1, 1, 0, 0)] * 2 + list(zip(kernel, stride, dilate, pad, pad))
    return statement(*axes[-2], *axes[-1])


class _FirstFormat(PackedOperator):
    format_version = 1


class _Pools(_FirstFormat):
    pool_kernel: Extents = ()
    pool_stride: Extents = ()
    pool_pad: Padding = ()
    pool_ceil: Flag = False

    def _check_pooling(self, ranks: Collection[int]) -> None:
        pooling = self.pool_kernel, self.pool_stride, self.pool_pad
        if set(map(len, pooling)) not in ({rank} for rank in ranks):
            raise ValueError(
                "pool_kernel, pool_stride and pool_pad must have an item for each axis"
            )
        if any(p + (s if self.pool_ceil else 1) > k for k, s, p in zip(*pooling)):
            raise ValueError("a window of the pooling could lie wholly in its padding")

    def _pool(self, extents: Shape) -> Shape:
        windows = zip(extents, self.pool_kernel, self.pool_stride, self.pool_pad)
        return tuple(_slide(extent, k, s, 1, p, self.pool_ceil) for extent, k, s, p in windows)

    def _add_pooling(self, listing: _Listing, channels: int) -> None:
        windows = _windows(self.pool_kernel, self.pool_stride, (1, 1), self.pool_pad)
        listing.begin("maximum", listing.store(channels), windows, int(self.pool_ceil))


class PackedLayerProp(_Pools, op_type="mxops_packed_layer"):
    """A dense layer or convolution, then clipping, max pooling and a quantizer."""

    arguments: tuple[str, ...] = ("data", "weight", "affine")
    weights_at = 1

    channels: Count
    filters: Count
    groups: Count = 1
    kernel: Extents = ()
    stride: Extents = ()
    dilate: Extents = ()
    pad: Padding = ()
    padding_level: Annotated[int, literal("an integer", integer)] = 0
    weight_coding: WeightCoding
    data_form: Form = CHANNELS_FIRST
    data_coding: ValueCoding
    low: Bound = None
    high: Bound = None
    output_form: Form = CHANNELS_FIRST
    output_coding: ValueCoding = None

    def check_parameters(self) -> None:
        if self.channels % self.groups or self.filters % self.groups:
            raise ValueError(f"groups must divide channels and filters, got {self.groups}")
        self._check_windows()
        weights, data = self.weight_coding, self.data_coding
        if data and not weights:
            raise ValueError("float weights need float data, with data_coding=None")
        if self.is_depthwise and not data:
            raise ValueError("a depthwise layer with packed weights needs a data_coding")
        _check_form("data", self.data_form, data)
        _check_form("output", self.output_form, self.output_coding, only_codes=True)
        if self.padding_level and (data is None or self.padding_level not in data.levels):
            raise ValueError(f"padding_level must be 0 or a level, got {self.padding_level}")
        if weights and data and self._fan_in * weights.largest_level * data.largest_level >= 2**31:
            raise ValueError(f"sums of {self._fan_in} such products could exceed 32 bits")
        if self._weight_spec()[0] > MAX_SIZE:
            raise ValueError("the weights would have 2^31 - 1 elements or more")

    def _check_windows(self) -> None:
        rank = len(self.kernel)
        if {len(self.stride), len(self.dilate), len(self.pad)} != {rank}:
            raise ValueError("kernel, stride, dilate and pad must have one length")
        self._check_pooling((0, rank))

    @property
    def _fan_in(self) -> int:
        return self.channels // self.groups * math.prod(self.kernel)

    @property
    def is_depthwise(self) -> bool:
        """Such a layer has a layout of its own."""
        return self.weight_coding is not None and 1 < self.groups == self.channels == self.filters

    def _weight_spec(self) -> tuple[int, str]:
        if self.weight_coding is None:
            return self.filters * self._fan_in, "float32"
        if self.is_depthwise:
            return _packed_bytes(self._fan_in, self.channels, self.weight_coding), "uint8"
        length = _round_up(self.channels // self.groups, WORD_BYTES) * math.prod(self.kernel)
        return _packed_bytes(self.filters, length, self.weight_coding), "uint8"

    def _take_apart(self, data: Shape) -> tuple[Shape, Shape, Shape]:
        """The axes of the batch, and the extents before and after the convolution."""
        rank = len(self.kernel)
        if len(data) != rank + 2 and (rank or not data):
            raise ValueError(f"data must have rank {rank + 2}, got shape {data}")
        is_first = rank and self.data_form == CHANNELS_FIRST
        if data[1 if is_first else -1] not in (self.channels, UNKNOWN):
            raise ValueError(
                f"data must have {self.channels} channels ({self.data_form}), got shape {data}"
            )
        extents = data[2:] if is_first else data[1 : 1 + rank]
        windows = zip(extents, self.kernel, self.stride, self.dilate, self.pad)
        return data[: 1 if rank else -1], extents, tuple(_slide(*w, ceil=False) for w in windows)

    def _result(self, data: Shape | None, form: str, pooled: bool) -> Spec:
        if data is None:
            return Spec(None, _dtype(form))
        batch, _, extents = self._take_apart(data)
        extents = self._pool(extents) if pooled and self.pool_kernel else extents
        inner = (self.filters, *extents) if form == CHANNELS_FIRST else (*extents, self.filters)
        return Spec((*batch, *inner), _dtype(form))

    def infer(self, data: Spec, *others: Spec) -> tuple[Sequence[Spec], Spec]:
        size, dtype = self._weight_spec()
        inputs = [
            Spec(None, _dtype(self.data_form)),
            Spec((size,), dtype),
            Spec((2, self.filters), "float32"),
        ]
        return inputs, self._result(data.shape, self.output_form, pooled=True)

    def _store_residual(self, listing: _Listing, image: Shape) -> int | None:
        return None

    def _listing(self, data: Shape) -> _Listing:
        batch, before, after = self._take_apart(data)
        if math.prod(n + 2 * p for n, p in zip(before, self.pad)) * self.channels > MAX_SIZE:
            raise ValueError(f"{self.op_type}: with its padding, an image would be too large")
        listing, images = _Listing(), math.prod(batch)
        image = as_image((images, self.channels, *before), False)
        listing.read(image, self.data_form, self.data_coding)
        if self.data_coding and self.data_form != CODES:
            listing.to_levels(self.data_coding)
        source = listing.store(self.channels, self.data_coding, self.padding_level)
        residual = self._store_residual(listing, as_image((images, self.filters, *after), False))

        coding, windows = (
            self.weight_coding,
            _windows(self.kernel, self.stride, self.dilate, self.pad),
        )
        levels = (
            (coding.bits, coding.levels.start, coding.levels.step) if coding else (FLOAT_BITS, 0, 1)
        )
        listing.begin("convolve", source, self.filters, self.groups, windows, "{weights}", *levels)
        listing.apply_affine(self.filters)
        if residual is not None:
            listing.then(f"add {residual}", 1)
        low, high = self.low, self.high
        listing.then("clip", -math.inf if low is None else low, math.inf if high is None else high)
        if self.pool_kernel:
            self._add_pooling(listing, self.filters)
        listing.finish(self.filters, self.output_form, self.output_coding)
        return listing

    def layers(self, *shapes: Shape) -> list[PackedLayer]:
        listing = self._listing(shapes[0])
        steps = engine.describe(listing.placed(self.filters), listing.images)
        (layer,) = (step for step in steps if step.weight_count)
        layer.products *= listing.images[0][0] // shapes[0][0]
        batch, _, extents = self._take_apart(shapes[0])
        return [PackedLayer("", (*batch, self.filters, *extents), layer)]

    def forward_kernel(self, data: Tensor, *others: Tensor) -> Launch:
        size, dtype = self._weight_spec()
        bits = self.weight_coding.bits if self.weight_coding else FLOAT_BITS
        layout = (
            self.filters,
            self.groups,
            math.prod(self.kernel),
            self.channels // self.groups,
            bits,
        )
        reads = ["data", *self.arguments[3:], "affine", "weight"]
        listing = self._listing(data.shape)
        return listing.launch(reads, self.filters, size * np.dtype(dtype).itemsize, layout)


class PackedResidualLayerProp(PackedLayerProp, op_type="mxops_packed_residual_layer"):
    """The same, with a fourth input that is added before the clipping."""

    arguments = (*PackedLayerProp.arguments, "residual")

    residual_form: Annotated[str, one_of(CHANNELS_LAST, CODES)] = CHANNELS_LAST
    residual_coding: ValueCoding = None

    def check_parameters(self) -> None:
        super().check_parameters()
        _check_form("residual", self.residual_form, self.residual_coding, only_codes=True)

    def infer(self, data: Spec, *others: Spec) -> tuple[Sequence[Spec], Spec]:
        inputs, output = super().infer(data)
        return [*inputs, self._result(data.shape, self.residual_form, pooled=False)], output

    def _store_residual(self, listing: _Listing, image: Shape) -> int | None:
        listing.read(image, self.residual_form, coding := self.residual_coding)
        if coding:
            listing.then("scale", coding.step, 0)
            listing.then("divide", coding.gain)
        return listing.store(self.filters)


class PackedPoolProp(_Pools, op_type="mxops_packed_pool"):
    """Max pooling of floats that have their channels last."""

    dtypes = ("float32",)

    def check_parameters(self) -> None:
        self._check_pooling((1, 2))

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.pool_kernel) + 2:
            raise ValueError(f"data must have rank {len(self.pool_kernel) + 2}, got shape {shape}")
        return shape[0], *self._pool(shape[1:-1]), shape[-1]

    def forward_kernel(self, data: Tensor) -> Launch:
        images, *extents, channels = data.shape
        listing = _Listing()
        listing.read(as_image((images, channels, *extents), False), CHANNELS_LAST)
        self._add_pooling(listing, channels)
        listing.finish(channels, CHANNELS_LAST)
        return listing.launch(self.arguments)


class PackedEncodeProp(_FirstFormat, op_type="mxops_packed_encode"):
    """The codes of ``data * affine[0] + affine[1]``, with the channels last."""

    arguments = ("data", "affine")

    coding: ValueCoding

    def check_parameters(self) -> None:
        if self.coding is None:
            raise ValueError("coding must not be None")

    def infer(self, data: Spec, affine: Spec) -> tuple[Sequence[Spec], Spec]:
        if data.shape == ():
            raise ValueError("data must have an axis of channels")
        channels = data.shape[-1] if data.shape else UNKNOWN
        return [Spec(None, "float32"), Spec((2, channels), "float32")], Spec(data.shape, "uint8")

    def forward_kernel(self, data: Tensor, affine: Tensor) -> Launch:
        listing, channels = _Listing(), data.shape[-1]
        rows = math.prod(data.shape[:-2])
        listing.read((1, channels, rows, math.prod(data.shape[-2:-1])), CHANNELS_LAST)
        listing.apply_affine(channels)
        listing.finish(channels, CODES, self.coding)
        return listing.launch(self.arguments, channels)


class PackedWeightsProp(_FirstFormat, op_type="mxops_packed_weights"):
    """Float weights from packed ones: their levels, times a scale for each slice of axis 0."""

    arguments = ("weight", "scale")

    coding: WeightCoding
    shape: Sizes

    def check_parameters(self) -> None:
        if self.coding is None or not self.shape or math.prod(self.shape) > MAX_SIZE:
            raise ValueError("it needs a coding, and a shape of 1 to 2^31 - 2 elements")

    def infer(self, weight: Spec, scale: Spec) -> tuple[Sequence[Spec], Spec]:
        assert self.coding is not None
        size = _packed_bytes(1, math.prod(self.shape), self.coding)
        return [Spec((size,), "uint8"), Spec(self.shape[:1], "float32")], Spec(
            self.shape, "float32"
        )

    def forward_kernel(self, weight: Tensor, scale: Tensor) -> Launch:
        assert self.coding is not None
        extents = {"size": math.prod(self.shape), "slice": math.prod(self.shape[1:])}
        levels = {"first": self.coding.levels.start, "spacing": self.coding.levels.step}
        arguments = {**extents, "bits": self.coding.bits, **levels}
        return Launch("first_format_weights", arguments, dtype="float32")


def _check_form(name: str, form: str, coding: Coding | None, only_codes: bool = False) -> None:
    if (form == CODES and coding is None) or (only_codes and form != CODES and coding):
        raise ValueError(f"{name}_coding={coding} does not go with {name}_form={form}")
