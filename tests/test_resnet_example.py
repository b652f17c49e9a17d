"""examples/quantize_resnet.py, on random weights in a file like timm's."""

import re

import mxnet as mx
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import quantize_resnet


def timm_weights():
    """And the same net, computed from those names."""
    random, weights = np.random.default_rng(0), {}

    def stored(name, values):
        weights[name] = values.astype(np.float32)
        return mx.nd.array(weights[name])

    def convolve(x, name, norm, filters, size, stride):
        shape = (filters, x.shape[1], size, size)
        weight = stored(
            f"{name}.weight", (random.random(shape, "f") - 0.5) * 3 / np.prod(shape[1:]) ** 0.5
        )
        options = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
        x = mx.nd.Convolution(x, weight, num_filter=filters, no_bias=True, **options)
        ranges = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        rest = [
            stored(f"{norm}.{k}", v + random.normal(0, 0.1, filters)) for k, v in ranges.items()
        ]
        return mx.nd.BatchNorm(x, *rest, eps=1e-5, fix_gamma=False)

    image = mx.nd.array(random.normal(size=(1, 3, 64, 64)))
    x = convolve(image, "conv1", "bn1", 64, 7, 2).relu()
    x = mx.nd.Pooling(x, (3, 3), "max", stride=(2, 2), pad=(1, 1))
    for stage, unit in np.ndindex(4, 2):
        at, filters = f"layer{stage + 1}.{unit}.", 64 << stage
        stride = 2 if stage and not unit else 1
        y = convolve(x, at + "conv1", at + "bn1", filters, 3, stride).relu()
        if stride == 2:
            x = convolve(x, at + "downsample.0", at + "downsample.1", filters, 1, 2)
        x = (x + convolve(y, at + "conv2", at + "bn2", filters, 3, 1)).relu()
    weight = stored("fc.weight", random.normal(size=(1000, 512)))
    scores = mx.nd.dot(x.mean(axis=(2, 3)), weight.T) + stored("fc.bias", random.normal(size=1000))
    return weights, image, scores.asnumpy()


def test_on_the_users_photos(tmp_path, capsys):
    weights, image, scores = timm_weights()
    save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "photos").mkdir()
    noise = np.random.default_rng(0).integers(256, size=(50, 90), dtype=np.uint8)
    Image.fromarray(noise).convert("LA").save(tmp_path / "photos" / "grey.png")
    files = ("--weights", tmp_path / "model.safetensors", "--photos", tmp_path / "photos")
    options = (*files, "--out", tmp_path, "--calibrate", 2, "--test", 2)
    quantize_resnet.main(list(map(str, options)))
    assert re.search(r"W8A8 gives the float net's class on \d of 2 ", capsys.readouterr().out)

    def error(name):
        symbol, params = (str(tmp_path / f"{name}-{end}") for end in ("symbol.json", "0000.params"))
        found = mx.gluon.SymbolBlock.imports(symbol, "data", params)(image).asnumpy()
        return np.linalg.norm(found - scores) / np.linalg.norm(scores)

    assert error("resnet18") < 1e-4 < error("resnet18_w8a8") < 0.2


@pytest.mark.parametrize("is_safetensors", [False, True])
def test_other_weights_are_refused(is_safetensors, tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(b"not a model")
    if is_safetensors:
        save_file({"conv1.weight": np.zeros(3, np.float32)}, path)
    words = (
        "is no ResNet-18: it lacks conv1.weight" if is_safetensors else "cannot read .*model.bin"
    )
    with pytest.raises(SystemExit, match=words):
        quantize_resnet.main(["--weights", str(path), "--out", str(tmp_path)])
