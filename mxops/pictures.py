"""Reads pictures as people keep them: of any mode and depth, and rotated by EXIF."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

MOST_PIXELS = 120_000_000
WHITE_IS_ZERO, SIGNED, SEPARATE_PLANES = 0, 2, 2
"""Values of TIFF's tags."""


class PictureError(ValueError):
    """Names the file and the cause."""


def read_picture(path: Path) -> Image.Image:
    """Upright, with 8 bits a channel, in RGB or, if it has transparency, RGBA."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles a rotated one.
        with path.open("rb") as file, _opened(file) as stored:
            tags = dict(stored.tag_v2) if isinstance(stored, TiffImageFile) else {}
            if tags and (kind := _misread_kind(stored, tags)):
                raise ValueError(f"cannot read a TIFF of {kind}; save it as PNG")
            picture = ImageOps.exif_transpose(stored)
            if picture.mode.startswith(("I", "F")):
                picture = _to_eight_bits(picture, tags)
            return picture.convert("RGBA" if picture.has_transparency_data else "RGB")
    except UnidentifiedImageError:
        raise PictureError(f"{path}: not an image, or in a format that Pillow can't read") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise PictureError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def _opened(file: BinaryIO) -> Image.Image:
    with warnings.catch_warnings():  # Our limit takes the place of Pillow's warning.
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        stored = Image.open(file)
    if stored.width * stored.height > MOST_PIXELS:
        raise ValueError(f"{stored.width}x{stored.height} is more than {MOST_PIXELS:,} pixels")
    return stored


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


def _to_eight_bits(picture: Image.Image, tags: dict[int, Any]) -> Image.Image:
    """Pillow's own conversion would clip at 255 and leave the picture white."""
    values = np.asarray(picture, dtype=np.float64)
    white = 1 if picture.mode == "F" else 2 ** min([16, *tags.get(Tag.BitsPerSample, [])]) - 1
    if not 0 <= values.min() <= values.max() <= white:
        raise ValueError(
            f"its values run from {values.min():g} to {values.max():g}, not 0 to {white}"
        )
    if tags.get(Tag.PhotometricInterpretation) == WHITE_IS_ZERO:
        values = white - values
    return Image.fromarray(np.rint(values * 255 / white).astype(np.uint8))
