"""examples/train_lowbit.py: its data, its checkpoints, and training on a parameter server."""

import gzip
import json
import os
import re
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack

import mxnet as mx
import numpy as np
import pytest

import image_sets
import train_lowbit
from checkpoints import Checkpoint
from models import operators
from processes import ROOT, TESTS, environment

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 16, 17), np.uint8)
LABELS = np.arange(12, dtype=np.uint8) % 3
TRAIN_IMAGES, TRAIN_LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "data"
    folder.mkdir()
    (folder / TRAIN_IMAGES).write_bytes(idx(IMAGES))
    (folder / TRAIN_LABELS).write_bytes(idx(LABELS))
    (folder / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[:5])))
    (folder / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS[:5]))
    return folder


def train(out, *options):
    train_lowbit.main([str(each) for each in ("--out", out, *options)])


def stored(out):
    with np.load(out / "checkpoint.npz") as arrays:
        return dict(arrays)


def test_idx_files_gzipped_or_not(data, tmp_path):
    training, test = image_sets.read_folder(data)
    np.testing.assert_allclose(training.images[:, 0] * 255, IMAGES, atol=1e-4)
    assert test.labels.tolist() == [0, 1, 2, 0, 1]
    train(tmp_path / "out", "--data", data, "--batch-size", 4)
    names = {"checkpoint.npz", "curves.png", "model-symbol.json", "model-0000.params"}
    assert {path.name for path in (tmp_path / "out").iterdir()} == names


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (TRAIN_IMAGES, idx(IMAGES)[:-1], "train-images.* is truncated.* takes 3264 bytes, .* 3263"),
        (TRAIN_IMAGES, gzip.compress(idx(IMAGES))[:-20], "train-images.* is truncated"),
        (TRAIN_IMAGES, idx(LABELS), "train-images.* is not an IDX file .* in 3 dimensions"),
        (TRAIN_IMAGES, b"<html>Not found</html>", "train-images.* is not an IDX file"),
        (
            TRAIN_IMAGES,
            idx(IMAGES[:, :, :16]),
            r"size \(16, 16\), but test images of size \(16, 17\)",
        ),
        (TRAIN_LABELS, idx(LABELS[:9]), "has 12 images, but .*train-labels.* has 9 labels"),
        (TRAIN_LABELS, None, "has no train-labels-idx1-ubyte"),
    ],
    ids=["cut", "cut gzip", "swapped", "web page", "sizes", "counts", "missing"],
)
def test_bad_data(name, content, words, data, tmp_path):
    (data / name).unlink()
    if content:
        (data / name).write_bytes(content)
    with pytest.raises(SystemExit, match=words):
        train(tmp_path, "--data", data)


def test_a_run_that_dies_while_saving_resumes_to_the_same_weights(tmp_path, monkeypatch):
    options = ("--epochs", 3, "--grad-bits", 6)
    train(tmp_path / "whole", *options)

    saves = []

    def die_in_the_second_save(descriptor):
        saves.append(descriptor)
        if len(saves) == 2:
            os.ftruncate(descriptor, 100)
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", die_in_the_second_save)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", *options)
    assert len(Checkpoint.load(tmp_path / "broken" / "checkpoint.npz", {}).history) == 1
    train(tmp_path / "broken", *options, "--resume")
    np.testing.assert_equal(stored(tmp_path / "broken"), stored(tmp_path / "whole"))


def test_resuming_from_the_wrong_thing(tmp_path):
    with pytest.raises(SystemExit, match=r"cannot resume from .*checkpoint\.npz"):
        train(tmp_path, "--resume")
    train(tmp_path, "--epochs", 1)
    with pytest.raises(SystemExit, match="was trained with weight_bits 2, not 1"):
        train(tmp_path, "--resume", "--weight-bits", 1)
    path = tmp_path / "checkpoint.npz"
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(SystemExit, match="cannot resume from"):
        train(tmp_path, "--resume")


@pytest.mark.parametrize(
    ("option", "value", "words"),
    [
        ("--seed", -1, "must be from 0 to 2147483647"),
        ("--seed", 2**31, "must be from 0 to 2147483647"),
        ("--lr", -0.1, "must be finite and not negative"),
        ("--lr", "nan", "must be finite and not negative"),
    ],
)
def test_a_number_out_of_range(option, value, words, tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, "--epochs", 1, option, value)
    assert capsys.readouterr().err.endswith(f"error: argument {option}: {words}\n")


