"""Rewrites the entries in docs/operators.md from the operators' classes and functions."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import mxops
from mxops._runtime import bridge

PAGE = Path(__file__).parent.parent / "docs" / "operators.md"
MARK = "<!-- From here on, written by tools/reference.py. -->\n"


def entry(name: str, prop: Any) -> str:
    function = getattr(mxops, name)
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "name"]
    kinds = prop.parameter_kinds()
    description = (inspect.getdoc(function) or "").replace("``", "`")
    facts = [f"- `{p.name}`: {kinds[p.name].accepts}" for p in plain if p.name in kinds]
    facts.append(f"- dtypes: {', '.join(prop.dtypes)}")
    facts.append(f"- block: `mxops.nn.{name.title().replace('_', '')}`")
    signature = f"`mxops.{name}{inspect.Signature(plain)}`"
    return "\n".join(["", f"### {name}", "", signature, "", description, "", *facts, ""])


def page() -> str:
    ours = {k.removeprefix("mxops_"): v for k, v in bridge.operators.items() if "mxops_" in k}
    entries = "".join(entry(name, ours[name]) for name in sorted(ours))
    return PAGE.read_text().partition(MARK)[0] + MARK + entries


if __name__ == "__main__":
    PAGE.write_text(page())
