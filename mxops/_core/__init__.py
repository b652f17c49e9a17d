"""The operator contract and the formula language. Nothing here imports our compiled code.

These are the names that an operator's file needs.
"""

from mxops._core.launch import GRADIENT, OUTPUT, Launch, elementwise
from mxops._core.operator import Operator, Parameters
from mxops._core.rearrangement import Rearrangement
from mxops._core.reduction import Reduction
from mxops._core.specs import FLOATS, NUMBERS, UNKNOWN, Array, Shape, Spec
from mxops._core.tensor import Tensor, straight_through

__all__ = [
    "FLOATS",
    "GRADIENT",
    "NUMBERS",
    "OUTPUT",
    "UNKNOWN",
    "Array",
    "Launch",
    "Operator",
    "Parameters",
    "Rearrangement",
    "Reduction",
    "Shape",
    "Spec",
    "Tensor",
    "elementwise",
    "straight_through",
]
