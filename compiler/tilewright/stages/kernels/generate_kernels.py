"""Replaces each dispatch function by a vector kernel. Equal functions share one.

    %y = util.call @mmt_dispatch_1_mmt4d_Dx64x32_f32f16(%a, %w)

becomes

    hal.executable.source @mmt_dispatch_1_mmt4d_Dx64x32_f32f16 { ... vector.fma ... }
    %y = flow.dispatch @mmt_dispatch_1_mmt4d_Dx64x32_f32f16[%batch, %m, %n](%a, %w)
"""

from dataclasses import asdict
from itertools import groupby

from tilewright.analysis.affinities import AFFINITY, Affinities
from tilewright.analysis.costs.sizes import sizes_by_entry
from tilewright.analysis.costs.work import WorkCounter
from tilewright.analysis.dispatches import dispatch_calls, text_of
from tilewright.analysis.module_devices import record_kernel_features
from tilewright.codegen.common.executable import Executable
from tilewright.codegen.cpu.exponential import expand_exponentials
from tilewright.codegen.gpu.long_loops import check_other_loops
from tilewright.codegen.kinds import define_kernel, kind_of
from tilewright.core.options import Options
from tilewright.core.unit import Unit
from tilewright.mlir import attributes, ir, ops, tags
from tilewright.patterns.scatters import SCATTER
from tilewright.stages.kernels.transients import shared_sizes
from tilewright_runtime.format.manifest import CPU


def generate_kernels(unit: Unit, _options: Options) -> None:
    affinities, calls = Affinities(unit.op), dispatch_calls(unit)
    for caller in unit.functions() if affinities.targets.gpu else []:
        if tags.KIND not in caller.attributes:
            check_other_loops(caller, affinities)
    for caller in (each for each in unit.functions() if tags.KIND not in each.attributes):
        for op in ops.walk(caller, "linalg.generic"):  # the loops that IREE will compile
            if affinities.device(op) == CPU:
                expand_exponentials(op)
    record_kernel_features(unit.op)
    counters = {name: WorkCounter(each) for name, each in sizes_by_entry(unit).items()}
    works = [
        counters[entry].count(
            function,
            call.operands,
            call.results,
            affinities.processor(call),
            kind_of(function).arithmetic,
        )
        for (call, function), entry in zip(calls, unit.entries_of(x for x, _ in calls), strict=True)
    ]
    lengths: dict[ir.Value, ir.Value] = {}
    for _, in_block in groupby(calls, key=lambda each: each[0].block):
        lengths |= shared_sizes([each for each in in_block if not ops.walk(each[1], SCATTER)])
    executables: dict[tuple[str, str], Executable] = {}
    devices = [affinities.device(call) for call, _ in calls]
    for (call, function), device, work in zip(calls, devices, works, strict=True):
        key = text_of(function), device
        if key not in executables:
            executables[key] = define_kernel(function, device, affinities.targets)
        with ops.before(call):
            flat = [lengths.pop(each, None) for each in call.results]
            dispatch = executables[key].call(list(call.operands), flat)
            attributes.put(dispatch, tags.WORK, asdict(work))
            if AFFINITY in call.attributes:
                dispatch.attributes[AFFINITY] = call.attributes[AFFINITY]
            ops.replace(call, dispatch.results)
    for function in [op for op in unit.functions() if tags.KIND in op.attributes]:
        function.erase()
