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
from tilewright.targets import VectorUnit


@dataclass(frozen=True)
class AttentionScratch:
    queries: PackingBuffer
    keys: PackingBuffer
    values: PackingBuffer
    scores: Matrix
    weights: Matrix
    """The softmax's weights for one tile. If they stay f32, they overwrite the scores."""
    softmax: OnlineSoftmax


@dataclass(frozen=True)
class ScratchPlan:
    variant: CpuVariant
    depth: int
    """The number of elements in a key."""
    width: int
    """The number of elements in a value."""
    unit: VectorUnit
    in_pairs: bool
    """Whether the operands are packed as words of two bf16."""

    @property
    def parts(self) -> list[int]:
        """The sizes of the scratch's parts in f32: the `_areas`, then the softmax's two."""
        softmax = (self.variant.mc * x for x in (self._padded_width, 2 * self.unit.lanes))
        return [*(PackingBuffer.size(*each) for each in self._areas), *softmax]

    def divide(self, scratch: ir.Value, base: Index) -> AttentionScratch:
        starts, lanes = [base + x for x in accumulate(self.parts, initial=0)], self.unit.lanes
        queries, keys, values, scores, weights = (
            PackingBuffer(scratch, start, *shape, lanes)
            for start, shape in zip(starts, self._areas, strict=False)
        )
        acc = Matrix.dense(scratch, starts[5], self.variant.mc, self._padded_width)
        state = Matrix.dense(scratch, starts[6], self.variant.mc, 2 * lanes)
        pairs_for, weights = (self.unit, weights) if self.in_pairs else (None, scores)
        softmax = OnlineSoftmax(acc, state, self._padded_width, lanes, pairs_for)
        return AttentionScratch(queries, keys, values, scores.matrix, weights.matrix, softmax)

    @property
    def _padded_width(self) -> int:
        return math.ceil(self.width / self.variant.nr) * self.variant.nr

    @property
    def _areas(self) -> list[tuple[int, int]]:
        """The rows and words of the packed queries, keys and values, the scores and the weights."""
        variant, per_word = self.variant, 1 + self.in_pairs
        depth, keys = (math.ceil(x / per_word / PANEL) * PANEL for x in (self.depth, variant.nc))
        is_packed = variant.rhs is Access.PACKED_PER_BLOCK
        return [
            (variant.mc, depth),
            (variant.nc * is_packed, depth),
            (self._padded_width * is_packed, keys),
            (variant.mr, variant.nc),
            (variant.mr * self.in_pairs, keys),
        ]
