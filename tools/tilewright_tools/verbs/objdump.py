import argparse
from collections.abc import Container
from pathlib import Path

from tilewright.analysis.disassembly import elf, gpu_code
from tilewright.analysis.disassembly.instructions import SYNTAXES, listing
from tilewright_runtime import UsageError
from tilewright_runtime.command.flags import add_entry, add_program, existing_program
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import TargetInfo
from tilewright_runtime.format.signature import choose_entry
from tilewright_runtime.system.cpu import host_architecture
from tilewright_runtime.system.files import replacing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_program(parser)
    add_entry(parser, "of several entry points, the only one whose kernels to show")
    parser.add_argument("--syntax", choices=SYNTAXES, default="att", help="of x86-64; default: att")
    parser.add_argument(
        "--host", action="store_true", help="show the code around the kernels instead"
    )
    parser.add_argument(
        "--extract",
        type=Path,
        metavar="DIR",
        help="also write the code there for other tools: ELF with symbols, .ptx, .hsaco or .spv",
    )


def run(args: argparse.Namespace) -> None:
    artifact = Artifact(existing_program(args), target=args.target)
    target, gpu = artifact.manifest.target, artifact.manifest.gpu
    views = artifact.manifest.by_entry()
    if args.entry is not None:
        views = {args.entry: views[choose_entry(args.entry, list(views))]}
    kernels = {each.name for view in views.values() for each in view.dispatches}
    hidden = {x.name for x in artifact.manifest.all_dispatches} - kernels
    if args.host:
        _show_host(artifact, args)
        return
    if target is not None:
        _show_cpu(artifact, target, hidden, args)
    if gpu is not None:
        print(f"{args.program}: {gpu_code.format_of(artifact).title} for {gpu.name}")
        for path, contents in gpu_code.named_modules(artifact, Path(args.program.stem)):
            _extract(args.extract, path, contents)
        shown = (text for name, text in gpu_code.by_kernel(artifact).items() if name not in hidden)
        print("", *shown if hidden else [gpu_code.listing(artifact)], sep="\n")
    if not kernels:
        print("It has no kernels: the program only moves data.")


def _show_cpu(
    artifact: Artifact, target: TargetInfo, hidden: Container[str], args: argparse.Namespace
) -> None:
    libraries = list(artifact.libraries.values())
    print(f"{args.program}: embedded ELF for {target.architecture} ({target.cpu})")
    if others := [x.target.cpu for x in artifact.manifest.variants if x.target != target]:
        print(f"--target shows the code for {' or '.join(others)}")
    for number, library in enumerate(libraries if args.extract else []):
        name = Path(f"{args.program.stem}{f'-{number}' if number else ''}.elf")
        _extract(args.extract, name, elf.with_symbols(library))
    for library in libraries:
        for function in (x for x in elf.functions(library) if x.name not in hidden):
            print(f"\n{listing(function, target.architecture, args.syntax)}")


def _show_host(artifact: Artifact, args: argparse.Namespace) -> None:
    if artifact.native and (target := artifact.manifest.target):
        code, architecture, detail = artifact.native.host, target.architecture, target.cpu
    elif artifact.cuda_host:
        code, architecture, detail = artifact.cuda_host, host_architecture(), "launches on CUDA"
    else:
        raise UsageError(
            "IREE's VM runs this program, which is for HIP or Vulkan, is split among devices, or "
            "is older than native code"
        )
    print(f"{args.program}: host code for {architecture} ({detail})")
    _extract(args.extract, Path(f"{args.program.stem}.host.elf"), code)
    for function in elf.named_functions(code):
        print(f"\n{listing(function, architecture, args.syntax)}")


def _extract(folder: Path | None, name: Path, contents: bytes) -> None:
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / name) as draft:
            draft.write_bytes(contents)
        print(f"extracted to {folder / name}")
