"""How an attention job divides the worker's scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate

from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.online_softmax import OnlineSoftmax
from tilewright.codegen.cpu.staging import StagingArea
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant
from tilewright.schedule.schedules import PANEL


@dataclass(frozen=True)
class Room:
    queries: StagingArea
    keys: StagingArea
    values: StagingArea
    scores: Matrix
    softmax: OnlineSoftmax

    @staticmethod
    def parts(path: CpuVariant, depth: int, width: int, lanes: int) -> list[int]:
        """In f32 elements: the three staged areas, the scores, the sums and the softmax's state."""
        areas = [*_areas(path, depth, width), (path.mr, path.nc)]
        sums = path.mc * math.ceil(width / path.nr) * path.nr
        return [*(StagingArea.size(*each) for each in areas), sums, path.mc * 2 * lanes]

    @staticmethod
    def divide(
        scratch: ir.Value, base: Index, path: CpuVariant, depth: int, width: int, lanes: int
    ) -> Room:
        starts = list(accumulate(Room.parts(path, depth, width, lanes), initial=0))
        areas = _areas(path, depth, width)
        width = math.ceil(width / path.nr) * path.nr
        queries, keys, values = (
            StagingArea(scratch, base + start, *shape, lanes)
            for start, shape in zip(starts, areas, strict=False)
        )
        scores = Matrix.dense(scratch, base + starts[3], path.mr, StagingArea.size(1, path.nc))
        sums = Matrix.dense(scratch, base + starts[4], path.mc, width)
        state = Matrix.dense(scratch, base + starts[5], path.mc, 2 * lanes)
        return Room(queries, keys, values, scores, OnlineSoftmax(sums, state, width, lanes))


def _areas(path: CpuVariant, depth: int, width: int) -> list[tuple[int, int]]:
    """The rows and the depth of the staged queries, keys and values."""
    depth, width = (math.ceil(x / unit) * unit for x, unit in ((depth, PANEL), (width, path.nr)))
    is_staged = path.rhs is Access.PACKED_PER_BLOCK
    return [(path.mc, depth), (path.nc * is_staged, depth), (width * is_staged, path.nc)]
