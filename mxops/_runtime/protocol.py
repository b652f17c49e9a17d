"""What the runtime needs of an operator class."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy.typing as npt

Array = npt.NDArray[Any]
Shape = tuple[int, ...]
UNKNOWN = -1
"""An extent that inference has not found yet, or the batch size of an exported graph."""

GRADIENT = "gradient"
OUTPUT = "output"


@dataclass(frozen=True)
class Launch:
    """One call of a C++ kernel. The kernel's comment says what its numbers mean."""

    kernel: str
    integers: Sequence[int]
    reals: Sequence[float] = ()
    elementwise: bool = False
    reads: Sequence[str] | None = None
    """Argument names, GRADIENT or OUTPUT. By default, all that the pass has."""


class Prop(Protocol):
    """The methods of ``mx.operator.CustomOpProp`` that are used, and our additions."""

    op_type: ClassVar[str]

    def __init__(self, **parameters: object) -> None: ...
    @property
    def has_kernels(self) -> bool: ...
    @property
    def keeps_shape(self) -> bool: ...
    @property
    def draws_noise(self) -> bool: ...
    def launches(self, shape: Shape, dtype: str) -> list[Launch]: ...
    def list_arguments(self) -> list[str]: ...
    def infer_shape(self, in_shape: Sequence[Sequence[int]]) -> tuple[list[Shape], ...]: ...
    def infer_type(self, in_type: Sequence[Any]) -> tuple[list[Any], ...]: ...
    def infer_storage_type(self, in_stype: Sequence[str]) -> tuple[list[str], ...]: ...
    def create_operator(self, ctx: Any, in_shapes: Sequence[Shape], in_dtypes: Any) -> Any: ...
    def declare_backward_dependency(
        self, out_grad: list[int], in_data: list[int], out_data: list[int]
    ) -> list[int]: ...
