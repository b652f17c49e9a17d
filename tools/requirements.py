"""Prints the requirements that pyproject.toml states for mxops with one extra, a line each."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Iterator
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

STATED = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())


def of_extra(extra: str) -> Iterator[str]:
    for requirement in STATED["project"]["optional-dependencies"][extra]:
        if own := re.fullmatch(r"mxops\[(.*)\]", requirement):
            for included in own[1].split(","):
                yield from of_extra(included)
        else:
            yield requirement


def of_the_build() -> list[str]:
    """Without MXNet, whose two wheels overwrite each other. An extra chooses one."""
    return [each for each in STATED["build-system"]["requires"] if not each.startswith("mxnet")]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extra")
    parser.add_argument("--build", action="store_true", help="add what compiling needs")
    options = parser.parse_args()
    # The core's are among them, so that nothing that is installed for the extra moves NumPy.
    core = STATED["project"]["dependencies"]
    print(*core, *of_extra(options.extra), *(of_the_build() if options.build else ()), sep="\n")
