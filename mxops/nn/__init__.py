"""Gluon blocks for all operators, low-bit layers, and tools for whole models."""

import typing

from mxops.nn import _blocks, _importing
from mxops.nn._blocks import QActivation as QActivation
from mxops.nn._conversion import convert as convert
from mxops.nn._layers import QConv1D as QConv1D
from mxops.nn._layers import QConv2D as QConv2D
from mxops.nn._layers import QConv3D as QConv3D
from mxops.nn._layers import QDense as QDense
from mxops.nn._learned import LearnedQuantizer as LearnedQuantizer
from mxops.nn._quantization import quantize as quantize
from mxops.nn._restoring import restore as restore
from mxops.nn._summarizing import summary as summary

globals().update(_blocks.BLOCKS)
_importing.install()

if typing.TYPE_CHECKING:

    def __getattr__(name: str) -> typing.Any: ...
