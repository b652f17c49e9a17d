"""The block that owns a learned step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from mxops.ops.fake_quantize import FakeQuantizeProp, fake_quantize, fake_quantize_channels

import mxnet as mx
import numpy as np
import numpy.typing as npt
from mxnet import gluon
from mxnet.gluon.utils import shape_is_known

NORMAL_MAGNITUDE = math.sqrt(2 / math.pi)
"""The mean magnitude of standard normal values."""
STEP_NAME = r"(u?int\d+(?:z\d+|zc)?)_log_step"
"""How the name of a step's parameter ends, with a group for its levels."""
LOWS = "lows"


class LearnedQuantizer(gluon.HybridBlock):
    """`mxops.fake_quantize` with a step that trains: one in all, or one per slice of `axis`.

    The parameter is the step's logarithm, without weight decay. So the step stays positive, and
    an update changes it by a fraction of its size at any bit width. It starts as in LSQ (Esser et
    al., arXiv 1902.08153), at ``2 * mean(abs(x)) / sqrt(high)``: x is the layer's weights for a
    `weight_quantizer`, and else is taken to come from a BatchNorm.
    """

    def __init__(
        self,
        bits: int,
        signed: bool = False,
        axis: int | None = None,
        *,
        zero_point: int = 0,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix=prefix, params=params)
        checked = FakeQuantizeProp(bits=bits, signed=signed, axis=axis, zero_point=zero_point)
        self.bits, self.signed, self.axis = checked.bits, checked.signed, checked.axis
        self.zero_point = checked.zero_point
        gain = 2 / math.sqrt(max(checked.bounds[1], self.zero_point))
        name = self.params.prefix + self._step_key
        if self.params._get_impl(name) is None:
            magnitude = NORMAL_MAGNITUDE if checked.bounds[0] else NORMAL_MAGNITUDE / 2
            self.params.update({name: _LogStep(name, self.axis, gain, magnitude)})
        self._reg_params[self._step_key] = self.params[name]

    @property
    def levels(self) -> str:
        """Such as ``int8``, ``uint4``, or ``uint4z3`` with a zero point of 3."""
        zero = f"z{self.zero_point}" if self.zero_point else ""
        return f"{'int' if self.signed else 'uint'}{self.bits}{zero}"

    @property
    def _step_key(self) -> str:
        """A step means nothing with other levels, so it is saved under their name."""
        return f"{self.levels}_log_step"

    @property
    def log_step(self) -> gluon.Parameter:
        return self._reg_params[self._step_key]

    @property
    def step(self) -> npt.NDArray[Any]:
        """A copy, of shape (1,) or with an element per slice."""
        return np.asarray(np.exp(self.log_step.list_data()[0].asnumpy()))

    def set_step(self, step: npt.ArrayLike) -> None:
        """After `initialize`. It takes an element per slice of `axis`, or one without."""
        steps = np.array(step, np.float64, ndmin=1)
        if not (np.isfinite(steps) & (steps > 0)).all():
            raise ValueError(f"a step must be positive and finite, got {steps}")
        self.log_step.set_data(self.log_step.logarithm_of(steps))
        self.log_step._finish_deferred_init()

    def start_from(self, weight: gluon.Parameter) -> None:
        """Makes the initial step follow these weights, whenever they are initialised."""
        if self.axis is not None and not -len(weight.shape) <= self.axis < len(weight.shape):
            raise ValueError(f"weights of {len(weight.shape)} dimensions have no axis {self.axis}")
        self.log_step.weight = weight
        if self.axis is not None and weight.shape[self.axis] > 0:
            self.log_step.shape = (weight.shape[self.axis],)

    def hybrid_forward(self, F: Any, x: Any, **parameters: Any) -> Any:
        step = F.exp(parameters.pop(self._step_key).as_nd_ndarray(), name="step")
        if type(x) is not type(x.as_nd_ndarray()):
            step = step.as_np_ndarray()
        return self._quantized(x, step, **parameters)

    def _quantized(self, x: Any, step: Any, **_: Any) -> Any:
        levels = self.bits, self.signed, self.axis
        return fake_quantize(x, step, *levels, name="fwd", zero_point=self.zero_point)

    def __repr__(self) -> str:
        settings = f"bits={self.bits}, signed={self.signed}, axis={self.axis}"
        zero = f", zero_point={self.zero_point}" if self.zero_point else ""
        return f"{type(self).__name__}({settings}{zero})"


class ChannelQuantizer(LearnedQuantizer):
    """With a constant lowest level for each channel, which `quantize` finds."""

    def __init__(self, bits: int, lows: gluon.Parameter, prefix: str) -> None:
        super().__init__(bits, prefix=prefix)
        self.lows = lows
        self.params.update({lows.name: lows})

    @property
    def levels(self) -> str:
        return f"uint{self.bits}zc"

    def _quantized(self, x: Any, step: Any, **parameters: Any) -> Any:
        return fake_quantize_channels(x, step, parameters[LOWS], self.bits, name="fwd")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(bits={self.bits})"


def levels_named(name: str) -> dict[str, Any]:
    """The inverse of `LearnedQuantizer.levels`, as its arguments."""
    bits, _, zero = name.removesuffix("zc").partition("int")[2].partition("z")
    return {"bits": int(bits), "signed": name.startswith("int"), "zero_point": int(zero or 0)}


def widest(quantizers: Iterable[LearnedQuantizer]) -> LearnedQuantizer:
    return max(quantizers, key=lambda each: float(each.step.max()))


class _LogStep(gluon.Parameter):
    def __init__(self, name: str, axis: int | None, gain: float, magnitude: float) -> None:
        super().__init__(
            name,
            shape=(1 if axis is None else 0,),
            init=mx.init.Constant(math.log(gain * magnitude)),
            wd_mult=0.0,
            allow_deferred_init=True,
        )
        self.axis, self.gain = axis, gain
        self.weight: gluon.Parameter | None = None

    def logarithm_of(self, steps: npt.NDArray[Any]) -> Any:
        least = 2**-23 if np.dtype(self.dtype) == np.float16 else 2**-100  # So that exp is not 0.
        array = mx.np.array if mx.is_np_array() else mx.nd.array
        return array(np.log(np.maximum(steps, least)), dtype=self.dtype)

    def _finish_deferred_init(self) -> None:
        weight = self.weight
        is_unset = self._deferred_init and self._deferred_init[-1] is None
        if is_unset and weight is not None and (weight._data or weight._deferred_init):
            if not shape_is_known(weight.shape):
                return
            weight._finish_deferred_init()
            values = weight.list_data()[0].asnumpy().astype(np.float64)
            rows = np.moveaxis(values, self.axis or 0, 0).reshape(self.shape[0], -1)
            magnitudes = np.abs(rows).mean(axis=1)
            magnitudes[magnitudes == 0] = magnitudes.max() or 1 / math.sqrt(rows.shape[1])
            self.set_data(self.logarithm_of(self.gain * magnitudes))
        super()._finish_deferred_init()
