"""The examples read images as people have them."""

from mxops.pictures import PictureError, read_picture

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from photos import read_folder

GREY = np.add.outer(np.arange(41) * 3, np.arange(43) * 2).astype(np.uint8)


def rotated(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(GREY)).save(path, exif=exif, quality=98)


def in_mode(mode):
    return lambda path: Image.fromarray(GREY).convert(mode).save(path, quality=98)


def tiff(values, *tags, **options):
    extra = [(tag, "H", 1, value) for tag, value in tags]
    return lambda path: tifffile.imwrite(path, values, extratags=extra, **options)


def twelve_bits(path):
    """Pillow writes the packed bytes as an 8-bit image, whose tags are then corrected."""
    bits = np.unpackbits(np.rint(GREY * (4095 / 255)).astype(">u2")[..., None].view(np.uint8), -1)
    Image.fromarray(np.packbits(bits[..., 4:].reshape(len(GREY), -1), -1)).save(path)
    with tifffile.TiffFile(path, mode="r+b") as stored:
        stored.pages[0].tags["BitsPerSample"].overwrite(12)
        stored.pages[0].tags["ImageWidth"].overwrite(GREY.shape[1])


DEEP, REAL = GREY * np.uint16(257), GREY / np.float32(255)
PLANES = {"photometric": "rgb", "planarconfig": "separate"}

WRITERS = {
    "grey.png": in_mode("L"),
    "colour.BMP": in_mode("RGB"),
    "alpha.png": in_mode("RGBA"),
    "grey_alpha.png": in_mode("LA"),
    "palette.gif": in_mode("P"),
    "print.JPEG": in_mode("CMYK"),
    "deep.png": lambda path: Image.fromarray(DEEP).save(path),
    "deep.tif": lambda path: Image.fromarray(DEEP.astype(">u2")).save(path),
    "float.tiff": lambda path: Image.fromarray(REAL).save(path),
    "rotated.jpg": rotated,
    "rotated.tif": tiff(np.rot90(GREY), (ExifTags.Base.Orientation, 6)),
    "rotated_deep.tif": tiff(np.rot90(DEEP, -1), (ExifTags.Base.Orientation, 8)),
    "white_is_zero.tif": tiff(~GREY, photometric="miniswhite"),
    "white_is_zero_deep.tif": tiff(~DEEP, photometric="miniswhite"),
    "white_is_zero_float.tif": tiff(1 - REAL, photometric="miniswhite"),
    "twelve_bits.tif": twelve_bits,
    "planes.tif": tiff(np.stack([GREY] * 3), **PLANES),
    "planes_deep_zipped.tif": tiff(np.stack([DEEP] * 3), **PLANES, compression="zlib"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_gives_the_same_picture(name, tmp_path):
    WRITERS[name](tmp_path / name)
    photo = read_picture(tmp_path / name)
    assert photo.mode == ("RGBA" if "alpha" in name else "RGB")
    np.testing.assert_allclose(np.asarray(photo)[..., 1], GREY.astype(int), atol=2)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (tiff((GREY // 2).astype(np.int8)), "signed"),
        (tiff((DEEP // 2).astype(np.int16)), "signed"),
        (tiff(np.stack([DEEP] * 3), **PLANES), "16 bits in separate planes"),
        (tiff(np.ones_like(REAL), byteorder=">", compression="zlib"), "big-endian"),
    ],
)
def test_a_tiff_that_would_come_out_wrong_is_refused(write, words, tmp_path):
    write(tmp_path / "scan.tif")
    with pytest.raises(PictureError, match=f"scan.tif: .*{words}"):
        read_picture(tmp_path / "scan.tif")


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


def test_large_photos_are_shrunk_on_request(tmp_path):
    Image.new("L", (400, 330)).save(tmp_path / "large.png")
    Image.new("L", (60, 50)).save(tmp_path / "small.png")
    assert [photo.size for photo in read_folder(tmp_path, 40, 100)] == [(134, 110), (60, 50)]


def test_nothing_to_read(tmp_path):
    with pytest.raises(PictureError, match="no images to use"):
        read_folder(tmp_path, 40)
    with pytest.raises(PictureError, match="missing: no such folder"):
        read_folder(tmp_path / "missing", 40)
