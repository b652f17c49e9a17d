"""Fast, exact custom operators and low-bit layers for Apache MXNet 1.9.1.

Importing this package registers the operators as ``mxops_<name>`` for ``mx.sym.Custom`` and
``mx.nd.Custom``. Each function takes an NDArray, a Symbol, their ``mx.np`` kinds, a NumPy array or
a nested list, and returns the same kind (NumPy for a list).
"""

from mxops import _runtime as _runtime  # First: it prepares the process for importing MXNet.
from mxops.ops import first_format as _packed  # noqa: F401 (it imports program, and neither has a function)
from mxops.ops.amax import amax as amax
from mxops.ops.channel_mean import channel_mean as channel_mean
from mxops.ops.clip import clip as clip
from mxops.ops.cross import cross as cross
from mxops.ops.debug import debug as debug
from mxops.ops.fake_quantize import fake_quantize as fake_quantize
from mxops.ops.fake_quantize import fake_quantize_channels as fake_quantize_channels
from mxops.ops.norm import norm as norm
from mxops.ops.pixel_shuffle import pixel_shuffle as pixel_shuffle
from mxops.ops.pixel_shuffle import pixel_unshuffle as pixel_unshuffle
from mxops.ops.quantize import quantize_activation as quantize_activation
from mxops.ops.quantize import quantize_gradient as quantize_gradient
from mxops.ops.quantize import quantize_weight as quantize_weight
from mxops.ops.quantize import sign as sign
from mxops.ops.round import round as round
from mxops.ops.space_to_batch import batch_to_space as batch_to_space
from mxops.ops.space_to_batch import space_to_batch as space_to_batch
from mxops.ops.tanh import tanh as tanh
from mxops.ops.upsample import upsample as upsample

# isort: split
# These follow the registry, which the imports above have filled.
from mxops import export as export
from mxops import extend as extend
from mxops import nn as nn
from mxops import testing as testing
from mxops._checkpoints import load as load
from mxops._checkpoints import save as save
from mxops.inlining import inline as inline

__version__ = "0.3.0"
