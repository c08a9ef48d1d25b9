"""Flags and arguments that several verbs share."""

import argparse
import math
from pathlib import Path

from tilewright_runtime import Program, UsageError, load
from tilewright_runtime.format.signature import choose_entry


def add_program(
    parser: argparse.ArgumentParser,
    target: str = "of a file for several CPUs, the one to use; default: the best that runs here",
) -> None:
    parser.add_argument("program", type=Path, help="a .vmfb file from `tilewright compile`")
    parser.add_argument("--target", metavar="CPU", help=target)


def add_entry(
    parser: argparse.ArgumentParser, meaning: str = "of several entry points, the one to call"
) -> None:
    parser.add_argument("--entry", metavar="NAME", help=meaning)


def load_program(args: argparse.Namespace, check_weights: bool | None = None) -> Program:
    path = existing_program(args)
    return load(path, args.threads, check_weights=check_weights, target=args.target)


def load_entry(args: argparse.Namespace, check_weights: bool | None = None) -> Program:
    program = load_program(args, check_weights)
    return program[choose_entry(args.entry, program.entries)]


def existing_program(args: argparse.Namespace) -> Path:
    if not args.program.exists():
        raise UsageError(f"no such file: {args.program}")
    return args.program


def add_inputs(parser: argparse.ArgumentParser, meaning: str, metavar: str = "X") -> None:
    parser.add_argument("--input", action="append", default=[], metavar=metavar, help=meaning)


def add_call_flags(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add_entry(parser)
    add_inputs(
        parser, "a .npy file, an .npz of inputs by name, or a SPEC like 4x128xf32 for random values"
    )
    add_threads(parser)


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="default: all usable cores")


def add_timing_flags(parser: argparse.ArgumentParser) -> None:
    add_call_flags(parser)
    add_seconds(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_seconds(parser: argparse.ArgumentParser) -> None:
    meaning = "how long to call for; default: 1"
    parser.add_argument("--seconds", type=positive_number, default=1.0, metavar="S", help=meaning)


def check_output(output: Path | None, source: Path) -> None:
    """Refuses an output that cannot be written or is the source, before any work is done."""
    if output is None:
        return
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise UsageError(f"cannot write {output}: it is a folder")
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(f"the output would overwrite the source, {source}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, got '{text}'")
    return int(text)


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number, got '{text}'")
