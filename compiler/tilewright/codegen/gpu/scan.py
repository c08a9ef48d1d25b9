"""The scan kernel, with a thread for each line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.scans import ScanLoops
from tilewright.codegen.gpu.workgroups import Workgroup, current_workgroup, unravel
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS


@dataclass(frozen=True)
class GpuScan:
    loops: ScanLoops
    gpu: Gpu

    @staticmethod
    def read(function: ir.Operation, gpu: Gpu) -> GpuScan:
        return GpuScan(ScanLoops.read(function), gpu)

    @property
    def workload(self) -> list[Extent]:
        """The number of lines, and their length."""
        outer, length, inner = self.loops.sizes
        return [outer * inner, length]

    def count_tiles(self, workload: Sequence[Index]) -> Index:
        return workload[0].ceildiv(THREADS)

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        return workload[1]

    def describe(self) -> list[str]:
        lines, length = self.workload
        return [f"a thread for each of {lines} lines of {length}"]

    def emit(self, bindings: Bindings) -> None:
        loops = self.loops
        thread, origin = Workgroup(bindings, self.gpu).thread, loops.origin(bindings)
        lines = origin.length(loops.outer + loops.inner)
        for workgroup in current_workgroup(self.count_tiles([lines])):
            number = workgroup * THREADS + thread
            for _ in emit.when(number < lines):
                outer, inner = unravel(
                    number, [origin.length(loops.outer), origin.length(loops.inner)]
                )
                loops.one_by_one(origin.at(loops.outer, outer).at(loops.inner, inner))
