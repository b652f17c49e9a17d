"""What every export does, from Python and from the command alike."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path

from mxops._graph import Graph
from mxops._graph.files import refuse_folder
from mxops._passes.health import check_parameters
from mxops._targets.builtin import export_builtin, export_folded
from mxops._targets.marks import is_replaceable
from mxops._targets.onnx import export_onnx
from mxops._targets.packed import export_packed
from mxops._targets.result import Export
from mxops._verify import verify
from mxops._verify.costs import compare_costs

Target = Callable[[Graph], Export]

TARGETS: Mapping[str, Target] = {
    "builtin": export_builtin,
    "onnx": export_onnx,
    "packed": export_packed,
}
FOLDING_TARGETS: Mapping[str, Target] = {**TARGETS, "builtin": export_folded}
"""With ``--fold``. The other targets always fold."""


def run_target(target: Target, model: Graph, verified: bool) -> tuple[Export, list[str]]:
    """The export, and what there is to say about it."""
    check_parameters(model)
    export = target(model)
    return export, [*export.notes, *(verify(model, export) if verified else [])]


def costs_of(target: Target, model: Graph, export: Export) -> list[str]:
    return [*export.breakdown(), *compare_costs(model, export)] if target is export_packed else []


def files_of(
    export: Export, out: str | os.PathLike[str], force: bool, sources: Iterable[Path] = ()
) -> dict[Path, bytes]:
    """Raises ValueError if writing them would lose something."""
    refuse_folder(out)
    contents = export.files(Path(out))
    require_replaceable(contents, force, sources)
    return contents


def require_replaceable(paths: Collection[Path], force: bool, sources: Iterable[Path]) -> None:
    for path in paths:
        path.parent.stat()
    for source in sources:
        if any(path.exists() and path.samefile(source) for path in paths):
            raise ValueError(f"--out would overwrite the input {source}")
    for path in () if force else paths:
        if not is_replaceable(path):
            raise ValueError(
                f"{path} exists, and no export wrote it; choose another name, or replace it with "
                "--force (force=True)"
            )
