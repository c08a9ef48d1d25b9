"""Writes a program's code into the folder of `--dump-dir`, under the model's name."""

import shutil
from pathlib import Path

from tilewright.disassembly import elf, gpu_code
from tilewright.disassembly.instructions import assembly
from tilewright_runtime.artifact import Artifact
from tilewright_runtime.manifest import TargetInfo


def dump_code(intermediates: Path, artifact: Artifact, dump_dir: Path) -> None:
    """IREE links all the kernels for one device into one library."""
    stem, target, gpu = (
        dump_dir / artifact.manifest.name,
        artifact.manifest.target,
        artifact.manifest.gpu,
    )
    for path in intermediates.glob("*.ll"):
        device = ".gpu" if target and gpu and "embedded_elf" not in path.name else ""
        shutil.move(path, f"{stem}{device}{''.join(path.suffixes)}")
    if target is not None:
        _dump_libraries(artifact, target, stem)
    if gpu is not None:
        for path, contents in gpu_code.named_modules(artifact, stem):
            path.write_bytes(contents)
        listing = Path(f"{stem}{gpu_code.format_of(artifact).listing_suffix}")
        listing.write_text(gpu_code.listing(artifact))


def _dump_libraries(artifact: Artifact, target: TargetInfo, stem: Path) -> None:
    for library in artifact.libraries.values():
        stem.with_suffix(".elf").write_bytes(elf.with_symbols(library))
        # IREE's own .s comes from a second run of LLVM, and can differ from the code that ships.
        parts = [assembly(function, target.architecture) for function in elf.functions(library)]
        stem.with_suffix(".s").write_text("\n\n".join(parts) + "\n")
