"""Writes a program's code into the folder of `--dump-dir`, under the model's name."""

import re
import shutil
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from tilewright.analysis.disassembly import elf, gpu_code
from tilewright.analysis.disassembly.instructions import assembly
from tilewright.stages.link.variants import in_module_order
from tilewright_runtime.format.artifact import Artifact
from tilewright_runtime.format.manifest import Manifest, TargetInfo


def dump_code(intermediates: Path, artifacts: Sequence[Artifact], dump_dir: Path) -> None:
    """Writes the LLVM IR, the libraries and the assembly, given an artifact for each CPU."""
    manifest = artifacts[0].manifest
    stem = dump_dir / manifest.name
    for path, device in _devices_of(sorted(intermediates.glob("*.ll")), manifest).items():
        shutil.move(path, f"{stem}{device}{''.join(path.suffixes)}")
    for each in artifacts:
        if target := each.manifest.target:
            _dump_libraries(
                each, target, f"{stem}.{target.cpu}" if manifest.variants else f"{stem}"
            )
    if manifest.gpu is not None:
        for path, contents in gpu_code.named_modules(artifacts[0], stem):
            path.write_bytes(contents)
        listing = Path(f"{stem}{gpu_code.format_of(artifacts[0]).listing_suffix}")
        listing.write_text(gpu_code.listing(artifacts[0]))


def _devices_of(paths: Sequence[Path], manifest: Manifest) -> dict[Path, str]:
    """Returns the suffix that tells each file's device. IREE numbers the CPUs' variants."""

    def library(path: Path) -> list[int | str]:
        parts = re.split(r"(\d+)", path.name.partition(".")[0])
        return [int(each) if each.isdecimal() else each for each in parts]

    for_cpu = [each for each in paths if "embedded_elf" in each.name]
    devices = {x: ".gpu" if manifest.target and x not in for_cpu else "" for x in paths}
    libraries = groupby(sorted(for_cpu, key=library), library)
    targets = in_module_order([each.target for each in manifest.variants])
    for target, (_, files) in zip(targets, libraries, strict=False):
        devices |= dict.fromkeys(files, f".{target.cpu}")
    return devices


def _dump_libraries(artifact: Artifact, target: TargetInfo, stem: str) -> None:
    if artifact.native:
        parts = [
            assembly(x, target.architecture) for x in elf.named_functions(artifact.native.host)
        ]
        Path(f"{stem}.host.s").write_text("\n\n".join(parts) + "\n")
    for library in artifact.libraries.values():
        Path(f"{stem}.elf").write_bytes(elf.with_symbols(library))
        # IREE's own .s comes from a second run of LLVM, and can differ from the code that ships.
        parts = [assembly(function, target.architecture) for function in elf.functions(library)]
        Path(f"{stem}.s").write_text("\n\n".join(parts) + "\n")
