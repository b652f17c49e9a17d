"""What `convert`, `quantize` and `summary` print alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

FIRST_LAYER = "the first layer"
LAST_LAYER = "the last layer"
NAMED_IN_SKIP = "named in skip"


def print_table(table: Sequence[Sequence[str]], text_columns: int) -> None:
    """The columns after the text hold numbers."""
    widths = [max(map(len, column)) for column in zip(*table)]
    for line in table:
        cells = [
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(line, widths))
        ]
        print("  ".join(cells).rstrip())


def print_left_in_float(reasons: Iterable[tuple[str, str]]) -> None:
    print("Left in float:")
    print("\n".join(f"  {name}: {reason}" for name, reason in reasons) or "  nothing")


def unknown_name(argument: str, name: object, layers: Iterable[str]) -> ValueError:
    return ValueError(
        f"{argument} names no block of this net: {name!r}. It takes 'first', 'last', or a name or "
        f"path; the layers are {', '.join(layers)}"
    )
