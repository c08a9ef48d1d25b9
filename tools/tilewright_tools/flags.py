"""The flags of a compilation, which several verbs share."""

import argparse
from dataclasses import replace
from pathlib import Path

from tilewright.calibration.calibrator import calibrator_for
from tilewright.core.options import EXACT, Options, parse_patterns, parse_places
from tilewright.frontend.caching import CACHE_TYPES, Caching
from tilewright.schedule.tuning_choices import read_choices
from tilewright.schemes import values_of
from tilewright_runtime.command.flags import positive


def add_caching(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=positive,
        metavar="N",
        help="for hf:, the most tokens of a sequence; default: 2048, or the model's limit",
    )
    parser.add_argument(
        "--streams",
        type=positive,
        metavar="N",
        help="for a model that decodes: the N prompts or windows of sound that can share a step",
    )
    parser.add_argument(
        "--cache",
        type=str.lower,
        choices=CACHE_TYPES,
        help="the type of its keys and values; default: f32",
    )


def caching(args: argparse.Namespace) -> Caching:
    return Caching(args.context, args.streams, args.cache)


def add_code_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that decide which kernels a model has."""
    parser.add_argument(
        "--target", help="host (the default), one of `tilewright targets`, or CPUs joined by commas"
    )
    parser.add_argument(
        "--precision",
        choices=[EXACT, *values_of("precision")],
        default=EXACT,
        help="the type that matmuls and convolutions multiply; they accumulate in 32 bits",
    )
    parser.add_argument(
        "--weights",
        choices=values_of("weights"),
        help="quantize the weights of matmuls, convolutions and embeddings",
    )
    parser.add_argument(
        "--calibration",
        type=Path,
        metavar="PATH",
        help="a file or folder of examples to choose the integers by: arrays, or text or sound",
    )
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="exempt the submodules that match from --precision and --weights; may be repeated",
    )


def code_options(args: argparse.Namespace) -> Options:
    return Options(
        args.target,
        precision=args.precision,
        weights=args.weights,
        calibration=calibrator_for(args.calibration),
        exclude=parse_patterns(args.exclude),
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


def build_options(args: argparse.Namespace) -> Options:
    place, tuning = parse_places(args.place), read_choices(args.tuning)
    return replace(code_options(args), place=place, tuning=tuning)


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


def pass_options(args: argparse.Namespace) -> Options:
    after_all, after = args.print_ir_after_all, tuple(args.print_ir_after)
    return replace(build_options(args), print_after_all=after_all, print_after=after)
