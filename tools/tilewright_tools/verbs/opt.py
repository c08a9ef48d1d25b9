import argparse
import sys
from pathlib import Path

from tilewright import pipeline
from tilewright.core.unit import Unit
from tilewright_tools.flags import add_pass_flags, pass_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="MLIR text, or - for standard input")
    parser.add_argument(
        "--pass",
        dest="passes",
        action="extend",
        nargs="+",
        default=[],
        metavar="NAME",
        help=f"passes to run in order: {', '.join(pipeline.OWN_PASSES)}, or any of iree-opt's",
    )
    parser.add_argument(
        "-o", "--output", type=Path, help="write the IR here, and its weights beside"
    )
    parser.add_argument("--locations", action="store_true", help="print source locations too")
    add_pass_flags(parser)


def run(args: argparse.Namespace) -> None:
    options = pass_options(args)
    with pipeline.compilation(options):
        steps = [pipeline.find_step(name) for name in args.passes]
        if args.file == "-":
            unit = Unit.parse(sys.stdin.buffer.read(), Path("stdin"))
        else:
            unit = Unit.read(Path(args.file))
        for step in steps:
            step.run(unit, options)
        if args.output in (None, Path("-")):
            print(unit.text(locations=args.locations), end="")
        else:
            unit.write(args.output)
