"""Flags and arguments that several verbs share."""

import argparse
from pathlib import Path

from tilewright_runtime import UsageError


def add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", type=Path, help="a .vmfb file from `tilewright compile`")


def existing_program(args: argparse.Namespace) -> Path:
    if not args.program.exists():
        raise UsageError(f"no such file: {args.program}")
    return args.program


def add_pass_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", help="host (the default), or one of `tilewright targets`")
    parser.add_argument(
        "--place",
        action="append",
        default=[],
        metavar="PATTERN=TARGET",
        help="run the submodules whose paths match there, as in 'layers.*=vulkan'; may be repeated",
    )
    parser.add_argument(
        "--precision",
        choices=["exact", "bf16"],
        default="exact",
        help="bf16 rounds the inputs of products and convolutions, and sums in f32",
    )
    parser.add_argument(
        "--weights",
        choices=["int8", "int4", "fp8"],
        help="quantize the weights of products, convolutions and embeddings",
    )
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
