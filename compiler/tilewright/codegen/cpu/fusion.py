"""The fusion kernel: norms, softmax, pooling, other reductions, scatters, and elementwise work.

for each index of the axes that the reductions keep:
    for each reduction: loop over its axes
    loop over the result's other axes, and store

The vectors run along whichever of these axes is innermost in memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.fusion_loops import FusionLoops, plan_loops
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.reducing import CHAINS, Carried, Reducer, fusion_origin, whole_ranges
from tilewright.mlir import emit, ir, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product
from tilewright.schedule.schedules import FusionSchedule
from tilewright.targets import Cpu
from tilewright_runtime.limits import MAX_ELEMENTS


@dataclass(frozen=True)
class FusionKernel:
    loops: FusionLoops
    lanes: int
    schedule: FusionSchedule

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> FusionKernel:
        loops = plan_loops(ops.returned(function))
        return FusionKernel(loops, cpu.vectors.lanes, FusionSchedule.of(function, position))

    @property
    def workload(self) -> list[Extent]:
        """The three outer loops, and the elements that one of their rounds visits."""
        loops = self.loops
        nest = loops.reductions[0].loops if loops.reductions else loops.inner
        inside = [axis for loop in nest for axis in loop]
        outer = (loops.batch, loops.rows, loops.columns, inside)
        return [product(loops.sizes[axis] for axis in each) for each in outer]

    @property
    def _tiles(self) -> list[int]:
        loops, width = self.loops, max(CHAINS, self.schedule.vectors) * self.lanes
        tiles = zip((loops.batch, loops.rows, loops.columns), (1, 1, width), strict=True)
        return [MAX_ELEMENTS if set(loop) & set(loops.in_order) else tile for loop, tile in tiles]

    @property
    def _vectors_together(self) -> int:
        """The number of vectors in one iteration of the loop over the columns."""
        if self.schedule.vectors:
            return self.schedule.vectors
        columns = self.workload[2]
        if self.loops.reductions:
            # Half as many chains are better than a remainder loop.
            is_half = columns.factor % (CHAINS * self.lanes) == CHAINS // 2 * self.lanes
            return CHAINS // 2 if is_half else CHAINS
        if self.loops.accumulates:
            # Each iteration loads and clamps the row's index again, because LLVM cannot prove that
            # the stores leave it alone. So an iteration takes as many vectors as the row can fill.
            filled = (columns.static or MAX_ELEMENTS) // self.lanes
            return next((count for count in (CHAINS, CHAINS // 2) if count <= filled), 1)
        return 1

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        batch, rows, columns, inside = workload
        elements = batch * rows * columns * inside.max(1)
        worthwhile = elements.ceildiv(partition.ELEMENTS_PER_WORKGROUP)
        return partition.count_shares(
            workload[:3], self._tiles, workers, worthwhile, self.schedule.jobs_per_worker
        )

    def describe(self) -> list[str]:
        batch, rows, columns, inside = self.workload
        shape = f"{batch * rows} rows of {columns if self.loops.columns else inside}"
        if not self.loops.reductions:
            return [f"one pass over {shape}"]
        way = f"across {inside} elements" if self.loops.columns else "along each row"
        return [f"{shape}; reductions {way}: {len(self.loops.reductions)}"]

    def emit(self, bindings: Bindings) -> None:
        loops, reducer = self.loops, Reducer(self.loops, self.lanes)

        inner = {axis for loop in loops.inner for axis in loop}
        for_rows = {
            x: axes for x, axes in loops.results.items() if inner and inner.isdisjoint(axes)
        }

        def store(point: Point, _nothing: Carried) -> Carried:
            for result, axes in loops.results.items():
                if result not in for_rows:
                    point.store(result, axes)
            return []

        def round_(point: Point, _nothing: Carried) -> Carried:
            point = reducer.reduced(point)
            for result, axes in for_rows.items():
                point.store(result, axes)
            reducer.nest(point, whole_ranges(point, loops.inner), 1, [[], []], store)
            return []

        origin = fusion_origin(loops, bindings)
        sizes = [size.evaluate(bindings.size) for size in self.workload[:3]]
        for _ in emit.when(partition.has_work()):
            batches, rows, columns = partition.current_workgroup(sizes, self._tiles)
            for batch in emit.loop(batches.start, batches.end):
                for row in emit.loop(rows.start, rows.end):
                    point = origin.at(loops.batch, batch).at(loops.rows, row)
                    if loops.lanes_may_collide:
                        for column in emit.loop(columns.start, columns.end):
                            round_(point.at(loops.columns, column), [])
                    elif loops.columns:
                        span, wide = (columns.start, columns.end), self._vectors_together
                        reducer.along(point, loops.columns, span, wide, [[], []], round_)
                    else:
                        round_(point, [])
