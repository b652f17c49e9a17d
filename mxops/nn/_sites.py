"""A model's layers as `quantize` sees them, be they blocks or the nodes of a `SymbolBlock`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mxops._calibration.geometry import Geometry
from mxops._core import Shape
from mxops._graph import Value
from mxops._graph.attributes import read_settings
from mxops.nn._learned import LearnedQuantizer

import mxnet as mx
from mxnet import gluon

HAS_QUANTIZERS = "no change, as it has quantizers of its own"
EMBEDDING = "Embedding"


@dataclass
class Additions:
    """What a layer gets."""

    weight_quantizer: LearnedQuantizer | None = None
    input_quantizers: dict[int, LearnedQuantizer] = field(default_factory=dict)
    """By the number of the call. Any other call takes the widest."""
    input_gain: gluon.Parameter | None = None
    bias: gluon.Parameter | None = None


class StoredNames(NamedTuple):
    """Patterns for the keys of a site's additions, in a file from ``save_parameters``."""

    weight_quantizer: str
    input_quantizer: str
    """It has a group for the number of the call."""
    input_gain: str
    bias: str


@dataclass(eq=False)
class Site(ABC):
    """Something with weights."""

    name: str
    block: gluon.Block
    """The layer, or the `SymbolBlock` that holds it."""
    obstacle: str
    """Why it can't be quantized, if so."""
    op: str = ""
    attributes: Mapping[str, str] = field(default_factory=dict)
    weight: gluon.Parameter | None = None
    bias: gluon.Parameter | None = None
    has_bias: bool = False
    """It may also be computed."""
    label: str = ""
    """The start of its new parameters' names. Layers may have the same name, but those may not."""

    @property
    def reads(self) -> int:
        """How many of the model's uses of its weights are its own."""
        return 1

    @property
    def step_axis(self) -> int:
        """That of the weights which runs over the filters."""
        if self.op != "Deconvolution":
            return 0
        assert self.weight is not None
        shape = self.weight.shape
        return self.geometry((shape[0],) * len(shape)).step_axis

    @abstractmethod
    def stored_names(self, path: str) -> StoredNames:
        """`path` leads to the block, and is empty or ends in a dot."""

    @abstractmethod
    def install(self, additions: Additions) -> None: ...

    def compute(self, x: Any, weight: Any, bias: Any, **options: str) -> Any:
        """The layer's product, of arrays or symbols that are not NumPy's kind."""
        function = getattr(mx.sym if isinstance(x, mx.sym.Symbol) else mx.nd, self.op)
        if self.op != EMBEDDING:
            options["no_bias"] = str(bias is None)
        operands = (x, weight) if bias is None else (x, weight, bias)
        return function(*operands, **{**self.attributes, **options})

    def geometry(self, input_shape: Shape) -> Geometry:
        assert self.weight is not None
        settings = read_settings(self.op, self.attributes)
        return Geometry.of(self.op, settings, self.weight.shape, input_shape)


class Call(NamedTuple):
    site: Site
    number: int
    """Among the site's calls in one pass."""


@dataclass(frozen=True)
class Arrival:
    """A run of the model has reached a layer, and waits for its product."""

    call: Call
    x: Any
    bias: Any
    source: Value | None = None
    """The input in the model's graph, if there is one."""
    residual: Any = None
    """What is then added to the product times `scale`."""
    scale: Any = 1.0

    def in_float(self) -> Any:
        site = self.call.site
        assert site.weight is not None
        return site.compute(self.x, site.weight.data(self.x.context).as_nd_ndarray(), self.bias)


Run = Generator[Arrival, Any, list[Any]]
"""It is sent each product, and returns the model's outputs."""


class Runner(Protocol):
    """Runs a model on a batch, with a halt at every layer that can be quantized."""

    def start(self, inputs: list[Any]) -> Run: ...

    def ends(self, inputs: list[Any]) -> tuple[set[Site], set[Site]]:
        """The layers that read an input, and those that give an output."""


def complete(run: Run, product: Callable[[Arrival], Any] = Arrival.in_float) -> list[Any]:
    try:
        arrival = next(run)
        while True:
            arrival = run.send(product(arrival))
    except StopIteration as end:
        return list(end.value)
    finally:
        run.close()
