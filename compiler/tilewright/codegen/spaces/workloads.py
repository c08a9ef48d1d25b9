"""Names what a dispatch function computes, whatever its model, its schedule and its target."""

import hashlib
from typing import Any

from tilewright.analysis.dispatches import DESCRIPTION
from tilewright.analysis.product import scheduled_ops
from tilewright.codegen.common.bindings import argument_of
from tilewright.codegen.cpu.attention import AttentionKernel
from tilewright.codegen.cpu.contraction import ContractionKernel
from tilewright.codegen.cpu.sweep import SweepKernel
from tilewright.codegen.cpu.winograd import InputTransform, OutputTransform
from tilewright.codegen.kinds import read_kernel
from tilewright.codegen.spaces.attention import AttentionSpace
from tilewright.codegen.spaces.contraction import ProductSpace
from tilewright.codegen.spaces.space import Space, SweepSpace
from tilewright.mlir import attributes, ir, ops
from tilewright.mlir.writes import SCATTER
from tilewright.schedule.cpu_variants import CpuVariant, Outer
from tilewright.targets import Cpu

_VECTORS = (1, 2, 4, 8)


def spaces_of(function: ir.Operation, cpu: Cpu, position: int = 0) -> list[Space[Any]]:
    """One for each path that has a choice. `position` is the CPU's among the targets."""
    kernel, name = read_kernel(function, cpu, position), _name(function)

    def of_path(path: CpuVariant) -> str:
        return name if path.max_rows is None else f"{name}, {path.condition}"

    match kernel:
        case ContractionKernel():
            holders, is_computed = (
                scheduled_ops(function),
                not argument_of(kernel.problem.lhs.tensor),
            )
            return [
                ProductSpace(of_path(path), path, holders, position, kernel, cpu, is_computed)
                for path in kernel.schedule.paths
            ]
        case AttentionKernel():
            return [
                AttentionSpace(of_path(path), path, [kernel.op.weighing.op], position, kernel)
                for path in kernel.schedule.paths
                if isinstance(path, Outer)
            ]
        case SweepKernel() if not ops.walk(function, SCATTER):
            length = kernel.workload[2].static or _VECTORS[-1] * kernel.lanes
            widths = [each for each in _VECTORS if each * kernel.lanes <= length]
            return [SweepSpace(name, kernel.schedule, function, position, kernel, widths)]
        case InputTransform() | OutputTransform():
            return [SweepSpace(name, kernel.schedule, function, position, kernel, [])]
    return []


def _name(function: ir.Operation) -> str:
    """Such as `mmt4d_Dx64x32_f32f16.3fa81c`. The digest is of its layouts and its arithmetic."""
    shape = ops.symbol_name(function).rpartition("_dispatch_")[2].partition("_")[2]
    bodies = [op for op in ops.walk(function) if op.parent.name.startswith("linalg.")]
    facts = attributes.get(function, DESCRIPTION)["layouts"], sorted(op.name for op in bodies)
    return f"{shape}.{hashlib.sha256(repr(facts).encode()).hexdigest()[:6]}"
