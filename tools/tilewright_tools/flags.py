"""The flags of a compilation, which several verbs share."""

import argparse
from pathlib import Path

from tilewright_runtime.command.flags import positive


def add_context(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="for hf:, the tokens that the cache holds; default: 2048, or the model's limit",
    )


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
