"""From a dispatch function to its kernel, by its kind."""

import math
from collections.abc import Callable, Sequence

from tilewright.analysis.dispatches import DESCRIPTION, KIND, Kind
from tilewright.codegen.common.executable import (
    CpuKernel,
    CpuLauncher,
    Executable,
    Launcher,
    define_executable,
)
from tilewright.codegen.cpu.attention import AttentionKernel
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.codegen.cpu.sweep import SweepKernel
from tilewright.codegen.cpu.winograd import read_transform
from tilewright.codegen.gpu.launcher import GpuLauncher
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.targets import Cpu, Targets
from tilewright_runtime.manifest import CPU

_READERS: dict[str, Callable[[ir.Operation, Cpu, int], CpuKernel]] = {
    Kind.CONTRACTION: ContractionKernel.read,
    Kind.ATTENTION: AttentionKernel.read,
    Kind.SWEEP: SweepKernel.read,
    Kind.WINOGRAD: read_transform,
}


def read_kernel(function: ir.Operation, cpu: Cpu, position: int = 0) -> CpuKernel:
    """`position` is the CPU's among the targets."""
    return _READERS[attributes.get(function, KIND)](function, cpu, position)


def define_kernel(function: ir.Operation, device: str, targets: Targets) -> Executable:
    launchers: Sequence[Launcher]
    if device == CPU:
        kernels = (read_kernel(function, x.cpu, at) for at, x in enumerate(targets.cpus))
        launchers = list(map(CpuLauncher, kernels))
    else:
        assert targets.gpu is not None
        launchers = [GpuLauncher.read(function, targets.gpu)]
    with ops.before(function):
        executable = define_executable(function, launchers)
    for source, launcher in zip(executable.sources, launchers, strict=True):
        scratch = [op.result.type for op in ops.walk(source, "memref.alloc") if device == CPU]
        size = sum(math.prod(x.shape) * tensors.byte_width(x.element_type) for x in scratch)
        added = {"schedule": launcher.kernel.describe(), "device": device, "scratch_bytes": size}
        attributes.put(source, DESCRIPTION, attributes.get(function, DESCRIPTION) | added)
    return executable
