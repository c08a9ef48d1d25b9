"""The scatter kernel, as for a cache of keys. Of equal indices, the last one wins.

Each target row belongs to one of a few owners. Every owner goes through all the indices in order,
and writes the rows that are its own, with a thread for each quad.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.gpu.fusion import Nest
from tilewright.codegen.gpu.fusion_loops import FusionLoops
from tilewright.codegen.gpu.workgroups import Workgroup, current_workgroup
from tilewright.loops.coordinates import Loop, subscript_of
from tilewright.mlir import emit, ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent, product
from tilewright.mlir.scalars import Scalar
from tilewright.patterns.scatters import as_scatter
from tilewright.targets import Gpu
from tilewright.targets.gpus import THREADS

# A prime, so that rows at any usual stride are spread over all the owners.
_OWNERS = 127


@dataclass(frozen=True)
class GpuScatter:
    loops: FusionLoops
    gpu: Gpu

    @property
    def workload(self) -> list[Extent]:
        """The number of indices, and of the threads that write one row."""
        return [product(self.loops.fusion.sizes[axis] for axis in self._indices), self._row.rounds]

    def count_tiles(self, workload: Sequence[Index]) -> Index:
        return (workload[0].min(1) * _OWNERS * workload[1]).ceildiv(THREADS)

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        return workload[0]

    def describe(self) -> list[str]:
        indices, threads = self.workload
        return [f"{indices} rows in order, among {_OWNERS} owners of {threads} threads"]

    def emit(self, bindings: Bindings) -> None:
        thread, results = Workgroup(bindings, self.gpu).thread, self.loops.fusion.results
        count, threads = workload = [each.evaluate(bindings.size) for each in self.workload]
        scatter = as_scatter(ops.producer(next(iter(results))))
        assert scatter is not None
        for workgroup in current_workgroup(self.count_tiles(workload)):
            number, origin = workgroup * THREADS + thread, self.loops.origin(bindings)
            for at in emit.loop(0, count):
                point = origin.at(self._indices, at)
                place = subscript_of(results[scatter.op.result][: scatter.rows.type.rank])
                row = Scalar(point.evaluate(scatter.rows, place)).to_index()
                for _ in emit.when((row % _OWNERS).equals(number // threads)):
                    here = self._row.enter(point, number % threads)
                    for result, axes in results.items():
                        here.store(result, axes)

    @property
    def _indices(self) -> Loop:
        return self.loops.fusion.in_order

    @property
    def _row(self) -> Nest:
        free = [
            tuple(axis for axis in loop if axis not in self._indices) for loop in self.loops.outer
        ]
        return Nest.of(self.loops, free, may_have_quads=True)
