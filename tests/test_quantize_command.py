"""`mxops quantize`, from checkpoints and samples as people keep them."""

import re

import mxops
from mxops import _quantizing, cli, pictures

import mxnet as mx
import numpy as np
import pytest
from PIL import Image

from deployments import run_onnx
from random_graphs import random_parameters, unfused

S = mx.sym
RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (24, 8, 10, 3), np.uint8)
X = np.float32(PIXELS.transpose(0, 3, 1, 2) / 255)
NORMALIZED = ["--data", "photos", "--std", "255"]


def classifier(x):
    for name in "ab":
        x = S.relu(S.Convolution(x, kernel=(3, 3), num_filter=16, name=name))
    return S.FullyConnected(S.Pooling(x, kernel=(1, 1), global_pool=True), num_hidden=5)


def store(graph, **shapes):
    params = random_parameters(graph, **shapes)
    mx.model.save_checkpoint("net", 0, S.SoftmaxOutput(graph), params, {})
    return params


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(mxops._verify.costs, "TIMING_SECONDS", 0)
    (tmp_path / "photos").mkdir()
    for number, pixels in enumerate(PIXELS):
        Image.fromarray(pixels).save(tmp_path / "photos" / f"{number:02}.png")
    store(classifier(S.var("data")), data=X.shape)
    return tmp_path


def command(*flags, inputs=("data:1,3,8,10",)):
    shapes = [f"--input={each}" for each in inputs]
    return cli.main(["quantize", "net", *shapes, "--out", "small", *flags])


@pytest.fixture
def samples_of(monkeypatch):
    """Runs the command as far as `quantize`, and gives what that gets, an array for each input."""

    def keep(net, data, *bits, **options):
        raise StopIteration([np.concatenate(column) for column in zip(*data)])

    def run(*flags, **options):
        with pytest.raises(StopIteration) as stop:
            command(*flags, **options)
        return stop.value.value

    monkeypatch.setattr(_quantizing, "quantize", keep)
    return run


@pytest.mark.parametrize("target", ["packed", "onnx", "simulated"])
def test_the_result_is_close_to_float(target, capsys):
    assert command(*NORMALIZED, "--bits", "w6a8", "--to", target) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Wrote small.*\nCloseness.*\nSize: .*\nTime: .*\n$", printed)
    assert ("Verified" in printed) == (target != "simulated")
    assert ("(W6A8)" in printed) == (target == "packed")
    graph = classifier(S.var("data"))
    (wanted,) = unfused(S.softmax(graph), data=X, **random_parameters(graph, data=X.shape))
    if target == "onnx":
        (found,) = run_onnx("small", data=X)
    else:
        found = mxops.load("small")(mx.nd.array(X)).asnumpy()
    assert 0 < np.abs(found - wanted).max() < 0.02


def test_pictures_are_normalized_in_the_models_order_of_channels(samples_of):
    (found,) = samples_of("--data=photos", "--bgr", "--mean=100,110,120", "--std=50,60,70")
    wanted = (PIXELS[..., ::-1] - [100, 110, 120]) / [50, 60, 70]
    np.testing.assert_allclose(found, wanted.transpose(0, 3, 1, 2), rtol=1e-6)


def test_pictures_of_any_kind_among_other_files(samples_of, folder):
    mixed, grey = folder / "mixed", PIXELS[0, ..., 0]
    (mixed / "inner.png").mkdir(parents=True)
    Image.fromarray(grey).save(mixed / "a.PNG")
    Image.fromarray(grey).convert("LA").save(mixed / "b.png")
    Image.fromarray(grey * np.uint16(257)).save(mixed / "inner.png" / "c.Tiff")
    Image.new("RGBA", (301, 17), (9, 9, 9, 128)).save(mixed / "z.png")
    for stray in ("Thumbs.db", "labels.csv", "._a.PNG", ".DS_Store"):
        (mixed / stray).write_text("no picture")
    (found,) = samples_of("--data=mixed", "--std=1")
    wanted = np.stack([grey, grey, grey, np.full_like(grey, 9)])
    np.testing.assert_array_equal(found, np.stack([wanted] * 3, axis=1))


