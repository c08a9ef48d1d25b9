"""Replaces each dispatch function by a vector kernel. Equal functions share one.

    %y = util.call @mmt_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w)

becomes

    hal.executable.source @mmt_dispatch_1_mmt4d_Dx64x32_f32f16 { ... vector.fma ... }
    %y = flow.dispatch @mmt_dispatch_1_mmt4d_Dx64x32_f32f16[%batch, %m, %n](%a, %w)
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby

from tilewright.costs.work import WORK, WorkCounter
from tilewright.devices.homes import AFFINITY, Homes
from tilewright.dispatch.outline import DESCRIPTION, KIND, Kind
from tilewright.kernels.attention import AttentionKernel
from tilewright.kernels.contraction import ContractionKernel
from tilewright.kernels.executable import (
    CpuKernel,
    CpuLauncher,
    Executable,
    Launcher,
    define_executable,
)
from tilewright.kernels.gpu.launcher import GpuLauncher
from tilewright.kernels.gpu.long_loops import check_other_loops
from tilewright.kernels.sweep import SweepKernel
from tilewright.kernels.transients import shared_sizes
from tilewright.kernels.winograd import read_transform
from tilewright.mlir import attributes, ir, ops, tensors
from tilewright.mlir.writes import SCATTER
from tilewright.options import Options
from tilewright.targets import Cpu, Targets
from tilewright.unit import Unit
from tilewright_runtime.manifest import CPU

_READERS: dict[str, Callable[[ir.Operation, Cpu, int], CpuKernel]] = {
    Kind.CONTRACTION: ContractionKernel.read,
    Kind.ATTENTION: AttentionKernel.read,
    Kind.SWEEP: SweepKernel.read,
    Kind.WINOGRAD: read_transform,
}


def generate_kernels(unit: Unit, _options: Options) -> None:
    homes, calls = Homes(unit.op), dispatch_calls(unit)
    for caller in unit.functions() if homes.targets.gpu else []:
        if KIND not in caller.attributes:
            check_other_loops(caller, homes)
    counter = WorkCounter(unit.op, unit.signature)
    works = [
        counter.count(function, call.operands, call.results, homes.processor(call))
        for call, function in calls
    ]
    lengths: dict[ir.Value, ir.Value] = {}
    for _, in_block in groupby(calls, key=lambda each: each[0].block):
        lengths |= shared_sizes([each for each in in_block if not ops.walk(each[1], SCATTER)])
    executables: dict[tuple[str, str], Executable] = {}
    devices = [homes.device(call) for call, _ in calls]
    for (call, function), device, work in zip(calls, devices, works, strict=True):
        key = function.get_asm(use_local_scope=True).replace(ops.symbol_name(function), ""), device
        if key not in executables:
            executables[key] = define_kernel(function, device, homes.targets)
        with ops.before(call):
            flat = [lengths.pop(each, None) for each in call.results]
            dispatch = executables[key].call(list(call.operands), flat)
            attributes.put(dispatch, WORK, asdict(work))
            if AFFINITY in call.attributes:
                dispatch.attributes[AFFINITY] = call.attributes[AFFINITY]
            ops.replace(call, dispatch.results)
    for function in [op for op in unit.functions() if KIND in op.attributes]:
        function.erase()


def dispatch_calls(unit: Unit) -> list[tuple[ir.Operation, ir.Operation]]:
    """In program order, each with its dispatch function."""
    functions = {ops.symbol_name(op): op for op in unit.functions() if KIND in op.attributes}
    return [
        (call, functions[name])
        for call in ops.walk(unit.op, "util.call")
        if (name := attributes.get(call, "callee")) in functions
    ]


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
