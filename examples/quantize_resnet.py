"""Quantizes a pretrained ResNet-18 without training, and counts how often it keeps its answer.

The weights are ``timm/resnet18.a1_in1k`` (Wightman et al., arXiv 2110.00476; Apache-2.0).
"""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path
from typing import Any

import mxops
from mxops.pictures import PictureError

import mxnet as mx
import numpy as np
import numpy.typing as npt
from huggingface_hub import hf_hub_download
from mxnet import gluon
from PIL import Image
from safetensors import SafetensorError
from safetensors.numpy import load_file

from checkpoints import CheckpointError
from options import add_bits, positive, seed
from photos import read_folder
from super_resolution import bundled

REPOSITORY = "timm/resnet18.a1_in1k"
SIZE = 224
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PHOTOS = ("astronaut", "camera", "chelsea", "coffee", "coins", "rocket")
BATCH = 8
TIMM_NAMES = {
    r"features\.0": "conv1",
    r"features\.1": "bn1",
    **{rf"features\.{stage + 3}": f"layer{stage}" for stage in range(1, 5)},
    r"body\.0": "conv1",
    r"body\.1": "bn1",
    r"body\.3": "conv2",
    r"body\.4": "bn2",
    "output": "fc",
    "gamma": "weight",
    "beta": "bias",
}
"""The model zoo's ResNet-18 has the same layers as timm's, under other names."""


def load_resnet(path: Path) -> gluon.HybridBlock:
    net = gluon.model_zoo.vision.resnet18_v1(prefix="resnet_")
    net.initialize(mx.init.Zero())
    net(mx.nd.zeros((1, 3, 32, 32)))  # Settles the shapes.
    try:
        stored = load_file(path)
    except (OSError, TypeError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path} as safetensors: {error}") from None
    for name, parameter in net._collect_params_with_prefix().items():
        for pattern, replacement in TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        if name not in stored or stored[name].shape != parameter.shape:
            raise CheckpointError(f"{path} is no ResNet-18: it lacks {name} {parameter.shape}")
        parameter.set_data(mx.nd.array(stored[name]))
    net.hybridize()
    return net


def random_crops(
    photos: list[Image.Image], count: int, random: np.random.Generator
) -> npt.NDArray[np.float32]:
    """Squares of half to all of the shorter side, from each photo in turn, as the net's input."""
    crops = []
    for index in np.resize(random.permutation(len(photos)), count):
        photo = photos[index]
        side = random.uniform(0.5, 1) * min(photo.size)
        left, top = random.random(2) * np.subtract(photo.size, side)
        box = (left, top, left + side, top + side)
        crops.append(photo.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box).convert("RGB"))
    pixels = (np.stack([np.asarray(crop) for crop in crops]) / 255 - MEAN) / DEVIATION
    return np.array(pixels.transpose(0, 3, 1, 2), np.float32)


def classes(net: gluon.Block, images: npt.NDArray[np.float32]) -> npt.NDArray[Any]:
    batches = (mx.nd.array(images[start : start + BATCH]) for start in range(0, len(images), BATCH))
    return np.concatenate([net(batch).asnumpy().argmax(axis=1) for batch in batches])


def run(args: argparse.Namespace) -> None:
    photos = (
        read_folder(args.photos, 32, 2 * SIZE)
        if args.photos
        else [bundled(name) for name in PHOTOS]
    )
    args.out.mkdir(parents=True, exist_ok=True)
    net = load_resnet(args.weights or Path(hf_hub_download(REPOSITORY, "model.safetensors")))
    crops = random_crops(photos, args.calibrate + args.test, np.random.default_rng(args.seed))
    calibration, test = np.split(crops, [args.calibrate])

    low_bit = mxops.nn.quantize(net, calibration, args.weight_bits, args.act_bits)

    same = classes(low_bit, test) == classes(net, test)
    widths = f"w{args.weight_bits}a{args.act_bits}"
    print(
        f"{widths.upper()} gives the float net's class on {same.sum()} of {same.size} other crops: "
        f"{same.mean():.1%}"
    )
    for model, name in ((net, "resnet18"), (low_bit, f"resnet18_{widths}")):
        mxops.save(model, args.out / name)
        print(f"Wrote the checkpoint {args.out / name}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--photos", type=Path, metavar="DIR", help="your images; default: scikit-image's")
    add("--weights", type=Path, metavar="FILE", help=f"safetensors; default: {REPOSITORY}")
    add_bits(parser, weight=8, act=8)
    add("--calibrate", type=positive, default=32, metavar="N", help="crops to choose the steps on")
    add("--test", type=positive, default=60, metavar="N", help="other crops to compare on")
    add("--seed", type=seed, default=0, metavar="N")
    add("--out", type=Path, default=Path("out"), metavar="DIR")
    try:
        run(parser.parse_args(argv))
    except (PictureError, CheckpointError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
