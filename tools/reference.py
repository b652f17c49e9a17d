"""Rewrites the entries in docs/operators.md from the operators' classes and functions."""

from __future__ import annotations

import inspect
from itertools import starmap
from pathlib import Path
from typing import Any

from mxops._core import FLOATS, registry

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
IN_THE_CONVENTIONS = ("grad", "layout")
FLAG = "True or False"
"""A flag's default in the signature says as much."""
MARK = "<!-- From here on, written by tools/reference.py. -->\n"


def entry(function: Any, prop: Any) -> str:
    name = function.__name__
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "name"]
    kinds = prop.parameter_kinds()
    description = (inspect.getdoc(function) or "").replace("``", "`")
    listed = (p.name for p in plain if p.name in kinds and p.name not in IN_THE_CONVENTIONS)
    accepted = {key: kinds[key].accepts for key in listed}
    facts = [f"- `{key}`: {words}" for key, words in accepted.items() if words != FLAG]
    facts += ["- It takes integers too."] * (prop.dtypes != FLOATS)
    signature = f"`mxops.{name}{inspect.Signature(plain)}`"
    return (
        "\n".join(["", f"### {name}", "", signature, "", description, "", *facts]).rstrip() + "\n"
    )


def page() -> str:
    entries = "".join(starmap(entry, registry.public_functions().items()))
    return PAGE.read_text().partition(MARK)[0] + MARK + entries


if __name__ == "__main__":
    PAGE.write_text(page())