def test_quantizing_a_float_run(tmp_path, capsys):
    def accuracies(out, *options):
        train(tmp_path / out, *options)
        return [float(each) for each in re.findall(r"accuracy (.*)%", capsys.readouterr().out)]

    *_, in_float = accuracies("float", "--weight-bits", 32, "--act-bits", 32, "--epochs", 5)
    start = ("--quantize", tmp_path / "float")
    (untrained,) = accuracies("w4a4", *start, "--weight-bits", 4, "--act-bits", 4, "--epochs", 0)
    assert untrained >= in_float - 1 > 90
    assert (tmp_path / "w4a4" / "model-symbol.json").read_text().count("mxops_fake_quantize") == 8
    *_, trained = accuracies("w2a2", *start, "--epochs", 2)
    assert trained >= in_float - 1
    assert accuracies("w2a2", *start, "--epochs", 3, "--resume", "--inline")[0] == trained

    with pytest.raises(SystemExit, match=r"was trained with --quantize .*float, not None"):
        train(tmp_path / "w2a2", "--resume")
    with pytest.raises(SystemExit, match="was trained with weight_bits 2, not 32"):
        train(tmp_path, "--quantize", tmp_path / "w2a2")
    with pytest.raises(SystemExit):
        train(tmp_path / "float", *start)
    assert "--out would replace the float run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "quantizer", "count"),
    [((), "mxops_quantize_weight", 2), (("--learned-steps",), "mxops_fake_quantize", 4)],
)
def test_training_through_inline(options, quantizer, count, tmp_path, monkeypatch):
    trained, train_epoch = [], train_lowbit.train_epoch

    def note_the_graph(net, *rest):
        trained.append(operators(net))
        return train_epoch(net, *rest)

    monkeypatch.setattr(train_lowbit, "train_epoch", note_the_graph)
    train(tmp_path, "--inline", "--epochs", 3, *options)
    assert not any(name.startswith("mxops") for name in trained[0])
    files = [str(tmp_path / f"model-{end}") for end in ("symbol.json", "0000.params")]
    exported = mx.gluon.SymbolBlock.imports(files[0], "data", files[1])
    assert operators(exported)[quantizer] == count
    assert train_lowbit.accuracy(exported, image_sets.digits()[1], mx.cpu()) > 85


def test_gpus_train_through_inline(monkeypatch):
    monkeypatch.setattr(mx.context, "num_gpus", lambda: 1)
    assert train_lowbit.parse_arguments(["--gpus", "0"]).inline
    assert not train_lowbit.parse_arguments([]).inline


def test_a_gpu_that_is_not_there(tmp_path, capsys):
    with pytest.raises(SystemExit):
        train(tmp_path, "--gpus", "99")
    assert "GPUs, got 99" in capsys.readouterr().err


@pytest.mark.parametrize(
    "program",
    [ROOT / "examples" / "train_lowbit.py", TESTS / "late_worker.py"],
    ids=lambda p: p.stem,
)
@pytest.mark.slow
def test_two_workers_on_a_parameter_server(program, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": "2",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "OMP_NUM_THREADS": "1",
    }
    script = [sys.executable, program, "--kvstore", "dist_sync"]
    command = [
        *script,
        "--epochs",
        "3",
        "--batch-size",
        "50",
        "--grad-bits",
        "8",
        "--out",
        tmp_path,
    ]
    with ExitStack() as cleanup:
        processes = []
        for role in ("scheduler", "server", "worker", "worker"):
            processes.append(subprocess.Popen(command, env=environment(**cluster, DMLC_ROLE=role)))
            cleanup.callback(processes[-1].kill)
        assert [process.wait(timeout=240) for process in processes] == [0] * 4

    first, second = stored(tmp_path), stored(tmp_path / "worker1")
    # Each worker keeps batch-norm statistics of its own share of the data.
    trained = [key for key in first if key.startswith("weights/") and "running" not in key]
    assert len(trained) == 12
    for key in trained:
        np.testing.assert_array_equal(first[key], second[key])
    histories = [json.loads(worker["run"].item())[1] for worker in (first, second)]
    assert histories[0] != histories[1]
    assert all(history[-1]["loss"] < history[0]["loss"] / 2 for history in histories)
