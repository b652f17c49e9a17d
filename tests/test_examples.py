"""The examples learn what the README says, and their models run without mxops."""

import re

from mxops import cli

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

import digits_symbolic
import image_sets
import super_resolution as sr
import train_lowbit
from deployments import run_onnx
from processes import ROOT, TESTS, run, succeed

SUPER_RESOLUTION = ROOT / "examples" / "super_resolution.py"


def deploy(prefix, *flags):
    for target in ("builtin", "onnx"):
        out = str(prefix.parent / target)
        assert cli.main(["export", str(prefix), *flags, "--to", target, "--out", out]) == 0


def deployed_outputs(prefix, x, routes=("python",)):
    """The original's output, then those of stock MXNet and ONNX Runtime."""
    symbol, params, folder = f"{prefix}-symbol.json", f"{prefix}-0000.params", prefix.parent
    outputs = [mx.gluon.SymbolBlock.imports(symbol, ["data"], params)(mx.nd.array(x)).asnumpy()]
    np.save(folder / "x.npy", x)
    for route in routes:
        files = (folder / "builtin", params, folder / "x.npy", folder / "y.npy")
        succeed(TESTS / "without_mxops.py", *files, route)
        outputs.append(np.load(folder / "y.npy"))
    return [*outputs, *run_onnx(folder / "onnx", data=x)]


@pytest.mark.slow
def test_the_2_bit_classifier_is_within_3_points_of_float32_and_packs(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["digits_symbolic.py"])
    digits_symbolic.main()
    rows = np.array(re.findall(r"(\S+)% +(\S+) kB", capsys.readouterr().out), float)
    (full, low, packed), (full_size, _, packed_size) = rows.T
    assert packed == pytest.approx(low, abs=0.3)
    assert packed_size < full_size / 10
    assert full > 97
    assert low >= full - 3


@pytest.mark.slow
def test_the_trained_classifier_keeps_its_accuracy_when_exported(tmp_path):
    train_lowbit.main(["--out", str(tmp_path), "--grad-bits", "6"])
    _, test = image_sets.digits()
    deploy(tmp_path / "model", "--input", "data:1,1,24,24")
    outputs = deployed_outputs(tmp_path / "model", test.images, routes=("python", "c"))
    original, *others = (100 * np.mean(y.argmax(axis=1) == test.labels) for y in outputs)
    assert original > 95
    assert others == pytest.approx([original] * 3, abs=0.1)


@pytest.mark.slow
def test_the_upscaler_beats_bicubic_and_keeps_its_psnr_when_exported(tmp_path):
    low_bit = ("--weight-bits", 4, "--act-bits", 4, "--tune", 300)
    printed = succeed(SUPER_RESOLUTION, "--out", tmp_path, *low_bit).stdout
    over_bicubic, over_float = map(float, re.findall(r"^mean.* (\S+)$", printed, re.MULTILINE))
    assert over_bicubic >= 1.0
    assert over_float >= -0.1
    assert not set(sr.TRAINING_PHOTOS) & set(sr.TEST_PHOTOS)
    with Image.open(tmp_path / "side_by_side.png") as picture:
        assert picture.width > 2 * picture.height

    # The photos are of three sizes.
    for name, photos in (("upscaler", ("chelsea", "coins", "page")), ("upscaler_w4a4", ("coins",))):
        deploy(tmp_path / name, "--input", "data:1,1,32,32", "--dynamic-axes", "data:2,3")
        for photo in photos:
            small, large = sr.small_and_large(sr.bundled(photo))
            outputs = deployed_outputs(tmp_path / name, small[None, None])
            original, *others = (sr.psnr(y[0, 0], large) for y in outputs)
            assert others == pytest.approx([original] * 2, abs=0.01)


def test_tiles_join_without_seams(monkeypatch):
    net = sr.Upscaler()
    net.initialize(mx.init.Xavier())
    plane = sr.luma(sr.bundled("camera"))[:45, :70]
    whole = sr.enlarge(net, plane)
    monkeypatch.setattr(sr, "TILE", 16)
    np.testing.assert_allclose(sr.enlarge(net, plane), whole, atol=1e-5)


def test_the_users_own_photos(tmp_path):
    folder = tmp_path / "holiday"
    folder.mkdir()
    sr.bundled("coffee").save(folder / "A.JPG")
    (folder / "Thumbs.db").write_bytes(b"\0" * 99)
    photo = sr.bundled("astronaut").crop((200, 50, 261, 97)).convert("RGBA")
    photo.save(tmp_path / "me.png")
    options = ("--steps", 150, "--out", tmp_path, "--train", folder, "--upscale")
    assert (
        "Thumbs.db: not an image" in succeed(SUPER_RESOLUTION, *options, tmp_path / "me.png").stderr
    )
    with Image.open(tmp_path / "me_x2.png") as large:
        assert (large.size, large.mode) == ((122, 94), "RGBA")
        assert np.abs(np.asarray(large.reduce(2), float) - np.asarray(photo)).mean() < 4

    failed = run(SUPER_RESOLUTION, *options, tmp_path / "typo.png")
    assert failed.returncode == 1
    assert failed.stderr.endswith("typo.png: No such file or directory\n")
