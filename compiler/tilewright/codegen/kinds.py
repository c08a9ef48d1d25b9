"""The kinds of kernel. Each has one row here, for the CPU, the GPU, the tuner and the costs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.analysis.costs import work
from tilewright.analysis.dispatches import Kind
from tilewright.codegen.common.executable import (
    CpuKernel,
    CpuLauncher,
    Executable,
    Launcher,
    define_executable,
)
from tilewright.codegen.cpu.attention import AttentionKernel
from tilewright.codegen.cpu.chain import ChainKernel
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.codegen.cpu.exponential import expand_exponentials
from tilewright.codegen.cpu.fourier import FourierKernel
from tilewright.codegen.cpu.fusion import FusionKernel
from tilewright.codegen.cpu.scan import ScanKernel
from tilewright.codegen.cpu.top_k import TopKKernel
from tilewright.codegen.cpu.winograd_chain import read_winograd
from tilewright.codegen.gpu.attention import GpuAttention
from tilewright.codegen.gpu.contraction import GpuContraction
from tilewright.codegen.gpu.launcher import GpuKernel, GpuLauncher, read_fusion
from tilewright.codegen.gpu.scan import GpuScan
from tilewright.codegen.spaces.attention import attention_spaces
from tilewright.codegen.spaces.contraction import contraction_spaces
from tilewright.codegen.spaces.space import Space, fusion_spaces, transform_spaces
from tilewright.mlir import attributes, ir, ops, tags, tensors
from tilewright.targets import Cpu, Gpu, Targets
from tilewright_runtime import Error
from tilewright_runtime.format.manifest import CPU


@dataclass(frozen=True)
class KernelKind:
    """The readers of one kind of dispatch function. An integer is a CPU's position as a target."""

    on_cpu: Callable[[ir.Operation, Cpu, int], CpuKernel]
    on_gpu: Callable[[ir.Operation, Gpu], GpuKernel] | None
    spaces: Callable[[ir.Operation, Cpu, int], Sequence[Space[Any]]]
    """Returns a search space for each variant that leaves the tuner a choice."""
    arithmetic: work.Counter


_KINDS = {
    Kind.CONTRACTION: KernelKind(
        ContractionKernel.read, GpuContraction.read, contraction_spaces, work.of_contractions
    ),
    Kind.ATTENTION: KernelKind(
        AttentionKernel.read, GpuAttention.read, attention_spaces, work.of_attention
    ),
    Kind.FUSION: KernelKind(FusionKernel.read, read_fusion, fusion_spaces, work.of_loops),
    Kind.CHAIN: KernelKind(ChainKernel.read, None, lambda *_: [], work.of_chain),
    Kind.WINOGRAD: KernelKind(read_winograd, None, transform_spaces, work.of_transform),
    Kind.SCAN: KernelKind(ScanKernel.read, GpuScan.read, lambda *_: [], work.of_loops),
    Kind.TOP_K: KernelKind(TopKKernel.read, None, lambda *_: [], work.of_loops),
    Kind.FOURIER: KernelKind(FourierKernel.read, None, lambda *_: [], work.of_fourier),
}


def kind_of(function: ir.Operation) -> KernelKind:
    name = attributes.get(function, tags.KIND)
    if name not in _KINDS:
        known = ", ".join(_KINDS)
        raise Error(f"{ops.symbol_name(function)} has the kind '{name}'; expected one of {known}")
    return _KINDS[name]


def spaces_of(function: ir.Operation, cpu: Cpu, position: int = 0) -> Sequence[Space[Any]]:
    return kind_of(function).spaces(function, cpu, position)


def define_kernel(function: ir.Operation, device: str, targets: Targets) -> Executable:
    launchers: list[Launcher]
    if device == CPU:
        launchers = [
            CpuLauncher(kind_of(function).on_cpu(function, each.cpu, at), each.cpu)
            for at, each in enumerate(targets.cpus)
        ]
    elif targets.gpu and (read := kind_of(function).on_gpu):
        launchers = [GpuLauncher(read(function, targets.gpu), targets.gpu)]
    else:
        raise Error(f"{ops.symbol_name(function)} is of a kind that has no kernel for a GPU")
    with ops.before(function):
        executable = define_executable(function, launchers)
    for source, launcher in zip(executable.sources, launchers, strict=True):
        if isinstance(launcher, CpuLauncher) and ops.walk(function, "math.exp"):
            expand_exponentials(source.operation, launcher.cpu.vectors)
        scratch = [op.result.type for op in ops.walk(source, "memref.alloc") if device == CPU]
        size = sum(math.prod(x.shape) * tensors.byte_width(x.element_type) for x in scratch)
        added = {"schedule": launcher.kernel.describe(), "device": device, "scratch_bytes": size}
        attributes.put(source, tags.DESCRIPTION, attributes.get(function, tags.DESCRIPTION) | added)
    return executable
