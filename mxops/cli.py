"""The ``mxops`` command."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import mxops
from mxops._core import Shape
from mxops._graph.running import cause_of
from mxops._selfcheck import run_checks
from mxops.export._checkpoint import export_checkpoint
from mxops.export._steps import TARGETS

import mxnet as mx


def _named_shape(text: str) -> tuple[str, Shape]:
    match = re.fullmatch(r"(.+):[ (\[]*([0-9]+(?: *[,x] *[0-9]+)*)[ ,)\]]*", text)
    if match is None:
        raise argparse.ArgumentTypeError(
            f"expected a name and a shape, like data:1,3,32,32: {text}"
        )
    return match[1], tuple(map(int, re.split("[,x]", match[2])))


def _named_axes(text: str) -> tuple[str, Shape]:
    match = re.fullmatch(r"(.+):[ (\[]*(-?[0-9]+(?: *, *-?[0-9]+)*)[ ,)\]]*", text)
    if match is None:
        raise argparse.ArgumentTypeError(f"expected a name and axes, like data:2,3: {text}")
    return match[1], tuple(map(int, match[2].split(",")))


def _merged(named_axes: Sequence[tuple[str, Shape]]) -> dict[str, Shape]:
    merged: dict[str, Shape] = {}
    for name, axes in named_axes:
        merged[name] = merged.get(name, ()) + axes
    return merged


def _import_file(path: str) -> None:
    """Under a name of its own, since ``operator.py`` would be taken for Python's module."""
    spec = importlib.util.spec_from_file_location(f"mxops_imported_{Path(path).stem}", path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _import(module: str) -> None:
    """From the working folder too, as ``python -m`` would."""
    is_file = module.endswith(".py")
    sys.path.insert(0, str((Path(module).parent if is_file else Path()).absolute()))
    try:
        (_import_file if is_file else importlib.import_module)(module)
    except Exception as error:  # It is the user's code.
        raise ImportError(f"--import {module}: {type(error).__name__}: {error}") from error


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="mxops", description="Operators for MXNet 1.9.1.")
    parser.add_argument("--version", action="version", version=f"mxops {mxops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("check", help="describe this installation, and test every operator on it")
    export = commands.add_parser("export", help="make a checkpoint run without mxops, or packed")
    export.add_argument("prefix", help="reads PREFIX-symbol.json and PREFIX-<epoch>.params")
    export.add_argument("--epoch", type=int, default=0, help="default: 0")
    export.add_argument(
        "--input",
        type=_named_shape,
        action="append",
        default=[],
        metavar="NAME:SHAPE",
        help="such as data:1,1,28,28; once for each input",
    )
    export.add_argument(
        "--dynamic-axes",
        type=_named_axes,
        action="append",
        default=[],
        metavar="NAME:AXES",
        help="such as data:2,3; leaves these extents free, like the batch size",
    )
    export.add_argument("--to", choices=TARGETS, required=True)
    export.add_argument(
        "--fold",
        action="store_true",
        help="for builtin: quantize weights once, and fold steps into them",
    )
    export.add_argument(
        "--word-bits", type=int, choices=(32, 64), help="refuses a BMXNet file with other words"
    )
    export.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or a .py file that defines your own operators",
    )
    export.add_argument(
        "--no-verify", action="store_true", help="don't run the result against the original"
    )
    export.add_argument(
        "--out",
        required=True,
        help="the symbol or ONNX file to write; a prefix if there are new parameters too",
    )
    export.add_argument(
        "--force", action="store_true", help="replace files even if no export wrote them"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command == "check":
        return 0 if run_checks() else 1
    try:
        for module in args.modules:
            _import(module)
        report = export_checkpoint(
            args.prefix,
            args.epoch,
            dict(args.input),
            args.to,
            args.out,
            dynamic_axes=_merged(args.dynamic_axes),
            fold=args.fold,
            verified=not args.no_verify,
            force=args.force,
            word_bits=args.word_bits,
        )
    except OSError as error:
        print(f"mxops export: {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    except (ValueError, ImportError, mx.MXNetError) as error:
        print(f"mxops export: {cause_of(error)}", file=sys.stderr)
        return 1
    print(*report, sep="\n")
    return 0
