"""Builds a program's native host code, from the schedule that IREE has made for it.

Each CPU gets host code of its own. The library that runs it is the same for all programs of one
architecture, and travels in the file since the runtime has no compiler. A program for CUDA needs
no library, since the runtime itself serves its host code.
"""

import zipfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tilewright.analysis.disassembly import elf
from tilewright.codegen.host.alignment import argument_alignments
from tilewright.codegen.host.cpu import CpuDevice
from tilewright.codegen.host.cuda import CudaDevice
from tilewright.codegen.host.device import Device
from tilewright.codegen.host.entries import Host
from tilewright.codegen.library import python
from tilewright.core.options import Options
from tilewright.core.unit import new_context
from tilewright.mlir import ir, ops
from tilewright.stages.link.members import find_constants, find_cuda_kernels
from tilewright.targets import Target, Targets
from tilewright.toolchain.cpu_devices import describe
from tilewright.toolchain.native_code import BASELINES, build_library
from tilewright_runtime.format.artifact import cuda_host_member, host_member, library_member
from tilewright_runtime.format.gpu_info import CUDA
from tilewright_runtime.format.manifest import Manifest

HOST_PASS = "iree-hal-materialize-interfaces"
"""The pass of IREE's after which every dispatch has its final constants and bindings."""
KERNEL_PASS = "iree-hal-translate-all-executables"
"""The pass of IREE's after which each executable can count its workgroups."""

_ENTRY_POINT = "tw_host"
# The CPU for host code. x86-64-v2 has the rounding instructions that the kernels' CPUs have.
_HOST_CPUS = BASELINES | {"x86_64": "x86-64-v2"}
# On a host of another architecture, a program for CUDA runs through IREE's runtime.
_CUDA_HOST = "x86_64"


def has_native_code(targets: Targets) -> bool:
    """Tells whether a program is all on CPUs or all on CUDA. IREE's runtime runs the others."""
    return targets.gpu is None or (targets.gpu.api == CUDA and targets.host is None)


def build_native(
    module: ir.Module,
    executables: Sequence[ir.Module],
    manifest: Manifest,
    targets: Targets,
    path: Path,
    options: Options,
) -> tuple[Manifest, dict[str, bytes]]:
    """Returns the manifest with what only native code needs, and the members to add to the file."""
    constants = ops.walk(module.operation, "util.buffer.constant")
    symbols = ir.SymbolTable(module.operation)
    views = [
        replace(each, alignments=argument_alignments(symbols[each.entry].operation, each))
        for each in manifest.by_entry().values()
    ]
    manifest = replace(Manifest.joined(views), constants=find_constants(constants, path))

    def build(device: Device, architecture: str, suffix: str) -> bytes:
        host = Host(module.operation, manifest, device, {op: at for at, op in enumerate(constants)})
        return build_library(
            lambda: host.define().export(_ENTRY_POINT),
            architecture,
            _HOST_CPUS[architecture],
            options,
            ["--no-undefined", f"--entry={_ENTRY_POINT}"],
            options.dump_dir and options.dump_dir / f"{manifest.name}{suffix}.host.mlir",
        )

    if targets.gpu:
        exports, kernels = _exports(executables), find_cuda_kernels(path)
        code = build(CudaDevice({x.name: exports[x.name] for x in kernels}), _CUDA_HOST, "")
        return replace(manifest, cuda_kernels=kernels), {cuda_host_member(_CUDA_HOST): code}
    members = {}
    for target in targets.cpus:
        exports = _exports(executables, target.name)
        addresses = (
            elf.exported(_kernels(path, manifest, target.name), exports.keys()) if exports else {}
        )
        device = CpuDevice(exports, addresses, manifest.all_dispatches, target.cpu.vectors.lanes)
        suffix = f".{target.name}" if manifest.variants else ""
        members[host_member(target.name)] = build(device, target.cpu.architecture, suffix)
    return manifest, members


def python_libraries(targets: Sequence[Target]) -> dict[str, bytes]:
    """Builds the library members. They depend on no program, so any thread may build them."""
    architectures = dict.fromkeys(each.cpu.architecture for each in targets)
    return {library_member(each): _python_library(each) for each in architectures}


@cache
def _python_library(architecture: str) -> bytes:
    with new_context(), ir.Location.unknown():
        cpu = BASELINES[architecture]
        return build_library(python.export_all, architecture, cpu, Options(), ["--strip-all"])


def _exports(executables: Sequence[ir.Module], cpu: str | None = None) -> dict[str, ir.Operation]:
    return {
        ops.symbol_name(export): export
        for each in executables
        for variant in ops.walk(each.operation, "hal.executable.variant")
        if cpu is None or describe(str(variant.attributes["target"])).cpu == cpu
        for export in ops.walk(variant, "hal.executable.export")
    }


def _kernels(path: Path, manifest: Manifest, cpu: str) -> bytes:
    checksum = next((x.library for x in manifest.variants if x.target.cpu == cpu), None)
    with zipfile.ZipFile(path) as archive:
        found = [x for x in archive.infolist() if x.filename.endswith(".so")]
        (member,) = (each for each in found if checksum in (None, each.CRC))
        return archive.read(member)
