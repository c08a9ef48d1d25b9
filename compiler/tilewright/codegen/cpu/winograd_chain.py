"""Winograd's three steps in one kernel, which keeps the transformed tiles in the cache.

for each block of tiles:
    transform their inputs into the scratch
    for each point of a tile: multiply the block's channels by that point's filters
    transform the sums back, and apply the epilogue
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.codegen.common import partition
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point, Staged
from tilewright.codegen.cpu.taps import TapTable
from tilewright.codegen.cpu.tiles import Tile
from tilewright.codegen.cpu.winograd import InputTransform, OutputTransform, read_transforms
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.schedules import FusionSchedule
from tilewright.schedule.winograd_blocks import WinogradBlock
from tilewright.targets import Cpu


def read_winograd(
    function: ir.Operation, cpu: Cpu, position: int
) -> InputTransform | OutputTransform | WinogradChain:
    first, *rest = read_transforms(function, cpu, position)
    if not rest:
        return first
    assert isinstance(first, InputTransform)
    assert isinstance(rest[0], OutputTransform)
    direct = rest[0].direct
    block = WinogradBlock.choose(first.span**2 * direct.groups, direct.depth, direct.features, cpu)
    assert block is not None
    return WinogradChain(first, rest[0], block, cpu, first.schedule)


@dataclass(frozen=True)
class WinogradChain:
    inputs: InputTransform
    outputs: OutputTransform
    block: WinogradBlock
    cpu: Cpu
    schedule: FusionSchedule

    @property
    def workload(self) -> list[Extent]:
        return self.inputs.workload

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        sizes, blocks = [Index(1), *workload, Index(1)], workload[0].ceildiv(self.block.tiles)
        return partition.count_shares(
            sizes, self._units, workers, blocks, self.schedule.jobs_per_worker
        )

    def describe(self) -> list[str]:
        block, (tiles, *_) = self.block, self.inputs.describe()
        return [f"{tiles}, {block.tiles} at a time through a {block.mr}x{block.nr} tile"]

    @property
    def scratch_parts(self) -> list[int]:
        """The f32 elements for the transformed inputs, the sums, the pixels and the taps."""
        blocks = (self.block.tiles * each.tile_elements for each in (self.inputs, self.outputs))
        return [*blocks, self.outputs.scratch, self.inputs.windows.scratch]

    def emit(self, bindings: Bindings) -> None:
        scratch = allocate_scratch(sum(self.scratch_parts))
        for _ in emit.when(partition.has_work()):
            extents = [Index(1), self.inputs.tiles.evaluate(bindings.size), Index(1)]
            self.convolve(
                bindings, partition.current_workgroup(extents, self._units)[1], scratch, {}
            )

    def convolve(
        self, bindings: Bindings, share: Span, space: tuple[ir.Value, Index], staged: Staged
    ) -> None:
        """Takes some tiles through all three steps. Results in `staged` go to the scratch."""
        (scratch, base), sizes = space, self.scratch_parts
        transformed, sums, pixels, taps = (base + sum(sizes[:part]) for part in range(len(sizes)))
        table = TapTable(self.inputs.windows, Point(bindings, {}), Pointer.to(scratch).plus(taps))
        for start, length in emit.blocks(share.length, self.block.tiles):
            tiles = share.part(start, length)
            self.inputs.transform(table, tiles, scratch, transformed)
            with bindings.float_mode.switched(
                flushes=True, is_needed=self.cpu.subnormals_stall_fma
            ):
                self._multiply(bindings, scratch, transformed, sums, length)
            self.outputs.transform(bindings, tiles, scratch, sums, (scratch, pixels), staged)

    @property
    def _units(self) -> tuple[int, int, int]:
        return 1, self.block.mr, 1

    def _multiply(
        self, bindings: Bindings, scratch: ir.Value, lhs: Index, sums: Index, rows: Index
    ) -> None:
        """Runs whole register tiles. Rows past the last are stale, and their sums go unread."""
        inputs = self.inputs
        outputs = self.outputs
        mr = self.block.mr
        nr = self.block.nr
        unit = self.cpu.vectors
        channels, features = outputs.direct.depth, outputs.direct.features
        depth, whole = Span(Index(0), Index(channels)), features - features % nr
        for point in emit.loop(0, inputs.span**2 * outputs.direct.groups):
            left = Matrix.dense(
                scratch, lhs + point * channels, self.block.tiles, inputs.tile_elements
            )
            acc = Matrix.dense(
                scratch, sums + point * features, self.block.tiles, outputs.tile_elements
            )
            filters = outputs.direct.filters_at(bindings, point)
            for first, end, width in ((0, whole, nr), (whole, features, features - whole)):
                for column in emit.loop(first, end, width or nr):
                    for row in emit.loop(0, rows, mr):
                        tiles = Block(left, Span(row, Index(mr)), depth)
                        weights = Block(filters, Span(column, Index(width)), depth)
                        tile = Tile(tiles, weights, acc.corner(row, column), True, channels, unit)
                        tile.outer_products(mr, width // unit.lanes, tile.unroll)
