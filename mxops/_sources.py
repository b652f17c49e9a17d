"""The samples that the commands calibrate on: a folder of pictures, or a file of arrays."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mxops._core import UNKNOWN, Array
from mxops._graph import Value
from mxops.pictures import read_picture

import numpy as np
from PIL import Image, ImageOps

PICTURE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
PICTURE_SUFFIXES |= {".pbm", ".pgm", ".ppm", ".pnm", ".avif", ".heic", ".heif", ".jp2"}
SAMPLES_PER_BATCH = 8


@dataclass(frozen=True)
class Source:
    path: Path
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    is_bgr: bool = False


class SourceBatches:
    """Batches, each with an array for every input. They are read as they are needed."""

    def __init__(self, source: Source, inputs: Sequence[Value]) -> None:
        self._inputs, self._columns = inputs, _columns(source, inputs)
        counts = {len(column) for column in self._columns}
        if len(counts) > 1:
            raise ValueError(f"{source.path}: its arrays have {sorted(counts)} samples")
        fixed = max(value.shape[0] for value in inputs)
        self._size = SAMPLES_PER_BATCH if fixed == UNKNOWN else fixed
        self._starts = range(0, min(counts) - max(fixed - 1, 0), self._size)
        if not self._starts:
            raise ValueError(f"{source.path}: {min(counts)} samples are too few for a batch")

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[tuple[Array, ...]]:
        for start in self._starts:
            yield tuple(
                np.array(column[start : start + self._size], value.dtype)
                for column, value in zip(self._columns, self._inputs)
            )


def _columns(source: Source, inputs: Sequence[Value]) -> Sequence[Array | _Pictures]:
    if source.path.is_dir():
        if inputs[1:]:
            raise ValueError("pictures fill one input; for several, give a .npz with their arrays")
        return [_Pictures(source, inputs[0])]
    arrays = _read_arrays(source.path)
    if source.mean or source.std or source.is_bgr:
        raise ValueError("--mean, --std and --bgr are for pictures; arrays are taken as they are")
    names = [value.name for value in inputs]
    if len(arrays) == len(names) == 1:
        arrays = dict(zip(names, arrays.values()))
    if not arrays.keys() >= set(names):
        raise ValueError(
            f"{source.path} needs an array for each of {', '.join(names)}, "
            f"but has {', '.join(arrays) or 'none'}"
        )
    for value in inputs:
        array, wanted = arrays[value.name], value.shape[1:]
        fits = all(extent in (UNKNOWN, found) for extent, found in zip(wanted, array.shape[1:]))
        if not fits or array.ndim != len(value.shape) or array.dtype.kind not in "biuf":
            raise ValueError(
                f"{source.path}: {value.name} needs numbers of shape {value.shapes[0][1:]} for "
                f"each sample along axis 0, but got {array.dtype} of shape {array.shape}"
            )
    return [arrays[name] for name in names]


def _read_arrays(path: Path) -> Mapping[str, Array]:
    try:
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(stored, np.ndarray):
            return {"one without a name": stored}
        with stored:
            return {name: np.asarray(array) for name, array in stored.items()}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise ValueError(
            f"{path} is no folder of pictures, and no whole .npy or .npz file of numbers"
        ) from None


class _Pictures:
    """All in and below a folder, in the order of their paths. Other files are passed over."""

    def __init__(self, source: Source, value: Value) -> None:
        shape = value.shapes[0]
        axis = next((axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)), None)
        if axis is None:
            raise ValueError(f"pictures need an image of 1 or 3 channels, but the input is {shape}")
        if source.std is None:
            raise ValueError(
                "pictures need --std, since a wrong guess would ruin the model: 255 if it takes "
                "values from 0 to 1, 1 for raw pixels, or else its own, with --mean"
            )
        for flag, numbers in (("--mean", source.mean or (0,)), ("--std", source.std)):
            if len(numbers) not in (1, shape[axis]) or not np.isfinite(numbers).all():
                raise ValueError(
                    f"{flag} takes one number, or one for each of the model's channels"
                )
        if min(source.std) <= 0:
            raise ValueError("--std must be positive")
        self._source, self._axis, self._mode = source, axis, "L" if shape[axis] == 1 else "RGB"
        down, across = (2, 3) if axis == 1 else (1, 2)
        self._size = shape[across], shape[down]
        self._is_free = value.shape[down] == value.shape[across] == UNKNOWN
        self._paths = sorted(
            path
            for path in source.path.rglob("*")
            if path.suffix.lower() in PICTURE_SUFFIXES
            and not any(part.startswith(".") for part in path.relative_to(source.path).parts)
            and not path.is_dir()
        )
        if not self._paths:
            raise ValueError(f"{source.path} holds no pictures")

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, places: slice) -> Array:
        pixels = np.stack([np.atleast_3d(self._fitted(path)) for path in self._paths[places]])
        pixels = pixels[..., ::-1] if self._source.is_bgr else pixels
        values = (pixels - np.array(self._source.mean or 0.0)) / np.array(self._source.std)
        return np.moveaxis(values, -1, self._axis)

    def _fitted(self, path: Path) -> Array:
        """Its middle. Where the size is free, the model is for the picture's own scale."""
        picture, (width, height) = read_picture(path).convert(self._mode), self._size
        if self._is_free and picture.width >= width and picture.height >= height:
            left, top = (picture.width - width) // 2, (picture.height - height) // 2
            return np.asarray(picture.crop((left, top, left + width, top + height)))
        return np.asarray(ImageOps.fit(picture, self._size, Image.Resampling.BICUBIC))
