"""The operators of packed format 1. With no function and no gradient, they need their own table.

The references read the stored bytes as docs/formats.md says, and compute in NumPy's integers.
"""

import itertools
import math
import zlib

import numpy as np

from cases.table import LENGTHS

FIRST, LAST, CODES = "channels_first", "channels_last", "codes"
SIGN = (1, "odd")


def levels_of(codes, coding):
    bits, kind = coding[:2]
    codes = codes.astype(np.int64) % 2**bits - sum(coding[4:])
    return {"unsigned": codes, "signed": codes - 2 ** (bits - 1), "odd": 2 * codes - 2**bits + 1}[
        kind
    ]


def step_and_gain(coding):
    return map(np.float32, coding[2:4] or (1, 1))


def encode(x, coding):
    step, gain = step_and_gain(coding)
    if coding[1] == "odd":
        return (x * gain / step >= 0).astype(np.uint8)
    low, high = levels_of(np.array([0, -1]), coding)
    return (np.rint(np.fmin(np.fmax(x * gain / step, low), high)) - low).astype(np.uint8)


def word_places(filters, words, groups):
    """Where each word of each filter lies."""
    group, number = np.divmod(np.arange(filters)[:, None], filters // groups)
    block = number // 32 * 32
    width = np.minimum(32, filters // groups - block)
    return (group * filters // groups + block) * words + np.arange(words) * width + number - block


def read_codes(stored, filters, length, bits, groups=1):
    words = stored.view("<u4")[word_places(filters, -(-length // 32) * bits, groups)]
    k = np.arange(length)
    bit = k % 4 * 8 + k % 32 // 4
    return sum((words[:, k // 32 * bits + plane] >> bit & 1) << plane for plane in range(bits))


def windows(x, kernel, stride, dilate, pad, fill, ceil=False):
    """For each tap, what it sees of a channels-last array."""
    rooms = [n + 2 * p - (k - 1) * d - 1 for n, k, d, p in zip(x.shape[1:], kernel, dilate, pad)]
    counts = [(math.ceil if ceil else math.floor)(r / s) + 1 for r, s in zip(rooms, stride)]
    if kernel:
        widths = [(0, 0), *((p, p + s) for p, s in zip(pad, stride)), (0, 0)]
        x = np.pad(x, widths, constant_values=fill)
    for tap in np.ndindex(*kernel):
        along = zip(tap, dilate, stride, counts)
        yield x[(slice(None), *(slice(t * d, t * d + n * s, s) for t, d, s, n in along))]


def pooled(x, pool_kernel, pool_stride, pool_pad, pool_ceil=False, **others):
    return np.max(
        list(windows(x, pool_kernel, pool_stride, (1, 1), pool_pad, -np.inf, pool_ceil)), 0
    )


class PackedCase:
    op_type = ""

    def __init__(self, shape, **params):
        self.shape, self.params = shape, {"version": 1, **params}

    def __repr__(self):
        return f"{self.op_type}-{self.shape}-{'-'.join(map(str, self.params.values()))}".replace(
            " ", ""
        )

    def inputs(self):
        return self.draw(np.random.default_rng(zlib.crc32(repr(self).encode())))


def draw_values(random, shape, form):
    """Codes have bits set beyond their own. Floats hit the thresholds."""
    if form == CODES:
        return random.integers(0, 256, shape, np.uint8)
    return (np.round(random.normal(size=shape) * 32) / 16).astype(np.float32)


class Layer(PackedCase):
    """`shape` is that of the data with its channels first. Every stored bit is random."""

    def __init__(self, shape, filters, weights, data, kernel=None, **params):
        kernel = (3,) * (len(shape) - 2) if kernel is None else kernel
        ones = (1,) * len(kernel)
        geometry = {"kernel": kernel, "stride": ones, "dilate": ones, "groups": 1}
        geometry["pad"] = tuple(k // 2 for k in kernel)
        params = {**geometry, "data_form": FIRST, "output_form": FIRST, **params}
        channels = shape[1 if kernel else -1]
        if kernel and params["data_form"] != FIRST:
            shape = (shape[0], *shape[2:], channels)
        codings = {"weight_coding": weights, "data_coding": data}
        super().__init__(shape, channels=channels, filters=filters, **codings, **params)
        self.op_type = f"mxops_packed{'_residual' * ('residual_form' in params)}_layer"

    @property
    def is_packed(self):
        return self.params["weight_coding"] is not None

    @property
    def is_depthwise(self):
        p = self.params
        return self.is_packed and 1 < p["groups"] == p["channels"] == p["filters"]

    @property
    def stored_channels(self):
        channels = self.params["channels"] // self.params["groups"]
        return -(-channels // 4) * 4 if self.is_packed else channels

    def draw(self, random):
        p = self.params
        length = self.stored_channels * math.prod(p["kernel"])
        if self.is_packed:
            size = p["filters"] * -(-length // 32) * 4 * p["weight_coding"][0]
            if self.is_depthwise:
                size = -(-p["filters"] // 32) * math.prod(p["kernel"]) * 4 * p["weight_coding"][0]
            weight = random.integers(0, 256, size, np.uint8)
        else:
            weight = draw_values(random, p["filters"] * length, LAST)
        inputs = [draw_values(random, self.shape, p["data_form"]), weight]
        sums = self.sums(*inputs)
        scale = 1 / (1 + np.abs(sums).mean())
        inputs.append((random.normal(size=(2, p["filters"])) * [[scale], [1]]).astype(np.float32))
        if "residual_form" in p:
            inputs.append(draw_values(random, sums.shape, p["residual_form"]))
        return inputs

    def sums(self, x, stored):
        p = self.params
        filters, groups, taps = p["filters"], p["groups"], math.prod(p["kernel"])
        length = self.stored_channels * taps
        if p["kernel"] and p["data_form"] == FIRST:
            x = np.moveaxis(x, 1, -1)
        if coding := p["data_coding"]:
            x = levels_of(x if p["data_form"] == CODES else encode(x, coding), coding)
        if self.is_packed:
            bits = p["weight_coding"][0]
            if self.is_depthwise:
                rows = read_codes(stored, -(-filters // 32) * taps, 32, bits)
                codes = rows.reshape(-1, taps, 32).swapaxes(1, 2).reshape(-1, taps)[:filters]
            else:
                codes = read_codes(stored, filters, length, bits, groups)
            w = levels_of(codes, p["weight_coding"])
        else:
            w = stored[word_places(filters, length, groups)]
        w = w.reshape(groups, filters // groups, taps, -1)[..., : p["channels"] // groups]
        geometry = (p[key] for key in ("kernel", "stride", "dilate", "pad"))
        seen = np.stack(list(windows(x.astype(float), *geometry, p.get("padding_level", 0))), -2)
        rows = seen.reshape(-1, taps, groups, w.shape[-1]).transpose(2, 0, 1, 3)
        # float64 holds these sums exactly.
        sums = rows.reshape(groups, rows.shape[1], -1) @ w.reshape(*w.shape[:2], -1).swapaxes(1, 2)
        return sums.swapaxes(0, 1).reshape(*seen.shape[:-2], filters)

    def forward(self, x, stored, affine, residual=None):
        p = self.params
        y = self.sums(x, stored).astype(np.float32) * affine[0] + affine[1]
        if p.get("residual_form") == CODES:
            step, gain = step_and_gain(p["residual_coding"])
            residual = levels_of(residual, p["residual_coding"]).astype(np.float32) * step / gain
        y = (y if residual is None else y + residual).clip(
            p.get("low", -np.inf), p.get("high", np.inf)
        )
        y = pooled(y, **p) if "pool_kernel" in p else y
        if p["output_form"] == CODES:
            return encode(y, p["output_coding"])
        return np.moveaxis(y, -1, 1) if p["kernel"] and p["output_form"] == FIRST else y


class Pool(PackedCase):
    op_type = "mxops_packed_pool"

    def draw(self, random):
        return [draw_values(random, self.shape, LAST)]

    def forward(self, x):
        return pooled(x, **self.params)


class Encode(PackedCase):
    op_type = "mxops_packed_encode"

    def draw(self, random):
        return [draw_values(random, shape, LAST) for shape in (self.shape, (2, self.shape[-1]))]

    def forward(self, x, affine):
        return encode(x * affine[0] + affine[1], self.params["coding"])


class Weights(PackedCase):
    op_type = "mxops_packed_weights"

    def __init__(self, shape, coding):
        super().__init__(shape, coding=coding)
        self.params["shape"] = shape
        self.rows = -(-math.prod(shape) // 32)

    def draw(self, random):
        stored = random.integers(0, 256, self.rows * 4 * self.params["coding"][0], np.uint8)
        return [stored, draw_values(random, self.shape[0], LAST)]

    def forward(self, stored, scale):
        coding = self.params["coding"]
        codes = read_codes(stored, self.rows, 32, coding[0]).ravel()[: math.prod(self.shape)]
        return (levels_of(codes, coding).reshape(self.shape).T.astype(np.float32) * scale).T


def unsigned(bits):
    return bits, "unsigned", 1.0, 2**bits - 1


def signed(bits):
    return bits, "signed", 2.0 ** (2 - bits), 1


def lopsided(bits):
    return bits, "unsigned", 2.0 ** (2 - bits), 1, 2**bits // 3 or 1


WEIGHT_CODINGS = list(itertools.product(range(1, 9), ("unsigned", "signed", "odd")))
DATA_CODINGS = [
    SIGN,
    *(kind(bits) for bits in range(1, 9) for kind in (unsigned, signed, lopsided)),
]
PRODUCTS = [
    (SIGN, SIGN),
    ((2, "signed"), signed(2)),
    ((4, "odd"), unsigned(4)),
    ((8, "odd"), signed(8)),
    ((5, "odd"), None),
    (None, None),
]
"""One pair of codings for each way in which the kernels multiply."""


def pooling(kernel, stride, pad, **more):
    return {"pool_kernel": kernel, "pool_stride": stride, "pool_pad": pad, **more}


def _geometries(w, x):
    codes = CODES if x else LAST
    to_codes = {"output_form": CODES, "output_coding": unsigned(3)} if x else {}
    yield Layer((2, 32, 5, 19), 40, w, x)
    yield Layer((2, 64, 6, 5), 33, w, x, data_form=LAST, output_form=LAST, low=0, high=1.5)
    yield Layer((1, 64, 9, 8), 34, w, x, (2, 3), stride=(2, 3), dilate=(3, 1), pad=(4, 0), groups=2)
    yield Layer((3, 21, 4, 4), 6, w, x, groups=3, data_form=codes, **to_codes)
    yield Layer((1, 5, 6, 7), 10, w, x, groups=5, data_form=LAST)
    if x or not w:
        yield Layer((1, 2, 1, 1), 2, w, x, (1, 1), groups=2, data_form=LAST)
        yield Layer((2, 70, 5, 19), 70, w, x, stride=(2, 1), dilate=(1, 2), groups=70, **to_codes)
        yield Layer((1, 130, 4, 6), 130, w, x, (7, 5), groups=130, data_form=codes)
    yield Layer(
        (2, 66, 7, 7), 8, w, x, (1, 1), stride=(2, 2), pad=(1, 0), groups=2, data_form=codes
    )
    yield Layer((2, 45, 5, 6), 8, w, x, (1, 1), stride=(3, 2))
    yield Layer((1, 32, 1, 1), 3, w, x, (5, 5))
    yield Layer((2, 32, 21), 17, w, x, (4,), stride=(2,), **pooling((3,), (2,), (1,)))
    yield Layer((3, 2, 77), 10, w, x, ())
    yield Layer((1, 5500), 35, w, x, (), data_form=codes)
    yield Layer((1, 608, 3, 3), 16, w, x, residual_form=LAST, low=0, **to_codes)
    yield Layer((2, 32, 4, 5), 20, w, x, residual_form=CODES, residual_coding=unsigned(2))
    yield Layer(
        (2, 3, 11, 12), 70, w, x, **pooling((3, 2), (2, 2), (1, 0), pool_ceil=True), **to_codes
    )
    yield Layer((2, 4, 8, 8), 19, w, x, output_form=LAST, **pooling((2, 2), (2, 2), (0, 0)))
    if x:
        yield Layer(
            (2, 32, 3, 4), 9, w, x, padding_level=1, residual_form=CODES, residual_coding=SIGN
        )
        yield Layer((2, 7, 3, 4), 9, w, x, padding_level=1, output_form=CODES, output_coding=SIGN)


CASES = [
    *(case for product in PRODUCTS for case in _geometries(*product)),
    Layer(
        (2, 32, 5, 6), 9, (4, "signed"), lopsided(4), output_form=CODES, output_coding=lopsided(3)
    ),
    Layer((2, 20, 5, 6), 20, (8, "signed"), lopsided(8), groups=20),
    Pool((2, 9, 21), **pooling((3,), (2,), (1,))),
    Pool((2, 7, 8, 5), **pooling((3, 2), (2, 2), (1, 0), pool_ceil=True)),
    *(Encode((2, 3, 21), coding=coding) for coding in (SIGN, unsigned(8), signed(3), lopsided(5))),
    *(Weights((7, 3, 5, 11), coding) for coding in WEIGHT_CODINGS),
]
EVERY_CODING = [
    Layer((1, 32, 3, 3), 5, w, x) for w in WEIGHT_CODINGS for x in [*DATA_CODINGS, None]
]
AROUND_THE_VECTOR_WIDTH = [
    case
    for n in LENGTHS
    for case in (
        Pool((1, 3, n), **pooling((2,), (1,), (0,))),
        Encode((2, n), coding=signed(4)),
        Weights((3, n), (3, "odd")),
        *(Layer((1, n, 2, n), n, w, x, (1, 1)) for w, x in PRODUCTS),
        Layer((1, n, 2, n), n, (3, "signed"), SIGN, groups=n),
        *(Layer((1, n, 3), n, w, x, data_form=LAST, output_form=LAST) for w, x in PRODUCTS),
    )
]
LARGE = [
    *(Layer((2, 32, 23, 25), 48, w, x) for w, x in PRODUCTS),
    *(Layer((1, 192, 4, 4), 192, w, x, data_form=LAST) for w, x in PRODUCTS),
    Layer((3, 4, 70, 80), 20, *PRODUCTS[2], residual_form=LAST, **pooling((2, 2), (2, 2), (0, 0))),
    Layer((2, 40, 30, 30), 40, *PRODUCTS[3], groups=40, padding_level=1),
    Pool((2, 31, 30, 20), **pooling((3, 3), (2, 2), (1, 1))),
    Encode((700, 50), coding=unsigned(2)),
    Weights((301, 130), (5, "signed")),
]
"""Cases that take several threads, runs of pixels, and parts of the batch."""
