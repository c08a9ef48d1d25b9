"""Builds the native code of a program for the CPU, from the schedule that IREE has made for it.

Each CPU gets host code of its own. The library that runs it is the same for all programs of one
architecture, and travels in the file since the runtime has no compiler.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tilewright.analysis.disassembly import elf
from tilewright.codegen.host.alignment import argument_alignments
from tilewright.codegen.host.entries import Host
from tilewright.codegen.host.launches import Launches
from tilewright.codegen.library import python
from tilewright.core.cpu_devices import describe
from tilewright.core.native_code import BASELINES, build_library
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.mlir import ir, ops
from tilewright.stages.link.rodata import find_constants
from tilewright.targets import Target
from tilewright_runtime.artifact import host_member, library_member
from tilewright_runtime.manifest import Manifest

HOST_PASS = "iree-hal-materialize-interfaces"
"""After it, every dispatch has its final constants and bindings."""
KERNEL_PASS = "iree-hal-translate-all-executables"
"""After it, each executable can count its workgroups."""

_ENTRY_POINT = "tw_host"
# Where IREE's kernels need a CPU with AVX2, this has the same rounding instructions.
_HOST_CPUS = BASELINES | {"x86_64": "x86-64-v2"}


def build_native(
    module: ir.Module,
    executables: Sequence[ir.Module],
    manifest: Manifest,
    targets: Sequence[Target],
    path: Path,
    options: Options,
) -> tuple[Manifest, dict[str, bytes]]:
    """The manifest with what only native code needs, and the members to add to the file."""
    constants, members = ops.walk(module.operation, "util.buffer.constant"), {}
    positions = {op: at for at, op in enumerate(constants)}
    symbols = ir.SymbolTable(module.operation)
    views = [
        replace(each, alignments=argument_alignments(symbols[each.entry].operation, each))
        for each in manifest.by_entry().values()
    ]
    manifest = Manifest.joined(views)
    for target in targets:
        exports, architecture = _exports(executables, target.name), target.cpu.architecture
        addresses = (
            elf.exported(_kernels(path, manifest, target.name), exports.keys()) if exports else {}
        )
        launches = Launches(exports, addresses, manifest.all_dispatches, target.cpu.vectors.lanes)
        host = Host(module.operation, manifest, launches, positions)
        suffix = f".{target.name}" if manifest.variants else ""
        members[host_member(target.name)] = build_library(
            lambda host=host: host.define().export(_ENTRY_POINT),  # type: ignore[misc]
            architecture,
            _HOST_CPUS[architecture],
            options,
            ["--no-undefined", f"--entry={_ENTRY_POINT}"],
            options.dump_dir and options.dump_dir / f"{manifest.name}{suffix}.host.mlir",
        )
    return replace(manifest, constants=find_constants(constants, path)), members


def python_libraries(targets: Sequence[Target]) -> dict[str, bytes]:
    """More members for the file. They depend on no program, so any thread may build them."""
    architectures = dict.fromkeys(each.cpu.architecture for each in targets)
    return {library_member(each): _python_library(each) for each in architectures}


@cache
def _python_library(architecture: str) -> bytes:
    with new_context(), ir.Location.unknown():
        cpu = BASELINES[architecture]
        return build_library(python.export_all, architecture, cpu, Options(), ["--strip-all"])


def _exports(executables: Sequence[ir.Module], cpu: str) -> dict[str, ir.Operation]:
    return {
        ops.symbol_name(export): export
        for each in executables
        for variant in ops.walk(each.operation, "hal.executable.variant")
        if describe(str(variant.attributes["target"])).cpu == cpu
        for export in ops.walk(variant, "hal.executable.export")
    }


def _kernels(path: Path, manifest: Manifest, cpu: str) -> bytes:
    checksum = next((x.library for x in manifest.variants if x.target.cpu == cpu), None)
    with zipfile.ZipFile(path) as archive:
        found = [x for x in archive.infolist() if x.filename.endswith(".so")]
        (member,) = (each for each in found if checksum in (None, each.CRC))
        return archive.read(member)
