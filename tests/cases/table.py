"""What a case table holds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import mxops

import numpy as np

FLOATS = ("float16", "float32", "float64")
NUMBERS = (*FLOATS, "int8", "uint8", "int32", "int64")
INF, NAN = np.inf, np.nan
LENGTHS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 67, 129)
"""Around the vector widths of all instruction sets and dtypes."""


def epsilon(dtype):
    """That of the type that is computed in."""
    return np.finfo(np.result_type(dtype, np.float32)).eps


def storage_error(values, dtype):
    """What storing a computed value can lose: nothing, except in float16 and below the normals."""
    limits = np.finfo(dtype)
    relative = limits.eps / 2 if limits.eps > epsilon(dtype) else 0
    return np.maximum(relative * np.abs(values), np.longdouble(limits.tiny) * limits.eps / 2)


class Case:
    def __init__(self, shape, **params):
        self.shape, self.params = shape, params

    def __repr__(self):
        settings = (f"{name}={value}" for name, value in self.params.items())
        return "-".join(["x".join(map(str, self.shape)), *settings]).replace(" ", "")


class Bad(Case):
    """A call that must be refused with a message that matches `words`."""

    def __init__(self, words, shape, dtype="float32", **params):
        super().__init__(shape, **params)
        self.words, self.dtype = words, dtype


class Known(Case):
    """Values worked out by hand. `gradient` is that of x, for the sum of the output."""

    def __init__(self, x, output=None, gradient=None, dtype="float32", others=(), **params):
        self.x = np.array(x, dtype)
        self.inputs = [self.x, *(np.array(other, dtype) for other in others)]
        super().__init__(self.x.shape, **params)
        self.output, self.gradient = output, gradient


@dataclass
class Table:
    name: str
    forward: Callable
    """``forward(*inputs, **params)`` in NumPy, on long doubles or integers."""
    backward: Callable
    """``backward(g, *inputs, **params)``. A tuple if there are several inputs."""
    cases: list
    """The first is the one that every execution mode runs."""
    of_length: Callable
    """Cases whose vectorised loops have the given length."""
    large: list
    """Cases that take several threads and chunks."""
    empty: list
    bad: list = field(default_factory=list)
    known: list = field(default_factory=list)
    dtypes: tuple = FLOATS
    inputs: int = 1
    other_inputs: Callable = None
    """``other_inputs(random, x, **params)``, if those after the first aren't drawn like it."""
    ulps: int = 0
    """Relative error, in units of `epsilon`."""
    is_derivative: Callable = lambda **params: params.get("grad") != "ste"
    forward_slack: Callable = lambda *inputs, dtype, **params: 0
    backward_slack: Callable = lambda g, *inputs, dtype, **params: 0
    """Extra absolute error per element, where terms cancel or the definition leaves room. A tuple
    for several gradients."""
    nearest_gradient: Callable = None
    """For a random gradient, ``nearest_gradient(found, expected, times, **params)``: of the values
    that the mean of so many draws can have, the nearest to the one found."""

    def __repr__(self):
        return self.name

    @property
    def op_type(self):
        return f"mxops_{self.name}"

    @property
    def function(self):
        return getattr(mxops, self.name)

    @property
    def block(self):
        return getattr(mxops.nn, self.name.title().replace("_", ""))


def elementwise_shapes(**params):
    """The `of_length`, `large` and `empty` entries of an operator that keeps any shape."""
    return {
        "of_length": lambda n: [Case((n,), **params)],
        "large": [Case((7, 10007), **params)],
        "empty": [Case((0,), **params), Case((2, 0, 3), **params)],
    }


def spread(g, x, axis):
    """The gradient that reaches each reduced value, with all axes kept."""
    if g.shape == x.shape:
        return g.sum(axis, keepdims=True, dtype=np.result_type(g, np.int64))
    return g.reshape(x.sum(axis, keepdims=True).shape)


def channels_first(reference):
    """Lets a reference for channels-first arrays take `layout`."""

    def with_layout(*arrays, layout=None, **params):
        if layout is None or layout[1] == "C":
            return reference(*arrays, **params)
        return np.moveaxis(reference(*(np.moveaxis(a, -1, 1) for a in arrays), **params), 1, -1)

    return with_layout


def phases(factor, rank):
    """The factor per spatial axis, and an index for each offset within a tile, in C order."""
    factors = np.broadcast_to(factor, rank - 2).tolist()
    return factors, [
        (..., *(slice(start, None, step) for start, step in zip(offset, factors)))
        for offset in np.ndindex(*factors)
    ]
