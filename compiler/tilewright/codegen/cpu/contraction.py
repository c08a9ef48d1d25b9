"""The contraction kernel, for products and convolutions: its function, read as matrices."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.product import TiledOperand, read_product, scheduled_ops
from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.points import Loop, Point
from tilewright.codegen.cpu.loop_nest import LoopNest, scratch_parts
from tilewright.codegen.cpu.problem import Factor, Problem
from tilewright.codegen.cpu.prologue import Prologue
from tilewright.codegen.cpu.staging import StagingArea
from tilewright.codegen.cpu.taps import Windows
from tilewright.mlir import emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent, product, shape_of
from tilewright.mlir.scalars import integer
from tilewright.mlir.views import view_of
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, cpu_schedules
from tilewright.targets import Cpu


@dataclass(frozen=True)
class ContractionKernel:
    problem: Problem
    schedule: CpuSchedule
    sizes: dict[Hashable, Extent]
    """Of the axes of the sums."""
    batch: Loop

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> ContractionKernel:
        products = [read_product(op) for op in scheduled_ops(function)]
        first, schedule = products[0], cpu_schedules(products[0].mmt4d)[position]
        *_, batch, rows, columns = map(tuple, [[], *first.sums.groups])
        shape, windows = shape_of(first.sums.value), None
        if schedule.paths[0].lhs is Access.INDIRECT and first.lhs.source:
            windows = Windows.of(first.lhs.value, *[[], *first.lhs.source.groups][-3:])
        sums = {each.sums.value: tuple(range(len(shape))) for each in products}
        lhs, prologue = _factor(first.lhs), None
        if first.lhs.source and any(x.lhs is Access.PACKED_ONCE for x in schedule.paths):
            prologue = Prologue.of(first.lhs.source, cpu.vectors.lanes)
        problem = Problem(
            lhs,
            {each.sums.value: _factor(each.rhs) for each in products},
            windows,
            prologue,
            Epilogue.of(function, sums, rows, columns),
            cpu.vectors,
        )
        return ContractionKernel(problem, schedule, dict(enumerate(shape)), batch)

    @property
    def workload(self) -> list[Extent]:
        """Batch, M and N."""
        loops = self.batch, self.problem.epilogue.rows, self.problem.epilogue.columns
        return [product(self.sizes[axis] for axis in loop) for loop in loops]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        return partition.count_blocks(self.schedule, workload, workers)

    def describe(self) -> list[str]:
        return [str(path) for path in self.schedule.paths]

    def scratch_elements(self, path: CpuVariant) -> int:
        return sum(scratch_parts(self.problem, path))

    def emit(self, bindings: Bindings) -> None:
        paths, point = self.schedule.paths, Point(bindings, self.sizes)
        sizes = [size.evaluate(bindings.size) for size in self.workload]
        scratch = allocate_scratch(max(map(self.scratch_elements, paths)))
        staged = [StagingArea.size(x.nc, x.kc) for x in paths if self.problem.stages_halves(x)]
        halves = allocate_scratch(max(staged), ir.F16Type.get()) if staged else None

        def run(path: CpuVariant) -> None:
            batches, rows, columns = partition.current_job(sizes, (1, path.mr, path.nr))
            for batch in emit.loop(batches.start, batches.end):
                here = point.at(self.batch, batch)
                LoopNest(
                    self.problem, path, here, *scratch, batch, rows, columns, halves
                ).generate()

        for _ in emit.when(partition.is_job()):
            partition.choose_path(self.schedule, sizes[1], run)


def _factor(operand: TiledOperand) -> Factor:
    """Where the tiles hold pairs along K, a pair that lies together is one element of 32 bits."""
    *batch, count, depth, width, together = shape_of(operand.tiles)
    if coded := operand.coded:
        return replace(
            _in_panels(coded.words), coding=coded.coding, scales=_in_panels(coded.scales)
        )
    view = view_of(operand.value)
    element = integer(32) if together.factor == 2 else tensors.element_type(view.base)
    if operand.source is None:
        return Factor(view.base, element, Layout.panels(count, depth, width.factor, product(batch)))
    layout = Layout.strided(view.address, operand.source.groups)
    if layout.columns.axes[-1][1] != ONE:
        return Factor(view.base, tensors.element_type(view.base), layout)
    return Factor(view.base, element, layout.in_pairs if together.factor == 2 else layout)


def _in_panels(tensor: ir.Value) -> Factor:
    batch, count, depth, width = shape_of(tensor)
    return Factor(
        tensor, tensors.element_type(tensor), Layout.panels(count, depth, width.factor, batch)
    )
