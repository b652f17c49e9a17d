"""Prints the requirements of the installed mxops with one extra, a line each."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from importlib.metadata import requires


def requirements(extra: str) -> Iterator[str]:
    """The core's are among them, so that nothing that is installed for the extra moves NumPy."""
    for line in requires("mxops") or ():
        requirement, _, marker = line.partition(";")
        if "extra" not in marker:
            yield line
        elif f'extra == "{extra}"' in marker:
            own = re.fullmatch(r"mxops\[(.*)\]", requirement.strip())
            for included in own[1].split(",") if own else ():
                yield from requirements(included)
            if not own:
                yield requirement


if __name__ == "__main__":
    print(*dict.fromkeys(requirements(sys.argv[1])), sep="\n")
