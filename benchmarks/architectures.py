"""The nets that Gluon's model zoo lacks, untrained. Those that enlarge do so by 2."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import mxops

from mxnet.gluon import HybridBlock, nn
from mxnet.gluon.contrib.nn import HybridConcurrent, Identity

WIDTH = 64


class _Sum(HybridBlock):
    def __init__(self, left: Any, right: Any = None) -> None:
        super().__init__()
        self.left, self.right = left, right or Identity()

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self.left(x) + self.right(x)


def _chain(*blocks: Any) -> Any:
    net = nn.HybridSequential()
    net.add(*blocks)
    return net


def _appended(*blocks: Any) -> Any:
    """The input's channels, and then those that the blocks make of it."""
    net = HybridConcurrent(axis=1)
    net.add(Identity(), _chain(*blocks))
    return net


def _conv(filters: int, kernel: int = 3, **settings: Any) -> Any:
    return nn.Conv2D(filters, kernel, **{"padding": kernel // 2, **settings})


def _normalized(filters: int, kernel: int = 3, **settings: Any) -> Any:
    return _chain(_conv(filters, kernel, use_bias=False, **settings), nn.BatchNorm())


def _rectified(filters: int) -> Any:
    return _chain(_normalized(filters), nn.Activation("relu"))


def ten_layers() -> Any:
    """Of 64 channels. The last gives an upscaler's 12."""
    return _chain(*(_conv(64, activation="relu") for _ in range(9)), _conv(12))


def dncnn() -> Any:
    """Zhang et al., arXiv 1608.03981."""
    body = (_rectified(WIDTH) for _ in range(15))
    return _Sum(_chain(_conv(WIDTH, activation="relu"), *body, _conv(1)))


def lapsrn() -> Any:
    """Lai et al., arXiv 1704.03915."""
    layers = *(_conv(WIDTH) for _ in range(11)), nn.Conv2DTranspose(WIDTH, 4, 2, 1)
    features = (_chain(layer, nn.LeakyReLU(0.2)) for layer in layers)
    return _Sum(_chain(*features, _conv(1)), nn.Conv2DTranspose(1, 4, 2, 1))


def carn() -> Any:
    """Ahn et al., arXiv 1803.08664."""

    def residual() -> Any:
        body = _chain(_conv(WIDTH, activation="relu"), _conv(WIDTH))
        return _chain(_Sum(body), nn.Activation("relu"))

    def cascade(unit: Callable[[], Any]) -> Any:
        merges = [_conv(WIDTH, 1, activation="relu") for _ in range(3)]
        later = (_appended(merge, unit()) for merge in merges[:2])
        return _chain(_appended(unit()), *later, merges[2])

    enlarge = _conv(4 * WIDTH, activation="relu"), mxops.nn.PixelShuffle(2)
    return _chain(_conv(WIDTH), cascade(lambda: cascade(residual)), *enlarge, _conv(3))


def unet() -> Any:
    """Ronneberger et al., arXiv 1505.04597, with padding, BatchNorm, and half the channels."""

    def level(width: int, below: int) -> Any:
        net = _chain(_rectified(width), _rectified(width))
        if below:
            lower = nn.MaxPool2D(), level(2 * width, below - 1), nn.Conv2DTranspose(width, 2, 2)
            net.add(_appended(*lower), _rectified(width), _rectified(width))
        return net

    return _chain(level(WIDTH // 2, below=3), _conv(2, 1))


def mobilefacenet() -> Any:
    """Chen et al., arXiv 1804.07573."""

    def unit(filters: int, kernel: int, **settings: Any) -> Any:
        return _chain(_normalized(filters, kernel, **settings), nn.PReLU(in_channels=filters))

    def bottleneck(inner: int, filters: int, stride: int) -> Any:
        depthwise = unit(inner, 3, strides=stride, groups=inner)
        return _chain(unit(inner, 1), depthwise, _normalized(filters, 1))

    net = _chain(unit(WIDTH, 3, strides=2), unit(WIDTH, 3, groups=WIDTH))
    for inner, filters, repeats in ((128, 64, 4), (256, 128, 6), (512, 128, 2)):
        residuals = (_Sum(bottleneck(2 * filters, filters, 1)) for _ in range(repeats))
        net.add(bottleneck(inner, filters, 2), *residuals)
    pooling = _normalized(512, 7, padding=0, groups=512)
    net.add(unit(512, 1), pooling, nn.Dense(128), nn.BatchNorm())
    return net
