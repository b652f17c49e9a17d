"""Your own operators. One formula gives a kernel, its gradient, the GPU path and the exports."""

from mxops._core import Spec as Spec
from mxops._core import Tensor as Tensor
from mxops._core import straight_through as straight_through
from mxops._core.tensor import concat as concat
from mxops.extend._classes import Operator as Operator
from mxops.extend._functions import elementwise as elementwise
