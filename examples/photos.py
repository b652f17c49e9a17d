"""Reads images as people have them: any mode and depth, rotated by EXIF, among other files."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

WHITE_IS_ZERO, SIGNED, SEPARATE_PLANES = 0, 2, 2
"""Values of TIFF's tags."""


class PhotoError(Exception):
    """Names the file and the cause."""


def read_photo(path: Path) -> Image.Image:
    """Upright, with 8 bits a channel, in RGB or, if it has transparency, RGBA."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with path.open("rb") as file, Image.open(file) as stored:
            tags = dict(stored.tag_v2) if isinstance(stored, TiffImageFile) else {}
            if tags and (kind := _misread_kind(stored, tags)):
                raise ValueError(f"cannot read a TIFF of {kind}; save it as PNG")
            photo = ImageOps.exif_transpose(stored)
            if photo.mode.startswith(("I", "F")):
                photo = _to_eight_bits(photo, tags)
            return photo.convert("RGBA" if photo.has_transparency_data else "RGB")
    except UnidentifiedImageError:
        raise PhotoError(f"{path}: not an image, or in a format that Pillow can't read") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PhotoError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _misread_kind(tiff: Any, tags: dict[int, Any]) -> str | None:
    """What Pillow would decode into another picture, without an error."""
    bits, compressed = max(tags.get(Tag.BitsPerSample, [1])), tiff.info["compression"] != "raw"
    if SIGNED in tags.get(Tag.SampleFormat, []) and bits < 32:
        return "signed values"
    if tags.get(Tag.PlanarConfiguration) == SEPARATE_PLANES and bits == 16 and not compressed:
        return "16 bits in separate planes"
    if tiff.tag_v2.prefix == b"MM" and bits == 32 and compressed:
        return "compressed big-endian 32-bit values"
    return None


def _to_eight_bits(photo: Image.Image, tags: dict[int, Any]) -> Image.Image:
    """Pillow's own conversion would clip at 255 and leave the picture white."""
    values = np.asarray(photo, dtype=np.float64)
    white = 1 if photo.mode == "F" else 2 ** min([16, *tags.get(Tag.BitsPerSample, [])]) - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, not 0 to {white}"
        )
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = white - values
    return Image.fromarray(np.rint(values * 255 / white).astype(np.uint8))


def read_folder(folder: Path, least_size: int, enough: int | None = None) -> list[Image.Image]:
    """All images in and below `folder`. Each file that is of no use gets a line on stderr.

    To save memory, a large one is shrunk as far as leaves its shorter side `enough` pixels.
    """
    if not folder.is_dir():
        raise PhotoError(f"{folder}: no such folder")
    photos = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            photo = read_photo(path)
            if min(photo.size) < least_size:
                raise PhotoError(f"{path}: smaller than {least_size}x{least_size} pixels")
            photos.append(photo.reduce(max(1, min(photo.size) // enough)) if enough else photo)
        except PhotoError as error:
            print(f"Skipping {error}", file=sys.stderr)
    if not photos:
        raise PhotoError(f"{folder}: there are no images to use")
    return photos
