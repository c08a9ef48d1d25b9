"""How an attention workgroup divides the worker's scratch."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate

from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.online_softmax import OnlineSoftmax
from tilewright.codegen.cpu.packing import PackingBuffer
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant
from tilewright.schedule.schedules import PANEL


@dataclass(frozen=True)
class AttentionScratch:
    queries: PackingBuffer
    keys: PackingBuffer
    values: PackingBuffer
    scores: Matrix
    softmax: OnlineSoftmax

    @staticmethod
    def parts(variant: CpuVariant, depth: int, width: int, lanes: int) -> list[int]:
        """The f32 elements of each field, where the softmax has two parts."""
        areas = [*_areas(variant, depth, width), (variant.mr, variant.nc)]
        acc = variant.mc * math.ceil(width / variant.nr) * variant.nr
        return [*(PackingBuffer.size(*each) for each in areas), acc, variant.mc * 2 * lanes]

    @staticmethod
    def divide(
        scratch: ir.Value, base: Index, variant: CpuVariant, depth: int, width: int, lanes: int
    ) -> AttentionScratch:
        starts = list(accumulate(AttentionScratch.parts(variant, depth, width, lanes), initial=0))
        areas = _areas(variant, depth, width)
        width = math.ceil(width / variant.nr) * variant.nr
        queries, keys, values = (
            PackingBuffer(scratch, base + start, *shape, lanes)
            for start, shape in zip(starts, areas, strict=False)
        )
        pitch = PackingBuffer.size(1, variant.nc)
        scores = Matrix.dense(scratch, base + starts[3], variant.mr, pitch)
        acc = Matrix.dense(scratch, base + starts[4], variant.mc, width)
        state = Matrix.dense(scratch, base + starts[5], variant.mc, 2 * lanes)
        softmax = OnlineSoftmax(acc, state, width, lanes)
        return AttentionScratch(queries, keys, values, scores, softmax)


def _areas(variant: CpuVariant, depth: int, width: int) -> list[tuple[int, int]]:
    """The rows and the depth of the packed queries, keys and values."""
    depth, width = (math.ceil(x / unit) * unit for x, unit in ((depth, PANEL), (width, variant.nr)))
    is_packed = variant.rhs is Access.PACKED_PER_BLOCK
    return [(variant.mc, depth), (variant.nc * is_packed, depth), (width * is_packed, variant.nc)]
