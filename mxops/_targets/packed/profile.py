"""How each step of a packed graph runs on this machine, and for how long."""

from __future__ import annotations

from statistics import median

from mxops._graph import Graph
from mxops._runtime import engine
from mxops.ops.program import ProgramProp

import numpy as np

CALLS = 5


def profile(graph: Graph) -> list[str]:
    lines = []
    for node in graph:
        if not isinstance(program := node.operator, ProgramProp):
            continue
        *data, numbers = node.inputs
        shapes = [value.shapes[0] for value in data]
        inputs = [np.random.default_rng(0).random(shape, np.float32) for shape in shapes]
        arguments = program.steps, np.asarray(numbers.constant), inputs, program.images(shapes)
        calls = [engine.run(*arguments)[1] for _ in range(CALLS)]
        for place, (name, step) in enumerate(program.named(calls[0])):
            milliseconds = 1e3 * median(steps[place].seconds for steps in calls)
            # A layer that a pooling draws its rows from has no time of its own.
            time = f"{milliseconds:.3f} ms" if milliseconds else "with next"
            lines.append(f"{time:>11}  {step.method.decode():9}  {name}")
    return lines
