"""Gluon blocks for all operators, low-bit layers, and tools for whole models."""

from mxops.nn.blocks import Amax as Amax
from mxops.nn.blocks import BatchToSpace as BatchToSpace
from mxops.nn.blocks import ChannelMean as ChannelMean
from mxops.nn.blocks import Clip as Clip
from mxops.nn.blocks import Cross as Cross
from mxops.nn.blocks import Debug as Debug
from mxops.nn.blocks import Norm as Norm
from mxops.nn.blocks import PixelShuffle as PixelShuffle
from mxops.nn.blocks import PixelUnshuffle as PixelUnshuffle
from mxops.nn.blocks import QActivation as QActivation
from mxops.nn.blocks import QuantizeActivation as QuantizeActivation
from mxops.nn.blocks import QuantizeGradient as QuantizeGradient
from mxops.nn.blocks import QuantizeWeight as QuantizeWeight
from mxops.nn.blocks import Round as Round
from mxops.nn.blocks import Sign as Sign
from mxops.nn.blocks import SpaceToBatch as SpaceToBatch
from mxops.nn.blocks import Tanh as Tanh
from mxops.nn.blocks import Upsample as Upsample
from mxops.nn.conversion import convert as convert
from mxops.nn.layers import QConv1D as QConv1D
from mxops.nn.layers import QConv2D as QConv2D
from mxops.nn.layers import QConv3D as QConv3D
from mxops.nn.layers import QDense as QDense
from mxops.nn.summarizing import summary as summary
