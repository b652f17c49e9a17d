"""Checks for your own operators and blocks, as well as ours."""

from mxops.testing._gradients import check_gradients as check_gradients
from mxops.testing._operators import check_operator as check_operator