def test_a_free_size_is_only_cropped(samples_of):
    (found,) = samples_of(*NORMALIZED, "--dynamic-axes=data:2,3", inputs=["data:1,3,6,6"])
    np.testing.assert_allclose(found, X[..., 1:7, 2:8], rtol=1e-6)


def test_grey_with_the_channels_last(samples_of):
    store(classifier(S.var("data").transpose((0, 3, 1, 2))), data=(1, 8, 10, 1))
    (found,) = samples_of("--data=photos", "--std=1", inputs=["data:1,8,10,1"])
    np.testing.assert_allclose(found[..., 0], PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


def test_arrays_go_to_the_inputs_of_their_names(samples_of):
    np.save("bytes.npy", PIXELS.transpose(0, 3, 1, 2))
    (found,) = samples_of("--data=bytes.npy")
    np.testing.assert_array_equal(found, np.rint(X * 255))
    assert found.dtype == np.float32
    store(classifier(S.var("rgb") - S.var("depth")), rgb=X.shape, depth=X.shape)
    np.savez_compressed("both.npz", labels=np.arange(3), depth=-X, rgb=X)
    found = samples_of("--data=both.npz", inputs=["depth:1,3,8,10", "rgb:1,3,8,10"])
    np.testing.assert_array_equal(found, [X, -X])


def test_a_graph_that_fixes_its_batch_size():
    store(classifier(S.var("data").reshape((2, 3, 8, 10))), data=(2, 3, 8, 10))
    np.save("odd.npy", X[:23])
    assert command("--data=odd.npy", inputs=["data:2,3,8,10"]) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--data photos", "pictures need --std"),
        ("--data photos --std 0", "must be positive"),
        ("--data photos --std 1 --mean 1,2", "--mean takes one number, or one for each"),
        ("--data broken --std 1", r"broken/cut\.png: "),
        ("--data huge --std 1", r"huge/a\.png: 20x20 is more than 300 pixels"),
        ("--data empty --std 1", "empty holds no pictures"),
        ("--data nowhere --std 1", "nowhere: No such file"),
        ("--data photos/00.png --std 1", "00.png is no folder of pictures"),
        ("--data objects.npy", "objects.npy is no folder .* of numbers"),
        ("--data last.npy", r"data needs numbers of shape \(3, 8, 10\) .* \(24, 8, 10, 3\)"),
        ("--data last.npy --std 1", "are for pictures"),
        ("--data none.npy", "0 samples are too few"),
        ("--data two.npz", "needs an array for each of data, but has a, b"),
        ("--data photos --std 1 --out net", "would overwrite the input"),
        ("--data photos --std 1 --out photos", "is a folder"),
        ("--data photos --std 1 --out nowhere/small", "nowhere.*No such file"),
        ("--data photos --std 1 --to onnx --out last.npy", "no export wrote it"),
        ("--data photos --std 1 --bits W0A8", "from 1 to 16"),
    ],
)
def test_what_is_refused(flags, words, folder, capsys, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_PIXELS", 300)
    for name in ("broken", "huge", "empty"):
        (folder / name).mkdir()
    (folder / "broken" / "cut.png").write_bytes((folder / "photos" / "00.png").read_bytes()[:99])
    Image.new("L", (20, 20)).save("huge/a.png")
    for name, array in {"objects": np.array([{}]), "last": PIXELS, "none": X[:0]}.items():
        np.save(name, array)
    np.savez("two", a=X, b=X)
    before = set(folder.rglob("*"))
    assert command(*flags.split()) == 1
    assert re.search(f"mxops quantize: .*{words}", capsys.readouterr().err)
    assert set(folder.rglob("*")) == before
