"""Writes a topic's results into the page, the CSV file and the chart of a folder."""

from __future__ import annotations

import csv
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import mxops
from mxops._runtime import backend

from timing import spread
from topic import Case, Table, Topic

COLUMNS = ("topic", "case", "contender", "median", "unit", "spread")
TABLE_AND_CAPTION = re.compile(r"(?:^\|.*\n)+\n<sub>.*</sub>\n", re.MULTILINE)


def machine() -> str:
    cpu = re.findall(r"(?:model name|cpu family)\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{cpu[1]} (family {cpu[0]}), {os.cpu_count()} cores, {backend.current()} kernels, "
        f"mxops {mxops.__version__}, Python {platform.python_version()}."
    )


def markdown(table: Table) -> str:
    lines = [table.headings, ["---"] * len(table.headings), *table.rows]
    caption = f"{machine()} {table.note}".strip()
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n<sub>{caption}</sub>\n"


def with_table(page: str, title: str, table: str) -> str:
    """Replaces the table under that heading, or adds one. The words around it stay."""
    heading = f"## {title}\n"
    sections = re.split(r"^(?=## )", page, flags=re.MULTILINE)
    if not any(section.startswith(heading) for section in sections):
        sections.append(heading)
    for index, section in enumerate(sections):
        if section.startswith(heading):
            replaced, count = TABLE_AND_CAPTION.subn(lambda _: table, section, 1)
            sections[index] = replaced if count else f"{section.rstrip()}\n\n{table}"
    return "\n".join(f"{section.rstrip()}\n" for section in sections if section)


def _replace_rows(path: Path, name: str, cases: Sequence[Case]) -> None:
    _, *old = csv.reader(path.read_text().splitlines()) if path.exists() else [COLUMNS]
    rows = [row for row in old if row[0] != name]
    for case in cases:
        for contender, samples in case.samples.items():
            varies = f"{spread(samples):.2f}" if len(set(samples)) > 1 else ""
            rows.append([name, case.name, contender, f"{median(samples):.4g}", case.unit, varies])
    with path.open("w") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerows([COLUMNS, *sorted(rows, key=lambda row: row[0])])


def write(folder: Path, name: str, topic: Topic, cases: Sequence[Case]) -> str:
    """Leaves other topics' results as they are, and returns the table."""
    results = {case.name: case.samples for case in cases}
    table = markdown(topic.table(results))
    page = folder / "benchmarks.md"
    page.write_text(with_table(page.read_text() if page.exists() else "", topic.TITLE, table))
    _replace_rows(folder / "benchmarks.csv", name, cases)
    if hasattr(topic, "chart"):
        topic.chart(results).savefig(folder / "benchmarks.png")
    return table
