"""Well-known float nets, each with samples. They are trained if the user has named `--models`."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mxops
from mxops._core import Array, Shape

import mxnet as mx
import numpy as np
from huggingface_hub import hf_hub_download
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision
from PIL import Image

import architectures
from accuracy_tasks import BICUBIC, NOISE, _faces, _luma, _rgb
from topic import FOLDER_VARIABLES

# isort: split
# From the examples, which `accuracy_tasks` puts on the path.
import quantize_resnet as resnet
from super_resolution import bundled

CALIBRATION_SAMPLES, TEST_SAMPLES = 16, 8


@dataclass
class RealModel:
    net: Any
    calibration: Array
    test: Array
    is_trained: bool

    @property
    def shapes(self) -> dict[str, Shape]:
        return {"data": (1, *self.test.shape[1:])}


def _photos(count: int) -> Array:
    photos = [bundled(name) for name in resnet.PHOTOS]
    return resnet.random_crops(photos, count, np.random.default_rng(0))


def _patches(channels: Callable[[Image.Image], Array], side: int, noise: float, n: int) -> Array:
    """From anywhere in the photos, at half their size."""
    random, patches = np.random.default_rng(0), []
    photos = [bundled(name).convert("RGB") for name in resnet.PHOTOS]
    for photo in (photos[index % len(photos)] for index in range(n)):
        left, top = random.random(2) * np.subtract(photo.size, 2 * side)
        box = (left, top, left + 2 * side, top + 2 * side)
        patches.append(channels(photo.resize((side, side), BICUBIC, box)))
    return np.asarray(patches + random.normal(0, noise, np.shape(patches)), np.float32)


_RECIPES: dict[str, tuple[Callable[[], Any], Callable[[int], Array], str]] = {
    "ResNet-18": (vision.resnet18_v1, _photos, resnet.REPOSITORY),
    "MobileNetV2": (vision.mobilenet_v2_1_0, _photos, ""),
    "SqueezeNet": (vision.squeezenet1_1, _photos, ""),
    "Ten layers": (architectures.ten_layers, partial(_patches, _rgb, 128, 0), ""),
    "DnCNN": (architectures.dncnn, partial(_patches, _luma, 96, NOISE), "DnCNN-S-25"),
    "LapSRN": (architectures.lapsrn, partial(_patches, _luma, 96, 0), "LapSRN_2x"),
    "CARN": (architectures.carn, partial(_patches, _rgb, 96, 0), "CARN_2x"),
    "U-Net": (architectures.unet, partial(_patches, _rgb, 128, 0), ""),
    "MobileFaceNet": (architectures.mobilefacenet, _faces, "mobilefacenet"),
}
"""The untrained net, so many samples, and the checkpoint if there is one."""
NAMES = tuple(_RECIPES)


def real_model(name: str) -> RealModel:
    build, draw, checkpoint = _RECIPES[name]
    calibration, test = np.split(draw(CALIBRATION_SAMPLES + TEST_SAMPLES), [CALIBRATION_SAMPLES])
    folder = os.environ.get(FOLDER_VARIABLES["models"])
    if not folder or not checkpoint:
        return RealModel(_at_random(build(), calibration[:TEST_SAMPLES]), calibration, test, False)
    if checkpoint == resnet.REPOSITORY:
        net = resnet.load_resnet(Path(hf_hub_download(checkpoint, "model.safetensors")))
    else:
        net = mxops.load(Path(folder) / checkpoint)
    return RealModel(net, calibration, test, True)


def _at_random(net: Any, samples: Array) -> Any:
    """Seeded weights, and each BatchNorm with the statistics of its input."""

    def adopt_statistics(block: Any, inputs: Any) -> None:
        if isinstance(block, nn.BatchNorm):
            channels = inputs[0].asnumpy().swapaxes(0, 1).reshape(inputs[0].shape[1], -1)
            block.running_mean.set_data(mx.nd.array(channels.mean(axis=1)))
            block.running_var.set_data(mx.nd.array(channels.var(axis=1)))

    mx.random.seed(0)
    net.initialize(mx.init.Xavier("gaussian", "in", 2))
    net(mx.nd.array(samples[:1]))  # Settles the shapes.
    hooks = []
    net.apply(lambda block: hooks.append(block.register_forward_pre_hook(adopt_statistics)))
    net(mx.nd.array(samples)).wait_to_read()
    for hook in hooks:
        hook.detach()
    net.hybridize()
    return net
