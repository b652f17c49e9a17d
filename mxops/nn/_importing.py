"""Gives our parameters their multipliers back in a `SymbolBlock`, where Gluon would drop them.

Weight decay would then pull each step's logarithm to 0, and the constants would train.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any

from mxops.nn._learned import LOWS, STEP_NAME

from mxnet import gluon

OURS = re.compile(rf"({STEP_NAME}|_x_gain|_x\d*_{LOWS})$")

_stock_init = gluon.SymbolBlock.__init__


def take_multipliers(parameter: gluon.Parameter, stated: Mapping[str, str]) -> None:
    """From the attributes of its variable."""
    parameter.lr_mult = float(stated.get("__lr_mult__", parameter.lr_mult))
    parameter.wd_mult = float(stated.get("__wd_mult__", parameter.wd_mult))


@functools.wraps(_stock_init)
def _init(self: gluon.SymbolBlock, outputs: Any, inputs: Any, params: Any = None) -> None:
    shared = set(params or ())
    _stock_init(self, outputs, inputs, params)
    if ours := [name for name in self.params if OURS.search(name) and name not in shared]:
        attributes = self._cached_graph[1].attr_dict()
        for name in ours:
            take_multipliers(self.params[name], attributes.get(name, {}))


def install() -> None:
    gluon.SymbolBlock.__init__ = _init
