"""The scan kernel. Its vectors hold neighbouring lines, or else neighbours along one line."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition, vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.matrix import Run, runs
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.scans import ScanLoops
from tilewright.mlir import emit, ir, ops, tensors, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent
from tilewright.targets import Cpu


@dataclass(frozen=True)
class ScanKernel:
    loops: ScanLoops
    lanes: int
    """The number of f32 in a register."""

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, _position: int) -> ScanKernel:
        return ScanKernel(ScanLoops.read(function), cpu.vectors.lanes)

    @property
    def workload(self) -> list[Extent]:
        return self.loops.sizes

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        outer, length, inner = workload
        return partition.count_lines([outer, inner], self._across, length, workers)

    def describe(self) -> list[str]:
        outer, length, inner = self.workload
        way = "across lines" if inner != ONE else "along each line" if self._may_reorder else None
        return [f"{outer * inner} lines of {length}; {f'vectors {way}' if way else 'in order'}"]

    def emit(self, bindings: Bindings) -> None:
        loops = self.loops
        origin, inner = loops.origin(bindings), self.workload[2]
        sizes = [origin.length(loops.outer), origin.length(loops.inner)]
        for outer, columns in partition.current_lines(sizes, self._across):
            point = origin.at(loops.outer, outer)
            if inner != ONE:
                is_ragged = inner.factor % self._across != 0
                for run in runs(columns.start, columns.length, self._across, is_ragged):
                    loops.one_by_one(point.at(loops.inner, run))
            elif self._may_reorder:
                self._along(point)
            else:
                loops.one_by_one(point)

    @property
    def _across(self) -> int:
        """The number of lines taken at once: whole cache lines, and enough to hide latency."""
        return 2 * self.lanes

    @property
    def _may_reorder(self) -> bool:
        """Whether terms may be regrouped. A partial product can overflow where 0 came earlier."""
        return [x.name for x in ops.operations(ops.body(self.loops.scan.op))][:-1] != ["arith.mulf"]

    def _along(self, line: Point) -> None:
        """Scans along a line, each vector by doubling. One operation waits for the one before."""
        loops = self.loops
        length = line.length(loops.along)
        width = self.lanes * 4 // max(4, tensors.byte_width(loops.scan.source.type.element_type))
        neutral = vectors.splat(loops.neutral(line), width)

        def step(run: Run, before: ir.Value) -> list[ir.Value]:
            totals, distance = loops.term(here := line.at(loops.along, run)), 1
            while distance < width:
                shifted = [width + lane - distance for lane in range(width)]
                totals = loops.combine(here, vector.shuffle(neutral, totals, shifted), totals)
                distance *= 2
            loops.store(here, loops.combine(here, before, totals))
            whole = vector.shuffle(totals, totals, [width - 1] * width)
            return [loops.combine(here, before, whole)]

        rest = Index(0) if self.workload[1].factor % width == 0 else length % width
        end = length - rest
        (last,) = emit.accumulate(0, end, width, [neutral], lambda at, x: step(Run(at, width), *x))
        for _ in emit.when(Index(0) < rest):
            step(Run(end, width, rest), last)
