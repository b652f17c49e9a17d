"""The examples read images as people have them."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from photos import PhotoError, read_folder, read_photo

GREY = np.add.outer(np.arange(41) * 3, np.arange(43) * 2).astype(np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif, quality=98)


def in_mode(mode):
    return lambda path: Image.fromarray(GREY).convert(mode).save(path, quality=98)


WRITERS = {
    "grey.png": in_mode("L"),
    "colour.BMP": in_mode("RGB"),
    "alpha.png": in_mode("RGBA"),
    "grey_alpha.png": in_mode("LA"),
    "palette.gif": in_mode("P"),
    "print.JPEG": in_mode("CMYK"),
    "deep.png": lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path),
    "deep.tif": lambda path: Image.fromarray((GREY.astype(int) * 257).astype(">u2")).save(path),
    "float.tiff": lambda path: Image.fromarray(GREY / np.float32(255)).save(path),
    "rotated.jpg": rotated,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_picture(name, tmp_path):
    WRITERS[name](tmp_path / name)
    photo = read_photo(tmp_path / name)
    assert photo.mode == ("RGBA" if "alpha" in name else "RGB")
    np.testing.assert_allclose(np.asarray(photo)[..., 1], GREY.astype(int), atol=2)


def test_a_folder_with_strays(tmp_path, capsys):
    (tmp_path / "more").mkdir()
    in_mode("L")(tmp_path / "more" / "good.PNG")
    (tmp_path / "cut.png").write_bytes((tmp_path / "more" / "good.PNG").read_bytes()[:60])
    (tmp_path / "notes.txt").write_text("hello")
    Image.new("L", (8, 99)).save(tmp_path / "thin.png")
    assert len(read_folder(tmp_path, 40)) == 1
    cut, notes, thin = capsys.readouterr().err.splitlines()
    assert "cut.png: image file is truncated" in cut
    assert "notes.txt: not an image" in notes
    assert "thin.png: smaller than 40x40" in thin


def test_nothing_to_read(tmp_path):
    with pytest.raises(PhotoError, match="no images to train on"):
        read_folder(tmp_path, 40)
    with pytest.raises(PhotoError, match="missing: no such folder"):
        read_folder(tmp_path / "missing", 40)
