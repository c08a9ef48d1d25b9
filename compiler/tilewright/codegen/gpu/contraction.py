"""The contraction kernel, for products and convolutions, with its epilogue."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

from tilewright.analysis.product import TiledProduct, read_product, scheduled_ops
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.partition import by_path
from tilewright.codegen.common.points import Loop, Point
from tilewright.codegen.gpu.matrix.contraction import MatrixTile
from tilewright.codegen.gpu.matrix.fragments import Fragments
from tilewright.codegen.gpu.matrix_vector import Slices
from tilewright.codegen.gpu.paths import count_blocks, for_each_block, in_bands
from tilewright.codegen.gpu.quads import Quad
from tilewright.codegen.gpu.sources import Elements, source_of
from tilewright.codegen.gpu.tiles import Tile
from tilewright.codegen.gpu.workgroups import Workgroup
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
from tilewright.targets.gpus import QUAD, THREADS


@dataclass(frozen=True)
class ContractionKernel:
    products: list[TiledProduct]
    """They share their left-hand side."""
    sizes: dict[Hashable, Extent]
    """Of the axes of the sums."""
    batch: Loop
    epilogue: Epilogue
    gpu: Gpu

    @staticmethod
    def read(function: ir.Operation, gpu: Gpu) -> ContractionKernel:
        products = [read_product(op) for op in scheduled_ops(function)]
        *_, batch, rows, columns = map(tuple, [[], *products[0].sums.groups])
        shape = shape_of(products[0].sums.value)
        sums = {each.sums.value: tuple(range(len(shape))) for each in products}
        epilogue = Epilogue.of(function, sums, rows, columns)
        return ContractionKernel(products, dict(enumerate(shape)), batch, epilogue, gpu)

    @property
    def workload(self) -> list[Extent]:
        """Batch, M, N and K."""
        loops = self.batch, self.epilogue.rows, self.epilogue.columns
        return [*(product(self.sizes[axis] for axis in loop) for loop in loops), self._depth]

    def count_jobs(self, workload: Sequence[Index]) -> Index:
        return count_blocks(self.schedule, workload[:3])

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        def rounds(path: GpuVariant) -> Index:
            inner = 0 if isinstance(path, Sliced) else path.kc // QUAD
            return workload[3].ceildiv(path.kc) * (1 + inner)

        return by_path(self.schedule, workload[1], lambda path: [rounds(path)])[0]

    def describe(self) -> list[str]:
        def describe(path: GpuVariant) -> str:
            rows = path.condition
            if isinstance(path, Sliced):
                threads = THREADS * QUAD // path.nc
                return f"{rows}: {path.nc} columns to a workgroup, K over {threads} threads"
            block = f"{path.mc}x{path.nc}x{path.kc} block in shared memory"
            if isinstance(path, OnMatrixUnits):
                tile = f"{path.mr}x{path.nr} tile for each subgroup on {path.unit}"
                return f"{rows}: {tile}, {path.stages} stages of a {block}"
            return f"{rows}: {path.mr}x{path.nr} tile in registers, {block}"

        return list(map(describe, self.schedule.paths))

    def emit(self, bindings: Bindings) -> None:
        group, origin = Workgroup(bindings, self.gpu), Point(bindings, self.sizes)
        *sizes, depth = (size.evaluate(bindings.size) for size in self.workload)
        epilogue, results = self.epilogue, [each.sums.value for each in self.products]

        def emit_job(path: GpuVariant, batch: Index, row: Index, column: Index) -> None:
            lhs = source_of(self.products[0].lhs, bindings, batch)
            assert isinstance(lhs, Elements)  # codes are always on the right
            rhs = [source_of(each.rhs, bindings, batch) for each in self.products]
            work: Slices | Tile | MatrixTile = Tile(group, path, row, column)
            if isinstance(path, OnMatrixUnits):
                element = tensors.element_type(lhs.operand.value)
                work = MatrixTile(Fragments(group, path, element), row, column)
            elif isinstance(path, Sliced):
                work = Slices.of(group, path, column, rhs[0].along_k)
            sums = emit.changed_if(
                Index(0) < depth,
                work.zeros(len(rhs)),
                lambda x: work.multiply(lhs, rhs, self._depth, x),
            )
            for at, start, totals in work.finished(sums):
                for _ in emit.when(at < sizes[1]):
                    point = origin.at(self.batch, batch).at(epilogue.rows, at)
                    known = dict(zip(results, totals, strict=True))
                    for here in Quad(point, epilogue.columns, start).visit(known):
                        epilogue.store(here)

        for_each_block(self.schedule, sizes, in_bands, emit_job)

    @cached_property
    def schedule(self) -> GpuSchedule:
        return gpu_schedule(self.products[0].mmt4d)

    @property
    def _depth(self) -> Extent:
        lhs = self.products[0].lhs
        if lhs.source is None:
            return shape_of(lhs.tiles)[-3]
        return product(shape_of(lhs.value)[axis] for axis in lhs.source.groups[-1])
