"""Checks for your own operators and blocks, as well as ours."""

from mxops.testing.gradients import check_gradients as check_gradients
from mxops.testing.operators import check_operator as check_operator
