"""The kernel for matmuls, convolutions and other contractions, with its epilogue."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.analysis.contraction import TiledContraction, read_contraction, scheduled_ops
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.partition import by_variant
from tilewright.codegen.common.points import Point
from tilewright.codegen.gpu.grids import count_blocks, for_each_block, in_bands
from tilewright.codegen.gpu.matrix.contraction import MatrixTile
from tilewright.codegen.gpu.matrix.fragments import Fragments
from tilewright.codegen.gpu.matrix_vector import Slices
from tilewright.codegen.gpu.quads import Quad
from tilewright.codegen.gpu.sources import Elements, source_of
from tilewright.codegen.gpu.tiles import Tile
from tilewright.codegen.gpu.workgroups import Workgroup
from tilewright.loops.coordinates import Loop
from tilewright.mlir import emit, ir, tensors
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product, shape_of
from tilewright.schedule.gpu_variants import (
    GpuSchedule,
    GpuVariant,
    OnMatrixUnits,
    Sliced,
    gpu_schedule,
)
from tilewright.targets import Gpu
from tilewright.targets.gpus import QUAD


@dataclass(frozen=True)
class GpuContraction:
    contractions: list[TiledContraction]
    """The contractions of the dispatch, which share their left-hand side."""
    sizes: dict[Hashable, Extent]
    """The size of each axis of the result."""
    batch: Loop
    epilogue: Epilogue
    schedule: GpuSchedule
    gpu: Gpu

    @staticmethod
    def read(function: ir.Operation, gpu: Gpu) -> GpuContraction:
        contractions = [read_contraction(op) for op in scheduled_ops(function)]
        *_, batch, rows, columns = map(tuple, [[], *contractions[0].result.groups])
        shape = shape_of(contractions[0].result.value)
        acc = {each.result.value: tuple(range(len(shape))) for each in contractions}
        epilogue = Epilogue.of(function, acc, rows, columns)
        schedule = gpu_schedule(contractions[0].mmt4d)
        return GpuContraction(contractions, dict(enumerate(shape)), batch, epilogue, schedule, gpu)

    @property
    def workload(self) -> list[Extent]:
        """The sizes of the batch, M, N and K."""
        loops = self.batch, self.epilogue.rows, self.epilogue.columns
        return [*(product(self.sizes[axis] for axis in loop) for loop in loops), self._depth]

    def count_tiles(self, workload: Sequence[Index]) -> Index:
        return count_blocks(self.schedule, workload[:3])

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        def rounds(variant: GpuVariant) -> Index:
            inner = 0 if isinstance(variant, Sliced) else variant.kc // QUAD
            return workload[3].ceildiv(variant.kc) * (1 + inner)

        return by_variant(self.schedule, workload[1], lambda variant: [rounds(variant)])[0]

    def describe(self) -> list[str]:
        return list(map(str, self.schedule.variants))

    def emit(self, bindings: Bindings) -> None:
        group, origin = Workgroup(bindings, self.gpu), Point(bindings, self.sizes)
        *sizes, depth = (size.evaluate(bindings.size) for size in self.workload)
        epilogue, results = self.epilogue, [each.result.value for each in self.contractions]
        accumulator = tensors.element_type(self.contractions[0].mmt4d.result)

        def emit_tile(variant: GpuVariant, batch: Index, row: Index, column: Index) -> None:
            lhs = source_of(self.contractions[0].lhs, bindings, batch)
            assert isinstance(lhs, Elements)  # quantized values are always on the right
            rhs = [source_of(each.rhs, bindings, batch) for each in self.contractions]
            work: Slices | Tile | MatrixTile = Tile(group, variant, row, column, accumulator)
            if isinstance(variant, OnMatrixUnits):
                work = MatrixTile(Fragments(group, variant, lhs.element), row, column)
            elif isinstance(variant, Sliced):
                work = Slices.of(group, variant, column, rhs[0].along_k, accumulator)
            multiply = partial(work.multiply, lhs, rhs, self._depth)
            acc = emit.changed_if(Index(0) < depth, work.zeros(len(rhs)), multiply)
            for at, start, totals in work.finished(acc):
                for _ in emit.when(at < sizes[1]):
                    point = origin.at(self.batch, batch).at(epilogue.rows, at)
                    known = dict(zip(results, totals, strict=True))
                    for here in Quad(point, epilogue.columns, start).visit(known):
                        epilogue.store(here)

        for_each_block(self.schedule, sizes, in_bands, emit_tile)

    @property
    def _depth(self) -> Extent:
        lhs = self.contractions[0].lhs
        if lhs.source is None:
            return shape_of(lhs.tiles)[-3]
        return product(shape_of(lhs.value)[axis] for axis in lhs.source.groups[-1])
