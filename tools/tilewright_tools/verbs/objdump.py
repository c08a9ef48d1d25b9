import argparse
from pathlib import Path

from tilewright.disassembly import elf
from tilewright.disassembly.instructions import SYNTAXES, listing
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.files import replacing
from tilewright_tools.flags import add_program, existing_program


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    parser.add_argument("--syntax", choices=SYNTAXES, default="att", help="of x86-64; default: att")
    parser.add_argument(
        "--extract",
        type=Path,
        metavar="DIR",
        help="also write the embedded ELF file there, with symbols for other tools",
    )


def run(args: argparse.Namespace) -> None:
    artifact = Artifact(existing_program(args))
    target, libraries = artifact.manifest.target, list(artifact.libraries.values())
    print(f"{args.program}: embedded ELF for {target.architecture} ({target.cpu})")
    if not libraries:
        print("It has no kernels: the program only moves data.")
    for number, library in enumerate(libraries if args.extract else []):
        args.extract.mkdir(parents=True, exist_ok=True)
        path = args.extract / f"{args.program.stem}{f'-{number}' if number else ''}.elf"
        with replacing(path) as draft:
            draft.write_bytes(elf.with_symbols(library))
        print(f"extracted to {path}")
    for library in libraries:
        for function in elf.functions(library):
            print(f"\n{listing(function, target.architecture, args.syntax)}")
