"""Trains a small Gluon net to double a photo's size, with ``mxops.nn.PixelShuffle``.

The net works on luma, as in ESPCN (Shi et al., arXiv 1609.05158). Colour is enlarged bicubically.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import mxops
from mxops.pictures import PictureError, read_picture

import mxnet as mx
import numpy as np
import numpy.typing as npt
import skimage.data
from mxnet import gluon
from PIL import Image, ImageDraw
from tqdm import trange

from options import add_bits, count, positive
from photos import read_folder

Plane = npt.NDArray[np.float32]
"""Luma from -0.5 to 0.5."""

SCALE = 2
PATCH = 20
BATCH = 8
CALIBRATION_BATCHES = 32
TILE = 512
REACH = 4
"""How many pixels the net sees in each direction."""
TRAINING_PHOTOS = ("coffee", "rocket", "brick", "grass", "coins")
TEST_PHOTOS = ("astronaut", "camera", "chelsea")
BICUBIC = Image.Resampling.BICUBIC


class Upscaler(gluon.HybridBlock):
    def __init__(self) -> None:
        super().__init__()
        with self.name_scope():
            self.detail = gluon.nn.HybridSequential()
            self.detail.add(
                gluon.nn.Conv2D(64, 5, padding=2, activation="relu"),
                gluon.nn.Conv2D(32, 3, padding=1, activation="relu"),
                gluon.nn.Conv2D(SCALE**2, 3, padding=1),
            )
            self.shuffle = mxops.nn.PixelShuffle(SCALE)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.shuffle(F.broadcast_add(self.detail(x), x))


def bundled(name: str) -> Image.Image:
    return Image.fromarray(getattr(skimage.data, name)()).convert("RGB")


def luma(photo: Image.Image) -> Plane:
    return np.asarray(photo.convert("RGB").convert("F"), dtype=np.float32) / 255 - np.float32(0.5)


def resized(plane: Plane, factor: float) -> Plane:
    size = (round(plane.shape[1] * factor), round(plane.shape[0] * factor))
    return np.asarray(Image.fromarray(plane).resize(size, BICUBIC))


def small_and_large(photo: Image.Image) -> tuple[Plane, Plane]:
    large = luma(photo)[: photo.height // SCALE * SCALE, : photo.width // SCALE * SCALE]
    return resized(large, 1 / SCALE), large


def random_patches(pairs: list[tuple[Plane, Plane]], random: np.random.Generator) -> list[Any]:
    patches = []
    for index in random.integers(len(pairs), size=BATCH):
        top, left = random.integers(np.subtract(pairs[index][0].shape, PATCH), endpoint=True)
        patches.append(
            [
                plane[None, k * top : k * (top + PATCH), k * left : k * (left + PATCH)]
                for plane, k in zip(pairs[index], (1, SCALE))
            ]
        )
    return [mx.nd.array(np.stack(side)) for side in zip(*patches)]


def train(photos: list[Image.Image], steps: int) -> Upscaler:
    mx.random.seed(0)
    net = Upscaler()
    net.initialize(mx.init.Xavier())
    net.hybridize()
    fit(net, [small_and_large(photo) for photo in photos], steps, 3e-3, np.random.default_rng(0))
    return net


def quantized(
    net: Upscaler, photos: list[Image.Image], weight_bits: int, act_bits: int, steps: int
) -> Upscaler:
    """A low-bit copy, calibrated and then trained for `steps`."""
    pairs, random = [small_and_large(photo) for photo in photos], np.random.default_rng(1)
    batches = (random_patches(pairs, random) for _ in range(CALIBRATION_BATCHES))
    low_bit: Upscaler = mxops.nn.quantize(net, batches, weight_bits, act_bits)
    if steps:
        fit(low_bit, pairs, steps, 1e-3, random)
    return low_bit


def fit(
    net: Upscaler,
    pairs: list[tuple[Plane, Plane]],
    steps: int,
    rate: float,
    random: np.random.Generator,
) -> None:
    schedule = mx.lr_scheduler.CosineScheduler(steps, base_lr=rate)
    options = {"learning_rate": schedule.base_lr, "lr_scheduler": schedule}
    trainer = gluon.Trainer(net.collect_params(), "adam", options)
    with trange(steps, desc="upscaler", unit="batch") as progress:
        for _ in progress:
            small, large = random_patches(pairs, random)
            with mx.autograd.record():
                loss = (net(small) - large).square().mean()
            loss.backward()
            trainer.step(1)
            progress.set_postfix(loss=f"{loss.asscalar():.5f}", refresh=False)


def enlarge(net: Callable[[Any], Any], plane: Plane) -> Plane:
    """In overlapping tiles, so that a photo of any size fits in memory."""
    result = np.empty(np.multiply(plane.shape, SCALE), np.float32)
    for row, column in np.ndindex(*(-(-extent // TILE) for extent in plane.shape)):
        top, left = row * TILE, column * TILE
        up, back = min(top, REACH), min(left, REACH)
        tile = plane[top - up : top + TILE + REACH, left - back : left + TILE + REACH]
        large = net(mx.nd.array(tile[None, None])).asnumpy()[0, 0, SCALE * up :, SCALE * back :]
        target = result[SCALE * top :, SCALE * left :][: SCALE * TILE, : SCALE * TILE]
        target[:] = large[: SCALE * TILE, : SCALE * TILE]
    return result


def psnr(found: Plane, wanted: Plane) -> float:
    """In dB, without the border, as super-resolution papers report it."""
    error = (found.clip(-0.5, 0.5) - wanted)[SCALE:-SCALE, SCALE:-SCALE]
    return float(-10 * np.log10(np.mean(np.square(error, dtype=np.float64))))


def upscale(net: Upscaler, photo: Image.Image) -> Image.Image:
    large = photo.resize((SCALE * photo.width, SCALE * photo.height), BICUBIC)
    pixels = np.array(large, dtype=np.float32)
    # The same change in red, green and blue changes the luma and not the colour.
    pixels[..., :3] += 255 * (enlarge(net, luma(photo)) - luma(large))[..., None]
    return Image.fromarray(np.rint(pixels.clip(0, 255)).astype(np.uint8))


def evaluate(enlarged: Callable[[Plane], Plane]) -> list[float]:
    """The PSNR on each test photo, and their mean."""
    pairs = (small_and_large(bundled(name)) for name in TEST_PHOTOS)
    scores = [psnr(enlarged(small), large) for small, large in pairs]
    return [*scores, float(np.mean(scores))]


def compare(titles: tuple[str, str], baseline: list[float], scores: list[float]) -> None:
    print(f"{'PSNR, dB':10}{titles[0]:>9}{titles[1]:>8}{'gain':>8}")
    for name, before, after in zip((*TEST_PHOTOS, "mean"), baseline, scores):
        print(f"{name:10}{before:9.2f}{after:8.2f}{after - before:+8.2f}")


def side_by_side(net: Upscaler) -> Image.Image:
    original = bundled(TEST_PHOTOS[0]).crop((128, 32, 320, 224))
    small = original.resize((original.width // SCALE, original.height // SCALE), BICUBIC)
    panels = {
        "bicubic": small.resize(original.size, BICUBIC),
        "net": upscale(net, small),
        "original": original,
    }
    side = 2 * original.width
    sheet = Image.new("RGB", (side * len(panels), side + 20), "white")
    for index, (title, panel) in enumerate(panels.items()):
        sheet.paste(panel.resize((side, side), Image.Resampling.NEAREST), (index * side, 20))
        ImageDraw.Draw(sheet).text((index * side + 4, 4), title, fill="black")
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", type=Path, metavar="DIR", help="train on the images in DIR")
    parser.add_argument("--upscale", type=Path, metavar="PHOTO", help="also enlarge this photo")
    parser.add_argument("--steps", type=positive, default=600)
    add_bits(parser, weight=32, act=32)
    parser.add_argument(
        "--tune", type=count, default=0, metavar="STEPS", help="train the low-bit copy further"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), metavar="DIR")
    args = parser.parse_args()
    try:
        photo = read_picture(args.upscale) if args.upscale else None
        own_photos = read_folder(args.train, SCALE * PATCH) if args.train else None
        args.out.mkdir(parents=True, exist_ok=True)
    except (PictureError, OSError) as error:
        sys.exit(f"error: {error}")

    photos = own_photos or [bundled(name) for name in TRAINING_PHOTOS]
    net = train(photos, args.steps)
    scores = evaluate(partial(enlarge, net))
    compare(("bicubic", "net"), evaluate(partial(resized, factor=SCALE)), scores)
    mxops.save(net, args.out / "upscaler")
    if args.tune or min(args.weight_bits, args.act_bits) < 32:
        net = quantized(net, photos, args.weight_bits, args.act_bits, args.tune)
        widths = f"w{args.weight_bits}a{args.act_bits}"
        compare(("float", widths.upper()), scores, evaluate(partial(enlarge, net)))
        mxops.save(net, args.out / f"upscaler_{widths}")
    pictures = {"side_by_side.png": side_by_side(net)}
    if photo is not None:
        pictures[f"{args.upscale.stem}_x{SCALE}.png"] = upscale(net, photo)
    for name, picture in pictures.items():
        picture.save(args.out / name)
        print(f"Wrote {args.out / name}")


if __name__ == "__main__":
    main()
