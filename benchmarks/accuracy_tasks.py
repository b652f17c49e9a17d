"""Trained models, each with the samples that it is calibrated and tested on, and its scores."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mxops
from mxops._core import Array
from mxops.pictures import read_picture

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image
from skimage import data

sys.path.append(str(Path(__file__).parent.parent / "examples"))

import quantize_resnet as resnet

CLASSES, CALIBRATION_PHOTOS, CALIBRATION_CROPS = 1000, 64, 16
SMALL, LARGE, BORDER = 48, 96, 4
"""The sides of the inputs to calibrate and to test on, and of the output that is not scored."""
TEST_PHOTOS = ("astronaut", "camera", "chelsea", "coffee")
NOISE = 25 / 255
FACE, FACE_SIZE = (226, 120), 112
"""The middle of the astronaut's face."""
BICUBIC = Image.Resampling.BICUBIC


@dataclass
class Task:
    name: str
    net: Any
    calibration: Array
    test: Array
    widths: Sequence[tuple[int, int]]
    scores: dict[str, Callable[[Array, Array], float]]
    """From a model's outputs, and the float net's."""


def tasks(models: Path, folder: Path) -> Iterator[Task]:
    photos = sorted(path for path in folder.iterdir() if path.suffix.lower() in (".jpg", ".jpeg"))
    if len(photos) != CLASSES:
        sys.exit(f"{folder} must hold a JPEG for each of ImageNet's classes, but has {len(photos)}")
    order = np.random.default_rng(0).permutation(CLASSES)
    yield _classifier(photos, *np.split(order, [CALIBRATION_PHOTOS]))
    chosen = [read_picture(photos[index]) for index in order[:CALIBRATION_CROPS]]
    yield _restorer(models / "LapSRN_2x", chosen, _luma, 2, [(8, 8), (4, 8), (4, 6), (4, 4)])
    yield _restorer(models / "DnCNN-S-25", chosen, _luma, 1, [(8, 8), (4, 8)])
    yield _restorer(models / "CARN_2x", chosen, _rgb, 2, [(8, 8), (4, 8)])
    known, others = np.split(_faces(2 * CALIBRATION_PHOTOS), 2)
    net = mxops.load(models / "mobilefacenet")
    yield Task("MobileFaceNet", net, known, others, [(8, 8)], {"cosine to float": _cosine})


def _middle(photo: Image.Image, side: int) -> Image.Image:
    left, top = (photo.width - side) // 2, (photo.height - side) // 2
    return photo.convert("RGB").crop((left, top, left + side, top + side))


def _rgb(photo: Image.Image) -> Array:
    return np.asarray(photo, np.float32).transpose(2, 0, 1) / 255


def _luma(photo: Image.Image) -> Array:
    return np.asarray((16 + np.tensordot([[65.481, 128.553, 24.966]], _rgb(photo), 1)) / 255)


def _classifier(photos: Sequence[Path], calibration: Array, labels: Array) -> Task:
    def inputs(indices: Array) -> Array:
        images = []
        for photo in (read_picture(photos[index]) for index in indices):
            width, height = (round(side * 256 / min(photo.size)) for side in photo.size)
            pixels = _rgb(_middle(photo.resize((width, height), BICUBIC), resnet.SIZE))
            images.append(((pixels.T - resnet.MEAN) / resnet.DEVIATION).T.astype(np.float32))
        return np.stack(images)

    def top_1(outputs: Array, wanted: Array = labels) -> float:
        return 100 * float(np.mean(outputs.argmax(1) == wanted))

    net = resnet.load_resnet(Path(hf_hub_download(resnet.REPOSITORY, "model.safetensors")))
    scores: dict[str, Callable[[Array, Array], float]] = {
        "the same class as float, %": lambda found, exact: top_1(found, exact.argmax(1)),
        "top-1, points lost": lambda found, exact: top_1(exact) - top_1(found),
    }
    widths = [(8, 8), (4, 6), (4, 4)]
    return Task("ResNet-18", net, inputs(calibration), inputs(labels), widths, scores)


def _restorer(
    prefix: Path,
    photos: Sequence[Image.Image],
    channels: Callable[[Image.Image], Array],
    scale: int,
    widths: Sequence[tuple[int, int]],
) -> Task:
    """It enlarges by `scale`, or at 1 removes noise."""
    random = np.random.default_rng(0)

    def spoiled(photos: Sequence[Image.Image], side: int) -> Array:
        crops = (_middle(photo, scale * side).resize((side, side), BICUBIC) for photo in photos)
        values = np.stack(list(map(channels, crops)))
        return np.asarray(values + (scale == 1) * random.normal(0, NOISE, values.shape), np.float32)

    test = [Image.fromarray(getattr(data, name)()) for name in TEST_PHOTOS]
    psnr = partial(_psnr, np.stack([channels(_middle(photo, scale * LARGE)) for photo in test]))
    name, inputs = prefix.name.replace("-", "_").partition("_")[0], spoiled(photos, SMALL)
    scores = {"dB lost": lambda found, exact: psnr(exact) - psnr(found)}
    return Task(name, mxops.load(prefix), inputs, spoiled(test, LARGE), widths, scores)


def _psnr(truth: Array, found: Array) -> float:
    errors = (found.clip(0, 1) - truth)[..., BORDER:-BORDER, BORDER:-BORDER]
    return float(np.mean(-10 * np.log10(np.square(errors).mean(axis=(1, 2, 3)))))


def _faces(count: int) -> Array:
    """Moved, scaled, turned, mirrored and dimmed at random."""
    random, photo, faces = np.random.default_rng(0), Image.fromarray(data.astronaut()), []
    for _ in range(count):
        (x, y), half = FACE + random.uniform(-10, 10, 2), random.uniform(48, 72)
        turned = photo.rotate(random.uniform(-15, 15), BICUBIC, center=FACE)
        face = turned.resize(
            (FACE_SIZE, FACE_SIZE), BICUBIC, (x - half, y - half, x + half, y + half)
        )
        faces.append(_rgb(face)[..., :: random.choice((-1, 1))] * random.uniform(180, 255))
    return np.array(faces, np.float32)


def _cosine(found: Array, exact: Array) -> float:
    lengths = np.linalg.norm(found, axis=1) * np.linalg.norm(exact, axis=1)
    return float(np.mean((found * exact).sum(1) / lengths))
