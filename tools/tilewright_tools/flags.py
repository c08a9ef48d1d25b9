"""Flags and arguments that several verbs share."""

import argparse
import math
from pathlib import Path

from tilewright_runtime import UsageError


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a .vmfb file from `tilewright compile`")
    parser.add_argument(
        "--target",
        metavar="CPU",
        help="of a file for several CPUs, the one to use; default: the best that runs here",
    )


def existing_program(args: argparse.Namespace) -> Path:
    if not args.program.exists():
        raise UsageError(f"no such file: {args.program}")
    return args.program


def add_inputs(parser: argparse.ArgumentParser, meaning: str, metavar: str = "X") -> None:
    parser.add_argument("--input", action="append", default=[], metavar=metavar, help=meaning)


def add_arrays(parser: argparse.ArgumentParser) -> None:
    add_inputs(
        parser, "a .npy file, an .npz of inputs by name, or a SPEC like 4x128xf32 for random values"
    )


def add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="for hf:, the tokens that the cache holds; default: 2048, or the model's limit",
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--threads", type=positive, metavar="N", help="default: all usable cores")


def add_timing_flags(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add_arrays(parser)
    add_threads(parser)
    add_seconds(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def add_seconds(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--seconds",
        type=positive_number,
        default=1.0,
        metavar="S",
        help="how long to call for; default: 1",
    )


def check_output(output: Path | None, source: Path) -> None:
    """Before the work, not after it."""
    if output is None:
        return
    if not output.parent.is_dir():
        raise UsageError(f"cannot write {output}: there is no folder {output.parent}")
    if output.is_dir():
        raise UsageError(f"cannot write {output}: it is a folder")
    if output.exists() and source.exists() and output.samefile(source):
        raise UsageError(f"the output would overwrite the source, {source}")


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    """Those that decide which kernels a model has."""
    parser.add_argument(
        "--target", help="host (the default), one of `tilewright targets`, or CPUs joined by commas"
    )
    parser.add_argument(
        "--precision",
        choices=["exact", "bf16"],
        default="exact",
        help="bf16 rounds the inputs of matmuls and convolutions, and accumulates in f32",
    )
    parser.add_argument(
        "--weights",
        choices=["int8", "int4", "fp8"],
        help="quantize the weights of matmuls, convolutions and embeddings",
    )


def add_build_flags(parser: argparse.ArgumentParser) -> None:
    add_code_flags(parser)
    parser.add_argument(
        "--place",
        action="append",
        default=[],
        metavar="PATTERN=TARGET",
        help="run the submodules whose paths match there, as in 'layers.*=vulkan'; may be repeated",
    )
    parser.add_argument(
        "--tuning",
        type=Path,
        metavar="LOG",
        help="apply the schedules that `tilewright tune` found",
    )


def add_pass_flags(parser: argparse.ArgumentParser) -> None:
    add_build_flags(parser)
    parser.add_argument(
        "--print-ir-after-all",
        action="store_true",
        help="print the IR to standard error after each pass, ours and IREE's",
    )
    parser.add_argument(
        "--print-ir-after",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="PASS",
        help="print it after this pass; may be repeated",
    )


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
