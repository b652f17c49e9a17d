"""The ``mxops`` command."""

from __future__ import annotations

import argparse
import importlib.util
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mxops
from mxops._core import Shape
from mxops._graph.running import cause_of
from mxops._quantizing import QUANTIZED_TARGETS, quantize_checkpoint
from mxops._selfcheck import run_checks
from mxops._sources import Source
from mxops.export._checkpoint import export_checkpoint
from mxops.export._steps import TARGETS

import mxnet as mx

DESCRIPTIONS = {
    "quantize": """Makes a float checkpoint small and fast, with no training.

It fits a low-bit copy to some dozens of typical inputs, verifies the result,
and prints its closeness to float, its size and its time. For example:

  mxops quantize model --input data:1,3,224,224 --data photos/ --std 255 --out small

In Python, mxops.load("small") opens the result.""",
    "export": """Converts a checkpoint to stock MXNet, ONNX or a packed model.

It writes the result only if that agrees with the original. For example:

  mxops export model --input data:1,3,224,224 --to onnx --out model.onnx""",
    "check": "Describes this installation, and tests every operator and the engine on it.",
}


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


def _numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("()[] ").split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected numbers, like 58.4,57.1,57.4: {text}") from None


def _widths(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"W([0-9]+)A([0-9]+)", text.upper())
    if match is None:
        raise argparse.ArgumentTypeError(f"expected bits of weights and inputs, like W4A6: {text}")
    return int(match[1]), int(match[2])


def _add_checkpoint_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    add("prefix", help="reads PREFIX-symbol.json and PREFIX-<epoch>.params")
    add("--epoch", type=int, default=0, help="default: 0")
    add(
        "--input",
        type=_named_shape,
        metavar="NAME:SHAPE",
        help="such as data:1,1,28,28; once for each input",
        **repeated,
    )
    add(
        "--dynamic-axes",
        type=_named_axes,
        metavar="NAME:AXES",
        help="such as data:2,3; leaves these extents free, like the batch size",
        **repeated,
    )
    add(
        "--import",
        dest="modules",
        metavar="MODULE",
        help="a module or a .py file that defines your own operators",
        **repeated,
    )
    add("--out", required=True, help="the file to write, or the prefix of a new checkpoint")
    add("--force", action="store_true", help="replace files even if no export wrote them")


def _add_export_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    targets = "builtin runs on stock MXNet, and packed on integers wherever mxops is imported"
    add("--to", choices=TARGETS, required=True, help=targets)
    add("--fold", action="store_true", help="for builtin: quantize weights once, and fold steps in")
    add("--word-bits", type=int, choices=(32, 64), help="refuses a BMXNet file with other words")
    add("--no-verify", action="store_true", help="don't run the result against the original")


def _add_data_arguments(command: argparse.ArgumentParser, required: bool) -> None:
    add = command.add_argument
    forms = "a folder of pictures, a .npy, or a .npz with an array for each input"
    purpose = "" if required else "; lets an ONNX model run on integers throughout"
    add("--data", type=Path, required=required, help=f"typical inputs: {forms}{purpose}")
    add("--mean", type=_numbers, help="a picture becomes (pixel - mean) / std; default: 0")
    add("--std", type=_numbers, help="one, or one per channel: 255 for 0 to 1, 1 for raw pixels")
    add("--bgr", action="store_true", help="the model takes pictures as BGR, not as RGB")


def _add_quantize_arguments(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    widths = "of weights and activations; W4A6 is faster and half the size; default: W8A8"
    add("--bits", type=_widths, default="W8A8", help=widths)
    add(
        "--to",
        choices=QUANTIZED_TARGETS,
        default="packed",
        help="simulated is a checkpoint to train on; default: packed",
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mxops",
        description="Makes MXNet 1.9.1 models small and fast. Start with: mxops quantize --help",
    )
    parser.add_argument("--version", action="version", version=f"mxops {mxops.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    quantize, export, _ = (
        commands.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        for name, description in DESCRIPTIONS.items()
    )
    for command in (quantize, export):
        _add_checkpoint_arguments(command)
        _add_data_arguments(command, required=command is quantize)
    _add_quantize_arguments(quantize)
    _add_export_arguments(export)
    return parser


def _run(args: argparse.Namespace) -> list[str]:
    for module in args.modules:
        _import(module)
    common = args.prefix, args.epoch, dict(args.input), args.to, args.out
    options: dict[str, Any] = {"dynamic_axes": _merged(args.dynamic_axes), "force": args.force}
    source = args.data and Source(args.data, args.mean, args.std, args.bgr)
    if not source and (args.mean or args.std or args.bgr):
        raise ValueError(
            "--mean, --std and --bgr describe the pictures of --data, which is missing"
        )
    if args.command == "quantize":
        return quantize_checkpoint(*common, source, args.bits, **options)
    options.update(fold=args.fold, verified=not args.no_verify, word_bits=args.word_bits)
    return export_checkpoint(*common, data=source, **options)


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command == "check":
        return 0 if run_checks() else 1
    try:
        report = _run(args)
    except OSError as error:
        print(f"mxops {args.command}: {error.filename}: {error.strerror}", file=sys.stderr)
        return 1
    except (ValueError, ImportError, mx.MXNetError) as error:
        print(f"mxops {args.command}: {cause_of(error)}", file=sys.stderr)
        return 1
    print(*report, sep="\n")
    return 0
