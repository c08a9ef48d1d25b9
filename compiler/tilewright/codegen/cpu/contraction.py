"""The kernel for matmuls, convolutions and other contractions, which it reads as matrices."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.contraction import TiledOperand, read_contraction, scheduled_ops
from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.loop_nest import LoopNest, scratch_parts
from tilewright.codegen.cpu.packing import PackingBuffer
from tilewright.codegen.cpu.problem import Factor, Problem
from tilewright.codegen.cpu.prologue import Prologue
from tilewright.codegen.cpu.taps import Windows
from tilewright.loops.coordinates import Loop
from tilewright.mlir import emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent, product, shape_of
from tilewright.mlir.scalars import integer
from tilewright.patterns.views import view_of
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, cpu_schedules
from tilewright.schedule.padded_images import PaddedImage
from tilewright.targets import Cpu
from tilewright.targets.microkernels import FMA


@dataclass(frozen=True)
class ContractionKernel:
    problem: Problem
    schedule: CpuSchedule
    sizes: dict[Hashable, Extent]
    """The size of each axis of the result."""
    batch: Loop

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> ContractionKernel:
        contractions = [read_contraction(op) for op in scheduled_ops(function)]
        first, schedule = contractions[0], cpu_schedules(contractions[0].mmt4d)[position]
        *_, batch, rows, columns = map(tuple, [[], *first.result.groups])
        cpu = cpu.for_accumulators(str(tensors.element_type(first.result.value)))
        shape = shape_of(first.result.value)
        access = schedule.variants[0].lhs
        windows = None
        image = None
        if access in (Access.INDIRECT, Access.PADDED_IMAGE) and first.lhs.source:
            windows = Windows.of(first.lhs.value, *[[], *first.lhs.source.groups][-3:])
        if windows and access is Access.PADDED_IMAGE:
            image = PaddedImage.of(windows.view, windows.positions, windows.taps)
            assert image is not None
            windows = windows.as_pixels(image)
        acc = {each.result.value: tuple(range(len(shape))) for each in contractions}
        lhs, prologue = _factor(first.lhs), None
        if first.lhs.source and any(x.lhs is Access.PACKED_ONCE for x in schedule.variants):
            prologue = Prologue.of(first.lhs.source, cpu)
        rhs = {each.result.value: _factor(each.rhs) for each in contractions}
        epilogue = Epilogue.of(function, acc, rows, columns)
        row = first.word_microkernel(cpu.vectors)
        stalls = cpu.subnormals_stall_fma and row in (None, FMA)
        problem = Problem(lhs, rhs, windows, prologue, epilogue, cpu.vectors, row, image, stalls)
        return ContractionKernel(problem, schedule, dict(enumerate(shape)), batch)

    @property
    def workload(self) -> list[Extent]:
        """The sizes of the batch, M and N."""
        loops = self.batch, self.problem.epilogue.rows, self.problem.epilogue.columns
        return [product(self.sizes[axis] for axis in loop) for loop in loops]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        return partition.count_blocks(self.schedule, self._multiplied(workload), workers)

    def _multiplied(self, workload: Sequence[Index]) -> list[Index]:
        (batch, rows, columns), image = workload, self.problem.image
        return [batch, image.positions(rows) if image else rows, columns]

    def describe(self) -> list[str]:
        return [str(variant) for variant in self.schedule.variants]

    @property
    def scratch_type(self) -> ir.Type:
        is_double = isinstance(self.problem.lhs.element, ir.F64Type)
        return ir.F64Type.get() if is_double else ir.F32Type.get()

    def scratch_elements(self, variant: CpuVariant) -> int:
        return sum(scratch_parts(self.problem, variant))

    def emit(self, bindings: Bindings) -> None:
        variants, point = self.schedule.variants, Point(bindings, self.sizes)
        sizes = self._multiplied([size.evaluate(bindings.size) for size in self.workload])
        scratch = allocate_scratch(max(map(self.scratch_elements, variants)), self.scratch_type)
        packed = [PackingBuffer.size(x.nc, x.kc) for x in variants if self.problem.packs_halves(x)]
        halves = allocate_scratch(max(packed), ir.F16Type.get()) if packed else None

        def run(variant: CpuVariant) -> None:
            batches, rows, columns = partition.current_workgroup(sizes, (1, variant.mr, variant.nr))
            for batch in emit.loop(batches.start, batches.end):
                arguments = point.at(self.batch, batch), *scratch, batch, rows, columns
                LoopNest(self.problem, variant, *arguments, halves).generate()

        for _ in emit.when(partition.has_work()):
            partition.choose_variant(self.schedule, sizes[1], run)


def _factor(operand: TiledOperand) -> Factor:
    """Presents an operand as a matrix. Two bf16 or four bytes along K are one 32-bit element."""
    *batch, count, depth, width, together = shape_of(operand.tiles)
    if quantized := operand.quantized:
        words, scales = map(_in_panels, (quantized.words, quantized.scales))
        return replace(words, int_format=quantized.int_format, scales=scales)
    view = view_of(operand.value)
    element = integer(32) if together.factor > 1 else tensors.element_type(view.base)
    if operand.source is None:
        return Factor(view.base, element, Layout.panels(count, depth, width.factor, product(batch)))
    layout = Layout.strided(view.address, operand.source.groups)
    if layout.columns.axes[-1][1] != ONE:
        return Factor(view.base, tensors.element_type(view.base), layout)
    return Factor(
        view.base, element, layout.in_words(together.factor) if together.factor > 1 else layout
    )


def _in_panels(tensor: ir.Value) -> Factor:
    batch, count, depth, width = shape_of(tensor)
    layout = Layout.panels(count, depth, width.factor, batch)
    return Factor(tensor, tensors.element_type(tensor), layout)
