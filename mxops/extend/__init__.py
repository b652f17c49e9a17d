"""Your own operators. One formula gives a kernel, its gradient, the GPU path and the exports."""

from mxops._core import Spec, Tensor, straight_through
from mxops._core.tensor import concat
from mxops.extend._classes import UserOperator as Operator
from mxops.extend._functions import elementwise

__all__ = ["Operator", "Spec", "Tensor", "concat", "elementwise", "straight_through"]
