"""Replaces each dispatch function by a vector kernel. Equal functions share one.

    %y = util.call @mmt_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w)

becomes

    hal.executable.source @mmt_dispatch_1_mmt4d_Dx64x32_f32f16 { ... vector.fma ... }
    %y = flow.dispatch @mmt_dispatch_1_mmt4d_Dx64x32_f32f16[%batch, %m, %n](%a, %w)
"""

import math
from collections.abc import Callable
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
from tilewright.targets import Cpu, Gpu
from tilewright.unit import Unit
from tilewright_runtime.manifest import CPU

_READERS: dict[str, Callable[[ir.Operation, Cpu], CpuKernel]] = {
    Kind.CONTRACTION: ContractionKernel.read,
    Kind.ATTENTION: AttentionKernel.read,
    Kind.SWEEP: SweepKernel.read,
    Kind.WINOGRAD: read_transform,
}


def generate_kernels(unit: Unit, _options: Options) -> None:
    homes = Homes(unit.op)
    functions = {ops.symbol_name(op): op for op in unit.functions() if KIND in op.attributes}
    calls = [
        (call, functions[name])
        for call in ops.walk(unit.op, "util.call")
        if (name := attributes.get(call, "callee")) in functions
    ]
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
            executables[key] = _define(function, device, homes.named(device))
        with ops.before(call):
            flat = [lengths.pop(each, None) for each in call.results]
            dispatch = executables[key].call(list(call.operands), flat)
            attributes.put(dispatch, WORK, asdict(work))
            if AFFINITY in call.attributes:
                dispatch.attributes[AFFINITY] = call.attributes[AFFINITY]
            ops.replace(call, dispatch.results)
    for function in functions.values():
        function.erase()


def _define(function: ir.Operation, device: str, processor: Cpu | Gpu) -> Executable:
    launcher: Launcher
    if isinstance(processor, Gpu):
        launcher = GpuLauncher.read(function, processor)
    else:
        launcher = CpuLauncher(_READERS[attributes.get(function, KIND)](function, processor))
    with ops.before(function):
        executable = define_executable(function, launcher)
    scratch = [op.result.type for op in ops.walk(executable.op, "memref.alloc") if device == CPU]
    size = sum(math.prod(each.shape) * tensors.byte_width(each.element_type) for each in scratch)
    added = {"schedule": launcher.kernel.describe(), "device": device, "scratch_bytes": size}
    attributes.put(executable.op, DESCRIPTION, attributes.get(function, DESCRIPTION) | added)
    return executable
