"""`mxops export`, on checkpoints as people have them."""

import codecs
import json
import re
import sys

import mxops
from mxops import cli

import mxnet as mx
import numpy as np
import pytest

from deployments import run_builtin, run_onnx
from processes import succeed

X = np.random.default_rng(0).normal(size=(2, 1, 5, 5)).astype("float32")
WEIGHT = np.random.default_rng(1).normal(size=(3, 25)).astype("float32")
WANTED = np.tanh(X.reshape(2, -1) @ (np.sign(WEIGHT) * np.abs(WEIGHT).mean()).T)
both_ways = pytest.mark.parametrize("target", ["builtin", "onnx"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    weight = mxops.quantize_weight(mx.sym.var("weight"), 1)
    dense = mx.sym.FullyConnected(mx.sym.var("data"), weight, no_bias=True, num_hidden=3)
    graph = mx.sym.Custom(dense, op_type="tanh", name="squash")
    mx.model.save_checkpoint(str(tmp_path / "net"), 7, graph, {"weight": mx.nd.array(WEIGHT)}, {})
    monkeypatch.chdir(tmp_path)
    return tmp_path


def arguments(target, out="result", shape="data:1,1,5,5"):
    return [
        "export",
        "net",
        "--epoch",
        "7",
        "--to",
        target,
        "--out",
        out,
        *(["--input", shape] if shape else []),
    ]


def check_result(target, name="weight"):
    if target == "onnx":
        (found,) = run_onnx("result", data=X)
    else:
        (found,) = run_builtin(mx.sym.load("result"), data=X, **{name: WEIGHT})
    np.testing.assert_allclose(found, WANTED, atol=1e-5)


@both_ways
def test_exports_and_reports_the_difference(target, folder):
    printed = succeed("-m", "mxops", *arguments(target), cwd=folder).stdout
    assert float(re.search(r"squash_output: largest difference (\S+)", printed)[1]) < 1e-5
    check_result(target)


@both_ways
def test_a_checkpoint_of_numpy_mode(target, folder):
    with mx.np_shape(), mx.util.np_array():
        net = mx.gluon.nn.HybridSequential()
        net.add(mxops.nn.QDense(3, "tanh", use_bias=False))
        net.initialize()
        net.hybridize()
        net(mx.np.array(X))
        net[0].weight.set_data(mx.np.array(WEIGHT))
        net.export("net", 7)
    assert cli.main(arguments(target)) == 0
    check_result(target, net[0].weight.name)


def as_older_release(text):
    saved = json.loads(text)
    for node in saved["nodes"]:
        if "attrs" in node:
            node["attr"] = node.pop("attrs")
    return json.dumps({**saved, "attrs": {"mxnet_version": ["int", 1100]}}).encode()


@both_ways
@pytest.mark.parametrize(
    "resave",
    [
        as_older_release,
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
    ],
    ids=["attr", "crlf", "bom", "utf-16"],
)
def test_other_forms_of_the_symbol_file(resave, target, folder):
    path = folder / "net-symbol.json"
    path.write_bytes(resave(path.read_text()))
    assert cli.main(arguments(target)) == 0
    check_result(target)


def assert_refused(argv, words, folder, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert cli.main(argv) == 1
    assert re.fullmatch(f"mxops export: .*{words}.*\n", capsys.readouterr().err)
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@both_ways
@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("net-symbol.json", None, "net-symbol.json: No such file"),
        ("net-0007.params", None, "net-0007.params: No such file"),
        ("net-symbol.json", lambda b: b[:200], "net-symbol.json is damaged"),
        ("net-symbol.json", lambda b: b"[]", "net-symbol.json is damaged"),
        ("net-symbol.json", lambda b: b.replace(b"[[3, 0", b"[[9, 0"), "refers to node 9"),
        ("net-symbol.json", lambda b: b.replace(b"[[3, 0", b"[[3, 5"), "refers to output 5"),
        (
            "net-symbol.json",
            lambda b: b.replace(b'"tanh"', b'"theirs"'),
            "node 'squash' is the Custom",
        ),
        ("net-symbol.json", lambda b: b.replace(b"FullyC", b"HalfC"), "net-symbol.json: .*HalfC"),
        ("net-symbol.json", lambda b: b'{"x": 1,' + b[1:], "net-symbol.json: .*Unknown field x"),
        ("net-0007.params", lambda b: b[:150], "net-0007.params is damaged"),
        ("net-0007.params", lambda b: b"", "net-0007.params is damaged"),
        (
            "net-0007.params",
            lambda b: b.replace(b"weight", b"height"),
            "lacks the parameter 'weight'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_missing_and_damaged_files(name, damage, words, target, folder, capsys):
    path = folder / name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    (folder / "result").write_text("an earlier result")
    assert_refused(arguments(target), words, folder, capsys)


@both_ways
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": None}, "the shape of input 'data' is missing"),
        ({"shape": "data:1,1,6,6"}, "parameter 'weight' has shape"),
        ({"out": "./net-symbol.json"}, "would overwrite the input net-symbol.json"),
        ({"out": "link"}, "would overwrite the input net-0007.params"),
        ({"out": "nowhere/result"}, "nowhere: No such file"),
    ],
    ids=str,
)
def test_wrong_arguments(options, words, target, folder, capsys):
    (folder / "link").symlink_to("net-0007.params")
    assert_refused(arguments(target, **options), words, folder, capsys)


@pytest.mark.parametrize("name", ["operator.py", "ops.v2.py"])
def test_a_file_is_imported_whatever_its_name(name, folder, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (folder / name).write_text("open('imported', 'w').close()")
    assert cli.main([*arguments("builtin"), "--import", name]) == 0
    assert (folder / "imported").exists()


def test_a_missing_file_to_import(folder, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    argv = [*arguments("builtin"), "--import", "json.py"]
    assert_refused(argv, "--import json.py: .*No such file", folder, capsys)
