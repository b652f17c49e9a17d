"""A block per function, with the function's parameters. None needs a shape when it is built."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from itertools import starmap
from typing import TYPE_CHECKING, Any, ClassVar

from mxops._core import Operator, registry

from mxnet import gluon


class OperatorBlock(gluon.HybridBlock):
    """Takes its signature and its documentation from the function in the class statement."""

    function: ClassVar[Callable[..., Any]]
    operator: ClassVar[type[Operator]]
    __signature__: ClassVar[inspect.Signature]

    def __init_subclass__(cls, function: Callable[..., Any] | None = None) -> None:
        if function is None:
            return
        cls.function = staticmethod(function)
        cls.__doc__ = function.__doc__
        own = inspect.signature(function).parameters.values()
        settings = [each for each in own if each.name in cls.operator.parameter_kinds()]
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
        self.operator(**settings)
        self.settings = settings
        self._clear_cached_op()

    def hybrid_forward(self, F: Any, *inputs: Any) -> Any:
        return type(self).function(*inputs, name="fwd", **self.settings)

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{type(self).__name__}({settings})"


def block_class(function: Callable[..., Any], operator: type[Operator]) -> Any:
    """Named after the function: `PixelShuffle` for ``pixel_shuffle``."""
    name = function.__name__.title().replace("_", "")
    return type(name, (OperatorBlock,), {"operator": operator}, function=function)


BLOCKS = {
    block.__name__: block for block in starmap(block_class, registry.public_functions().items())
}
globals().update(BLOCKS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


_QuantizeActivation: Any = BLOCKS["QuantizeActivation"]


class QActivation(_QuantizeActivation):
    """`QuantizeActivation`, named like the other low-bit layers. It takes the place of a ReLU."""
