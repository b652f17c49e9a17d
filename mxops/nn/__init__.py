"""Gluon blocks for all operators, low-bit layers, and tools for whole models."""

import typing

from mxops.nn import blocks
from mxops.nn.blocks import QActivation as QActivation
from mxops.nn.conversion import convert as convert
from mxops.nn.layers import QConv1D as QConv1D
from mxops.nn.layers import QConv2D as QConv2D
from mxops.nn.layers import QConv3D as QConv3D
from mxops.nn.layers import QDense as QDense
from mxops.nn.learned import LearnedQuantizer as LearnedQuantizer
from mxops.nn.quantization import quantize as quantize
from mxops.nn.summarizing import summary as summary

globals().update(blocks.BLOCKS)

if typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.Any: ...
