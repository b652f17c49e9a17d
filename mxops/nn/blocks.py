"""A block per function, with the function's parameters. None needs a shape when it is built."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from mxops._runtime import bridge
from mxops.ops import (
    amax,
    channel_mean,
    clip,
    cross,
    debug,
    norm,
    pixel_shuffle,
    quantize,
    round,
    space_to_batch,
    tanh,
    upsample,
)

from mxnet import gluon


class OperatorBlock(gluon.HybridBlock):
    """Takes its signature and its documentation from the function in the class statement."""

    function: ClassVar[Callable[..., Any]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        if function is None:
            return
        cls.function = staticmethod(function)
        cls.__doc__ = function.__doc__
        cls._operator = bridge.operators[f"mxops_{function.__name__}"]
        own = inspect.signature(function).parameters.values()
        settings = [each for each in own if each.annotation != "Data" and each.name != "name"]
        gluons = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in ("prefix", "params")
        ]
        cls.__signature__ = inspect.Signature(settings + gluons)

    def __init__(
        self, *args: Any, prefix: str | None = None, params: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(prefix=prefix, params=params)
        self.configure(*args, **kwargs)

    def configure(self, *args: Any, **kwargs: Any) -> None:
        """Sets the parameters, and refuses bad ones now rather than at the first call."""
        try:
            settings = self.__signature__.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}: {error}") from None
        self._operator(**settings)
        self.settings = settings
        self._clear_cached_op()

    def hybrid_forward(self, F: Any, *inputs: Any) -> Any:
        return type(self).function(*inputs, name="fwd", **self.settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{type(self).__name__}({settings})"


class Tanh(OperatorBlock, function=tanh.tanh): ...


class Clip(OperatorBlock, function=clip.clip): ...


class Round(OperatorBlock, function=round.round): ...


class Amax(OperatorBlock, function=amax.amax): ...


class ChannelMean(OperatorBlock, function=channel_mean.channel_mean): ...


class Norm(OperatorBlock, function=norm.norm): ...


class PixelShuffle(OperatorBlock, function=pixel_shuffle.pixel_shuffle): ...


class PixelUnshuffle(OperatorBlock, function=pixel_shuffle.pixel_unshuffle): ...


class Upsample(OperatorBlock, function=upsample.upsample): ...


class SpaceToBatch(OperatorBlock, function=space_to_batch.space_to_batch): ...


class BatchToSpace(OperatorBlock, function=space_to_batch.batch_to_space): ...


class Cross(OperatorBlock, function=cross.cross): ...


class Debug(OperatorBlock, function=debug.debug): ...


class Sign(OperatorBlock, function=quantize.sign): ...


class QuantizeActivation(OperatorBlock, function=quantize.quantize_activation): ...


class QuantizeWeight(OperatorBlock, function=quantize.quantize_weight): ...


class QuantizeGradient(OperatorBlock, function=quantize.quantize_gradient): ...


class QActivation(QuantizeActivation):
    """`QuantizeActivation`, named like the other low-bit layers. It takes the place of a ReLU."""
