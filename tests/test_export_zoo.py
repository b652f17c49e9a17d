"""A small member of each model-zoo family, in float and quantized both ways, to both targets."""

import mxops
from mxops import cli

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision
from mxnet.gluon.model_zoo.vision import inception

from models import sequence

CHANNELS = [8, 8, 16]


def without_the_largest_layer(net):
    return sequence(net.features[:-2], net.output)


def two_inception_blocks():
    return sequence(inception._make_C(8, "c"), inception._make_B("b"), nn.Dense(10))


FAMILIES = {
    "alexnet": (lambda: without_the_largest_layer(vision.alexnet(classes=10)), 63),
    "densenet": (lambda: vision.DenseNet(8, 4, [1, 1], classes=10), 56),
    "inception": (two_inception_blocks, 5),
    "mobilenet": (lambda: vision.MobileNet(0.125).features[:18], 16),
    "mobilenetv2": (lambda: vision.MobileNetV2(0.125).features[:6], 16),
    "resnet_v1": (lambda: vision.ResNetV1(vision.BasicBlockV1, [1, 1], CHANNELS), 32),
    "resnet_v2": (lambda: vision.ResNetV2(vision.BottleneckV2, [1, 1], CHANNELS), 32),
    "squeezenet": (lambda: vision.squeezenet1_1().features[:6], 20),
    "vgg": (lambda: without_the_largest_layer(vision.VGG([1, 2], [8, 8], 10, True)), 8),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_exports_and_verifies(family, tmp_path):
    build, size = FAMILIES[family]
    mx.random.seed(0)
    net, x = build(), mx.nd.array(np.random.default_rng(0).normal(size=(1, 3, size, size)))
    net.initialize(mx.init.Xavier(factor_type="in", magnitude=6))
    net(x)
    common = ["export", str(tmp_path / "net"), "--input", f"data:1,3,{size},{size}"]
    for kind in (net, mxops.nn.convert(net, 2, 2), mxops.nn.quantize(net, x)):
        kind.hybridize()
        kind(x)
        kind.export(str(tmp_path / "net"))
        for target in ("builtin", "onnx"):
            assert (
                cli.main([*common, "--to", target, "--fold", "--out", str(tmp_path / "out")]) == 0
            )
