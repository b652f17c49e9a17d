"""The operators of a packed model, for inference on the CPU. docs/packed.md defines them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Optional

from mxops._core import UNKNOWN, Launch, Operator, Shape, Spec, Tensor
from mxops._core.literals import Literal, spell
from mxops._core.parameters import Bound, Flag, integer, integers, literal, one_of, require
from mxops._core.shapes import MAX_SIZE, product

import numpy as np

VERSION = 1
MAX_BITS = 8
WORD_BITS, WORD_BYTES, BLOCK_FILTERS = 32, 4, 32
UNSIGNED, SIGNED, ODD = "unsigned", "signed", "odd"
CHANNELS_FIRST, CHANNELS_LAST, CODES = FORMS = ("channels_first", "channels_last", "codes")
"""In the order of Form in cpp/packed/layer.h."""

SCRATCH_AT_ONCE = 2**20
"""A batch is taken in parts of about so many bytes of scratch, which then stays in the cache."""
STAGING_OVERHEAD = 32
"""Bytes per pixel and group: for a plane that is not full, a sum of codes, or a tile's excess."""
CACHE_LINE = 64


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


def sums_fit(fan_in: int, weights: Coding, data: Coding) -> bool:
    return fan_in * weights.largest_level * data.largest_level < 2**31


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
Count = Annotated[int, literal("a positive integer", lambda value: integer(value, least=1))]
Extents = Annotated[Shape, literal("up to two positive integers", lambda v: _per_axis(v, 1))]
Padding = Annotated[Shape, literal("up to two integers >= 0", lambda v: _per_axis(v, 0))]
Sizes = Annotated[Shape, literal("positive integers", lambda value: integers(value, least=1))]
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


class _Axis(NamedTuple):
    """As in cpp/packed/layer.h."""

    input: int = 1
    output: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    pad: int = 0


