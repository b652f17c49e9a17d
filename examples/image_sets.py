"""Labelled grey images: MNIST-format IDX files, or the digits that scikit-learn ships."""

from __future__ import annotations

import gzip
import math
import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import mxops

import numpy as np
import numpy.typing as npt
from sklearn.datasets import load_digits

UNSIGNED_BYTES = b"\0\0\x08"
GZIP = b"\x1f\x8b"


class DataError(Exception):
    """Names the file and the cause."""


class Split(NamedTuple):
    images: npt.NDArray[np.float32]
    """Of shape (count, 1, height, width), from 0 to 1."""
    labels: npt.NDArray[Any]


def read_idx(path: Path, rank: int) -> npt.NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        if content.startswith(GZIP):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path} is truncated or damaged: {error}") from None
    header = 4 + 4 * rank
    if content[:4] != UNSIGNED_BYTES + bytes([rank]) or len(content) < header:
        raise DataError(f"{path} is not an IDX file of unsigned bytes in {rank} dimensions")
    shape = struct.unpack(f">{rank}I", content[4:header])
    if len(content) - header != math.prod(shape):
        raise DataError(
            f"{path} is truncated or damaged: its shape {shape} takes {math.prod(shape)} bytes, "
            f"but it holds {len(content) - header}"
        )
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)


def _find(folder: Path, parts: str, kind: str) -> Path:
    """Downloads and unpackers spell these names in several ways, and may make a folder of each."""
    pattern = re.compile(rf"((?:[^.].*-)?(?:{parts}))-{kind}[-.]idx[13]-ubyte(\.gz)?", re.I)
    named = [path for path in folder.iterdir() if pattern.fullmatch(path.name)]
    files = [file for path in named for file in (path.iterdir() if path.is_dir() else [path])]
    sets: dict[str, Path] = {}
    for file in sorted(files):
        if match := pattern.fullmatch(file.name):
            sets.setdefault(match[1].lower(), file)
    if not sets:
        name = f"{parts.split('|')[0]}-{kind}-idx{3 if kind == 'images' else 1}-ubyte"
        raise DataError(f"{folder} has no {name} or {name}.gz")
    first, *others = sets.values()
    if others:
        raise DataError(f"{folder} has more than one set: {first.name} and {others[0].name}")
    return first


def _read_split(folder: Path, parts: str) -> Split:
    image_path, label_path = (_find(folder, parts, kind) for kind in ("images", "labels"))
    images, labels = read_idx(image_path, 3), read_idx(label_path, 1)
    if len(images) != len(labels):
        raise DataError(
            f"{image_path} has {len(images)} images, but {label_path} has {len(labels)} labels"
        )
    if not images.size:
        raise DataError(f"{image_path} has no images")
    return Split(images[:, None] / np.float32(255), labels)


def read_folder(folder: Path) -> tuple[Split, Split]:
    """The training and the test set."""
    if not folder.is_dir():
        raise DataError(f"{folder} is not a folder")
    train, test = _read_split(folder, "train"), _read_split(folder, "t10k|test")
    if train.images.shape[2:] != test.images.shape[2:]:
        raise DataError(
            f"{folder} has training images of size {train.images.shape[2:]}, "
            f"but test images of size {test.images.shape[2:]}"
        )
    return train, test


def digits() -> tuple[Split, Split]:
    """Enlarged from 8x8 to 24x24, to suit a net for MNIST. Every fourth is a test image."""
    bundle = load_digits()
    images = mxops.upsample(bundle.images[:, None].astype(np.float32) / 16, 3)
    is_test = np.arange(len(images)) % 4 == 0
    train, test = (Split(images[chosen], bundle.target[chosen]) for chosen in (~is_test, is_test))
    return train, test
