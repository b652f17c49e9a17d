"""What a topic is: a module that says its process settings, measures, and makes one short table."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from typing import NamedTuple, Protocol

from timing import Samples

ONE_THREAD = {"OMP_NUM_THREADS": "1"}
TWO_THREADS = {"OMP_NUM_THREADS": "2"}
# The allocator keeps what is freed, so that no contender pays for page faults.
WARM_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
# It hands back all but small blocks, so that the peak is the peak of what is in use.
LEAN_HEAP = {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
FOLDER_VARIABLES = {"models": "MXOPS_BENCH_MODELS", "photos": "MXOPS_BENCH_PHOTOS"}
"""By flag: how a topic's process learns of the folders that the user named."""
PREPARED = "MXOPS_BENCH_PREPARED"
"""Names a folder in which the processes of a run share the models that they have made."""


class Case(NamedTuple):
    name: str
    samples: Mapping[str, Samples]
    """By contender, as `race` returns them. What is measured once is a list of one."""
    unit: str = "s"


Results = Mapping[str, Mapping[str, Samples]]
"""The samples of all of a topic's processes, by the case's name and then the contender's."""


class Table(NamedTuple):
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""
    """Joins the caption, which names the processor."""


class Topic(Protocol):
    """A topic may also have `chart(results) -> Figure`, which is saved as benchmarks.png."""

    TITLE: str
    """The heading of its section in docs/benchmarks.md."""
    PROCESSES: list[dict[str, str]]
    """`measure` runs in a new process under each of these sets of environment variables."""

    def measure(self) -> Iterable[Case]: ...

    def table(self, results: Results) -> Table: ...


def number(value: float) -> str:
    """No more digits than a timing can hold."""
    return f"{value:.{2 if value < 2 else 1 if value < 20 else 0}f}"


def span(values: Iterable[float]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(number, ordered[:1] + ordered[-1:])))


def duration(samples: Samples) -> str:
    seconds = median(samples)
    scale, unit = (1e6, "µs") if seconds < 1e-4 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{number(scale * seconds)} {unit}"