def _slide(extent: int, kernel: int, stride: int, dilation: int, pad: int, ceil: bool) -> _Axis:
    room = extent + 2 * pad - (kernel - 1) * dilation - 1
    if extent != UNKNOWN and room < 0:
        raise ValueError(f"an extent of {extent} is too small for a window of {kernel}")
    output = UNKNOWN if extent == UNKNOWN else 1 + (-(-room // stride) if ceil else room // stride)
    return _Axis(extent, output, kernel, stride, dilation, pad)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _packed_bytes(rows: int, length: int, coding: Coding) -> int:
    return rows * _round_up(length, WORD_BITS) // 8 * coding.bits


def _numbers(coding: Coding | None) -> list[int]:
    """As quantizer_of in cpp/packed/packed.cpp reads them."""
    if coding is None:
        return [32, 1, 0, 1]
    return [coding.bits, coding.levels.step, coding.levels.start, coding.gain]


def _dtype(form: str) -> str:
    return "uint8" if form == CODES else "float32"


class _Packed(Operator):
    for_inference_only = True

    version: Annotated[int, literal("an integer", integer)]

    def __init__(self, /, **given: object) -> None:
        # First of all, since another version may have other parameters.
        if (version := spell(given.get("version", VERSION))) != str(VERSION):
            raise ValueError(
                f"{self.op_type}: the weights are in version {version[:20]} of the packed layout, "
                f"and this mxops reads version {VERSION}; upgrade it, or pack the model again"
            )
        super().__init__(**given)


class _Pools(_Packed):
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
        if not pooling_stays_inside(*pooling, self.pool_ceil):
            raise ValueError("a window of the pooling could lie wholly in its padding")

    def _pool(self, extents: Iterable[int]) -> list[_Axis]:
        windows = zip(extents, self.pool_kernel, self.pool_stride, self.pool_pad)
        return [_slide(extent, k, s, 1, p, self.pool_ceil) for extent, k, s, p in windows]


class PackedLayerProp(_Pools, op_type="mxops_packed_layer"):
    """A dense layer or convolution, then clipping, max pooling and a quantizer."""

    arguments: tuple[str, ...] = ("data", "weight", "affine")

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
        if weights and data and not sums_fit(self._fan_in, weights, data):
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
        """Such a layer has a layout and a kernel of its own."""
        return self.weight_coding is not None and 1 < self.groups == self.channels == self.filters

    def _weight_spec(self) -> tuple[int, str]:
        if self.weight_coding is None:
            return self.filters * self._fan_in, "float32"
        if self.is_depthwise:
            return _packed_bytes(self._fan_in, self.channels, self.weight_coding), "uint8"
        length = _round_up(self.channels // self.groups, WORD_BYTES) * math.prod(self.kernel)
        return _packed_bytes(self.filters, length, self.weight_coding), "uint8"

    def _take_apart(self, data: Shape) -> tuple[Shape, list[_Axis], list[_Axis]]:
        """The axes of the batch, and how the convolution and the pooling slide."""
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
        axes = [_slide(*each, ceil=False) for each in windows]
        return data[: 1 if rank else -1], axes, self._pool(axis.output for axis in axes)

    def _result(self, data: Shape | None, form: str, pooled: bool) -> Spec:
        if data is None:
            return Spec(None, _dtype(form))
        batch, axes, pooling = self._take_apart(data)
        extents = [axis.output for axis in (pooling if pooled and pooling else axes)]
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

    def _residual_arguments(self) -> dict[str, Any]:
        return _activations("residual", len(FORMS), None)

    def forward_kernel(self, data: Tensor, *others: Tensor) -> Launch:
        batch, axes, pooling = self._take_apart(data.shape)
        rows, columns = [_Axis(), _Axis(), *axes][-2:]
        pool_rows, pool_columns = [_Axis(), *pooling][-2:] if pooling else ((), ())
        groups = 1 if self.is_depthwise else self.groups
        channels = self.channels // groups
        pixels = math.prod(axis.input + 2 * axis.pad for axis in axes)
        if pixels * self.channels > MAX_SIZE:
            raise ValueError(f"{self.op_type}: with its padding, an image would be too large")
        element = 1 if self.data_coding else WORD_BYTES
        overhead = STAGING_OVERHEAD if self.data_coding else 0
        stored = _round_up(channels, WORD_BYTES) if self.weight_coding else channels
        staged = pixels * groups * (stored * element + overhead)
        unpooled = rows.output * columns.output * self.filters if pooling else 0
        unpooled *= np.dtype(_dtype(self.output_form)).itemsize
        images = product(batch)
        at_once = min(images, max(1, SCRATCH_AT_ONCE // (staged + unpooled)))
        unpooled_at = _round_up(at_once * staged, CACHE_LINE)

        def form(name: str) -> int:
            """A dense layer's channels are both first and last, and last is faster."""
            return FORMS.index(CHANNELS_LAST if name == CHANNELS_FIRST and not axes else name)

        arguments = {
            "images": images,
            "images_at_once": at_once,
            "is_depthwise": self.is_depthwise,
            "groups": groups,
            "channels": channels,
            "filters": self.filters // groups,
            "rows": rows,
            "columns": columns,
            "weights": _numbers(self.weight_coding),
            **_activations("data", form(self.data_form), self.data_coding),
            "padding_level": self.padding_level,
            **self._residual_arguments(),
            "low": -math.inf if self.low is None else self.low,
            "high": math.inf if self.high is None else self.high,
            **_activations("output", form(self.output_form), self.output_coding),
            "pool_rows": pool_rows,
            "pool_columns": pool_columns,
            "unpooled_at": unpooled_at,
        }
        scratch = unpooled_at + at_once * unpooled
        return Launch("packed_layer", arguments, scratch=scratch, dtype="float32")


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

    def _residual_arguments(self) -> dict[str, Any]:
        return _activations("residual", FORMS.index(self.residual_form), self.residual_coding)


class PackedPoolProp(_Pools, op_type="mxops_packed_pool"):
    """Max pooling of floats that have their channels last."""

    dtypes = ("float32",)

    def check_parameters(self) -> None:
        self._check_pooling((1, 2))

    def output_shape(self, shape: Shape) -> Shape:
        if len(shape) != len(self.pool_kernel) + 2:
            raise ValueError(f"data must have rank {len(self.pool_kernel) + 2}, got shape {shape}")
        return shape[0], *(axis.output for axis in self._pool(shape[1:-1])), shape[-1]

    def forward_kernel(self, data: Tensor) -> Launch:
        images, *extents, channels = data.shape
        rows, columns = [_Axis(), *self._pool(extents)][-2:]
        return Launch(
            "packed_pool",
            {"images": images, "channels": channels, "rows": rows, "columns": columns},
        )


class PackedEncodeProp(_Packed, op_type="mxops_packed_encode"):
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
        assert self.coding is not None
        extents = {"pixels": product(data.shape[:-1]), "channels": data.shape[-1]}
        return Launch(
            "packed_encode", {**extents, "levels": _numbers(self.coding), "step": self.coding.step}
        )


class PackedWeightsProp(_Packed, op_type="mxops_packed_weights"):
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
        extents = {"size": math.prod(self.shape), "slice": math.prod(self.shape[1:])}
        arguments: dict[str, Any] = {**extents, "weights": _numbers(self.coding)}
        return Launch("packed_weights", arguments, dtype="float32")


def pooling_stays_inside(kernel: Shape, stride: Shape, pad: Shape, ceil: bool) -> bool:
    """Whether every window holds an element of the image, whatever its size."""
    return all(p + (s if ceil else 1) <= k for k, s, p in zip(kernel, stride, pad))


def _check_form(name: str, form: str, coding: Coding | None, only_codes: bool = False) -> None:
    if (form == CODES and coding is None) or (only_codes and form != CODES and coding):
        raise ValueError(f"{name}_coding={coding} does not go with {name}_form={form}")


def _activations(name: str, form: int, coding: Coding | None) -> dict[str, Any]:
    step = coding.step if coding else 1
    return {f"{name}_form": form, f"{name}_levels": _numbers(coding), f"{name}_step": step}
