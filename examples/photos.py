"""Reads the photos of a folder, among other files."""

from __future__ import annotations

import sys
from pathlib import Path

from mxops.pictures import PictureError, read_picture

from PIL import Image


def read_folder(folder: Path, least_size: int, enough: int | None = None) -> list[Image.Image]:
    """All images in and below `folder`. Each file that is of no use gets a line on stderr.

    To save memory, a large one is shrunk as far as leaves its shorter side `enough` pixels.
    """
    if not folder.is_dir():
        raise PictureError(f"{folder}: no such folder")
    photos = []
    for path in sorted(path for path in folder.rglob("*") if path.is_file()):
        try:
            photo = read_picture(path)
            if min(photo.size) < least_size:
                raise PictureError(f"{path}: smaller than {least_size}x{least_size} pixels")
            photos.append(photo.reduce(max(1, min(photo.size) // enough)) if enough else photo)
        except PictureError as error:
            print(f"Skipping {error}", file=sys.stderr)
    if not photos:
        raise PictureError(f"{folder}: there are no images to use")
    return photos
