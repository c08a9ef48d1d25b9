"""The attention kernel. The scores exist only a tile at a time, under an online softmax.

for each block of keys that one of the workgroup's queries can see:
    scores = queries * keys
    weights = exp(masked scores - largest logit), and rescale the accumulators
    accumulators += weights * values
divide the accumulators by the sums of their weights, apply the epilogue and store
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.masked_keys import skips_without_search
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.partition import by_variant
from tilewright.codegen.common.points import Point
from tilewright.codegen.gpu.attention_tiles import ManyQueries, OneQuery
from tilewright.codegen.gpu.grids import count_blocks, for_each_block, in_bands, last_rows_first
from tilewright.codegen.gpu.matrix.attention import MatrixQueries
from tilewright.codegen.gpu.workgroups import Workgroup
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.patterns.attention import Attention
from tilewright.schedule.gpu_variants import (
    GpuSchedule,
    GpuVariant,
    OnMatrixUnits,
    Sliced,
    Tiled,
    gpu_schedule,
)
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Gpu

_TILES: dict[type, Any] = {Sliced: OneQuery, Tiled: ManyQueries, OnMatrixUnits: MatrixQueries}


@dataclass(frozen=True)
class GpuAttention:
    op: Attention
    schedule: GpuSchedule
    epilogue: Epilogue
    gpu: Gpu

    @staticmethod
    def read(function: ir.Operation, gpu: Gpu) -> GpuAttention:
        (op,) = scheduled_attention(function)
        epilogue = Epilogue.of(function, {op.result.value: op.result.axes}, op.queries, op.features)
        return GpuAttention(op, gpu_schedule(op.value_product.op), epilogue, gpu)

    @property
    def workload(self) -> list[Extent]:
        op = self.op
        return [op.extent(each) for each in (op.batch, op.queries, op.features, op.keys)]

    def count_tiles(self, workload: Sequence[Index]) -> Index:
        return count_blocks(self.schedule, workload[:3])

    def count_rounds(self, workload: Sequence[Index]) -> Index:
        depth = self.op.extent(self.op.depth).factor

        def rounds(variant: GpuVariant) -> Index:
            second = variant.nc if isinstance(variant, Sliced) else variant.kc
            # A tile takes five rounds for 16 steps, and a few more loops start for each block.
            return workload[3].ceildiv(variant.kc) * ((depth + second) // 3 + PANEL)

        return by_variant(self.schedule, workload[1], lambda variant: [rounds(variant)])[0]

    def describe(self) -> list[str]:
        skips = ", skipping blocks that are masked" if skips_without_search(self.op) else ""

        def describe(variant: GpuVariant) -> str:
            if isinstance(variant, Sliced):
                return f"one query: a thread for each of {variant.kc} keys at a time"
            where = (
                f"on {variant.unit}" if isinstance(variant, OnMatrixUnits) else "in shared memory"
            )
            return f"{variant.mc} queries by {variant.kc} keys at a time, {where}{variant.sharing}"

        return [describe(variant) + skips for variant in self.schedule.variants]

    def emit(self, bindings: Bindings) -> None:
        group, origin = Workgroup(bindings, self.gpu), Point(bindings, self.op.sizes)

        def emit_tile(variant: GpuVariant, batch: Index, row: Index, column: Index) -> None:
            point = origin.at(self.op.batch, batch)
            _TILES[type(variant)](
                self.op, self.epilogue, group, variant, point, row, column
            ).generate()

        sizes = [size.evaluate(bindings.size) for size in self.workload[:3]]
        order = last_rows_first if skips_without_search(self.op) else in_bands
        for_each_block(self.schedule, sizes, order, emit_tile)
