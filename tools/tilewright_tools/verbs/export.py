import argparse
from pathlib import Path

from tilewright.export.library import export
from tilewright.toolchain.native_code import BASELINES
from tilewright_runtime.command.flags import add_entry, add_program, existing_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser, "of a file for several CPUs, the only one to export; default: all")
    add_entry(parser, "of several entry points, the only one that gets a function")
    parser.add_argument(
        "--name", help="of the library and its functions; default: the file's, without .vmfb"
    )
    parser.add_argument(
        "--architecture",
        choices=BASELINES,
        help="of a file for both, the one to export; default: this machine's",
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a folder")


def run(args: argparse.Namespace) -> None:
    name = args.program.stem if args.name is None else args.name
    choices = args.target, args.architecture, args.entry
    for path in export(existing_program(args), name, args.output, *choices):
        print(path)
