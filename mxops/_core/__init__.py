"""The machinery that all operators share. These are the names that an operator's file needs."""

from mxops._core.calling import Data, apply
from mxops._core.formula_op import Saved
from mxops._core.operator import NUMBERS, Operator, elementwise
from mxops._core.rearrangement import Rearrangement
from mxops._core.reduction import Reduction
from mxops._core.tensor import Tensor
from mxops._runtime.protocol import GRADIENT, OUTPUT, Launch, Shape

__all__ = [
    "GRADIENT",
    "NUMBERS",
    "OUTPUT",
    "Data",
    "Launch",
    "Operator",
    "Rearrangement",
    "Reduction",
    "Saved",
    "Shape",
    "Tensor",
    "apply",
    "elementwise",
]
