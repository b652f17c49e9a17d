"""A block per function, with the function's parameters. None needs a shape when it is built."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any, ClassVar

from mxops._core import Operator, registry

from mxnet import gluon


class OperatorBlock(gluon.HybridBlock):
    """Applies a function of an operator, with parameters that are set once."""

    function: ClassVar[Callable[..., Any]]
    operator: ClassVar[type[Operator]]
    __signature__: ClassVar[inspect.Signature]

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


def block_class(name: str, function: Callable[..., Any], operator: type[Operator]) -> Any:
    """It takes the function's parameters in their order, and any others by keyword."""
    declared = inspect.signature(function).parameters
    kinds = operator.parameter_kinds()
    others = {key: getattr(operator, key, Parameter.empty) for key in kinds if key not in declared}
    settings = [each for each in declared.values() if each.name in kinds]
    for key, default in {**others, "prefix": None, "params": None}.items():
        settings.append(Parameter(key, Parameter.KEYWORD_ONLY, default=default))
    body = {"function": staticmethod(function), "operator": operator, "__doc__": function.__doc__}
    return type(name, (OperatorBlock,), {**body, "__signature__": inspect.Signature(settings)})


BLOCKS = {
    name: block_class(name, function, operator)
    for function, operator in registry.public_functions().items()
    for name in [function.__name__.title().replace("_", "")]
}
globals().update(BLOCKS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...


_QuantizeActivation: Any = BLOCKS["QuantizeActivation"]


class QActivation(_QuantizeActivation):
    """`QuantizeActivation`, named like the other low-bit layers. It takes the place of a ReLU."""
