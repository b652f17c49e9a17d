"""The kinds of command-line option that the examples share."""

from __future__ import annotations

import argparse
import math


def count(text: str) -> int:
    if int(text) < 0:
        raise argparse.ArgumentTypeError("must not be negative")
    return int(text)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def seed(text: str) -> int:
    if not 0 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be from 0 to {2**31 - 1}")
    return int(text)


def rate(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be finite and not negative")
    return float(text)


def add_bits(parser: argparse.ArgumentParser, **defaults: int) -> None:
    """``weight=2`` adds ``--weight-bits``."""
    for name, default in defaults.items():
        parser.add_argument(
            f"--{name}-bits",
            type=int,
            choices=[*range(1, 17), 32],
            default=default,
            metavar="N",
            help=f"1 to 16, or 32 for float; default: {default}",
        )
