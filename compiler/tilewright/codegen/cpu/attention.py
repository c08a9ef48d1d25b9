"""The attention kernel. The scores exist only a tile at a time, under an online softmax.

for each block of keys that the job's queries can see:
    stage the keys and the values, unless there is only one query
    for each tile of queries:
        scores = queries * keys
        for each query: mask them, raise them to powers, and rescale what was summed before
        sums += powers * values
for each query: divide its sums by its total, apply the epilogue and store
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.attention import scheduled_attention
from tilewright.codegen.common import partition, vectors
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import L2, Matrix, Run, runs
from tilewright.codegen.common.points import Loop, Point, place_of
from tilewright.codegen.common.visibility import Visibility
from tilewright.codegen.cpu.attention_room import Room
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.mlir import emit, ir
from tilewright.mlir.attention import Attention
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.mlir.structured import Operand
from tilewright.mlir.views import view_of
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, Dot, cpu_schedules
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu, VectorUnit

# Staging the keys and values costs as much as multiplying about this many queries by them.
_STAGING_IN_QUERIES = 4
# With this many times as many queries in a job, the staging no longer shows.
_LEAST_QUERIES = 16 * _STAGING_IN_QUERIES
# A block is searched this many keys at a time, which is one vector of truth values or four.
_SEARCH, _WIDE_SEARCH = 32, 128
# Enough rows of keys to cover the latency of memory.
_KEYS_AHEAD = 32


@dataclass(frozen=True)
class AttentionKernel:
    op: Attention
    schedule: CpuSchedule
    """A job has `mc` queries, and takes `nc` keys at a time."""
    epilogue: Epilogue
    unit: VectorUnit

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> AttentionKernel:
        (op,) = scheduled_attention(function)
        schedule = cpu_schedules(op.weighing.op)[position]
        epilogue = Epilogue.of(function, {op.result.value: op.result.axes}, op.queries, op.features)
        return AttentionKernel(op, schedule, epilogue, cpu.vectors)

    @property
    def workload(self) -> list[Extent]:
        return [self.op.extent(self.op.batch), self.op.extent(self.op.queries)]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        batch, queries = workload
        # With one query, neighbouring heads stay together: they may read the same keys.
        parts = emit.select(queries <= 1, 0, batch * queries.ceildiv(_LEAST_QUERIES))
        worthwhile = parts.max(workers)
        sizes, last = [batch, queries, Index(1)], self.schedule.paths[-1]
        return partition.count_shares(
            sizes, (1, last.mr, 1), workers, worthwhile, last.jobs_per_worker
        )

    def describe(self) -> list[str]:
        skips = ", skipping those that are masked" if self.op.masks else ""
        heads = f" of {self.op.sharing} heads" if self.op.sharing > 1 else ""
        return [
            f"one query{heads}: {x.nc} keys at a time, in place{skips}"
            if isinstance(x, Dot)
            else f"{x.mr}x{x.nr} tile, {x.mc} queries by {x.nc} keys at a time{skips}"
            for x in self.schedule.paths
        ]

    def emit(self, bindings: Bindings) -> None:
        origin = Point(bindings, self.op.sizes)
        depth, width = (origin.extent(x).factor for x in (self.op.depth, self.op.features))
        paths, lanes = self.schedule.paths, self.unit.lanes
        scratch = allocate_scratch(max(sum(Room.parts(x, depth, width, lanes)) for x in paths))
        sizes = [*(size.evaluate(bindings.size) for size in self.workload), Index(1)]

        def run(path: CpuVariant) -> None:
            room = Room.divide(*scratch, path, depth, width, lanes)
            batches, share, _ = partition.current_job(sizes, (1, paths[-1].mr, 1))
            if isinstance(path, Dot) and path.mc > 1:
                for heads in _groups(batches, self.op.sharing):
                    point = origin.at(self.op.queries, Index(0)).at(self.op.batch, heads.start)
                    _Job(self, path, room, point, self.op.batch, heads).generate()
                return
            for batch in emit.loop(batches.start, batches.end):
                point = origin.at(self.op.batch, batch)
                for start, length in emit.blocks(share.length, path.mc):
                    queries = share.part(start, Index(1) if path.mc == 1 else length)
                    _Job(self, path, room, point, self.op.queries, queries).generate()

        for _ in emit.when(partition.is_job()):
            partition.choose_path(self.schedule, sizes[1], run)


def _groups(heads: Span, size: int) -> Iterator[Span]:
    """The parts of the span between the multiples of `size`."""
    for first in emit.loop(heads.start - heads.start % size, heads.end, size):
        start = first.max(heads.start)
        yield Span(start, (first + size).min(heads.end) - start)


@dataclass(frozen=True)
class _Job:
    kernel: AttentionKernel
    path: CpuVariant
    room: Room
    point: Point
    rows: Loop
    """What counts the queries: their own axes, or the heads of a single one that share keys."""
    queries: Span

    def generate(self) -> None:
        op, softmax = self.kernel.op, self.room.softmax
        depth, features = (Span(Index(0), self.point.length(x)) for x in (op.depth, op.features))
        staged, keys = self._stage_queries(depth), self.point.length(op.keys)
        for is_strict in self._passes():
            for row in emit.loop(0, self.queries.length):
                softmax.start(row)
            visibility = Visibility(op, self.point, self.rows, self.path.nc, is_strict)
            end = visibility.end(self.queries, keys, _WIDE_SEARCH) if self._is_long else keys
            for start, length in emit.blocks(end, self.path.nc):
                seen = visibility.through_last(self.queries, Span(start, length), _SEARCH)
                for _ in emit.when(Index(0) < seen.length):
                    self._take_block(staged, seen, features, visibility)
        for _ in emit.when(Index(0) < keys):
            for row in emit.loop(0, self.queries.length):
                softmax.normalize(row, self.point.evaluate(op.first_total))
        sums, lanes = {op.result.value: softmax.sums}, self.kernel.unit.lanes
        replace(self.kernel.epilogue, rows=self.rows).finish(
            self.point, sums, self.queries, features, lanes
        )

    @property
    def _is_long(self) -> bool:
        """Most of a long cache is hidden, and is passed over in wider steps."""
        keys, block = self.point.extent(self.kernel.op.keys).static or 0, self.path.nc
        is_even = keys % _WIDE_SEARCH == block % _WIDE_SEARCH == 0
        return bool(self.kernel.op.masks) and keys > block and is_even

    def _passes(self) -> Iterator[emit.Condition]:
        """A query that has met no ordinary logit needs the keys that a finite mask hides."""
        if not any(mask.may_be_finite for mask in self.kernel.op.masks):
            yield False
            return
        for number in emit.loop(0, 2):
            rows = emit.select(number.equals(0), 0, self.queries.length)
            last_blind = emit.through_last(rows, self.room.softmax.is_blind)
            for _ in emit.when(number <= last_blind):
                yield number.equals(1)

    def _take_block(
        self, staged: Block, keys: Span, features: Span, visibility: Visibility
    ) -> None:
        op, path, room = self.kernel.op, self.path, self.room
        key = Block(self._matrix(op.key, op.keys, op.depth), keys, staged.depth)
        value = Block(self._matrix(op.value, op.features, op.keys), features, keys)
        if path.rhs is Access.PACKED_PER_BLOCK:
            key, value = room.keys.as_panels(key, path.nr), room.values.as_panels(value, path.nr)
        for row, height in emit.blocks(self.queries.length, path.mr):
            queries = self.queries.part(row, height)
            seen = visibility.through_last(queries, keys, self.kernel.unit.lanes)
            for _ in emit.when(Index(0) < seen.length):
                self._attend(staged.part(row, height), key, value, seen)

    def _stage_queries(self, depth: Span) -> Block:
        """This is where a prologue runs, such as a rotary embedding."""
        op, lanes, staged = self.kernel.op, self.kernel.unit.lanes, self.room.queries.matrix
        is_ragged = self.point.extent(op.depth).factor % lanes != 0
        for row in emit.loop(0, self.queries.length):
            point = self.point.at(self.rows, self.queries.start + row)
            for run in runs(depth.start, depth.length, lanes, is_ragged):
                values = point.at(op.depth, run).vector(op.query)
                staged.row(row).store(Run(run.start, lanes), vectors.to_f32(values))
        return Block(staged, Span(Index(0), self.queries.length), depth)

    def _attend(self, query: Block, key: Block, value: Block, keys: Span) -> None:
        """For one tile of queries and one block of keys."""
        op, path, unit, room = self.kernel.op, self.path, self.kernel.unit, self.room
        count, vectors_in_tile = self.point.extent(op.queries).static, path.nr // unit.lanes
        # A staged tile may run past the last query, so a few heights serve every count.
        heights = tile_sizes(count, path.mr) if count else sorted({1, path.mr // 2 or 1, path.mr})
        depth_unit = self.point.extent(op.depth).factor
        if isinstance(path, Dot):
            heights = tile_sizes(1 if path.mc == 1 else None, path.mr)
            self._score_in_place(query, key, value, keys.length, heights)
        else:
            for column, width in emit.blocks(keys.length, path.nr):
                scores = room.scores.corner(0, column)
                tile = Tile(query, key.part(column, width), scores, True, depth_unit, unit)
                widths = sorted({(vectors_in_tile + 1) // 2, vectors_in_tile})
                tile.specialize(heights, widths, tile.outer_products)
        for row in emit.loop(0, query.rows.length):
            self._find_largest(query.rows.start + row, row, keys)
        # In a loop of its own, so that no query's powers wait for its largest logit.
        for row in emit.loop(0, query.rows.length):
            room.softmax.weigh(query.rows.start + row, room.scores.row(row), keys.length)
        depth = Span(Index(0), keys.length)
        powers = Block(room.scores, Span(Index(0), query.rows.length), depth)
        features = self.point.extent(op.features).factor
        widths = tile_sizes(math.ceil(features / unit.lanes), vectors_in_tile)
        for column, width in emit.blocks(features, path.nr):
            sums = room.softmax.sums.corner(query.rows.start, column)
            tile = Tile(powers, value.part(column, width), sums, False, 1, unit)
            tile.specialize(heights, widths, tile.outer_products)

    def _score_in_place(
        self, query: Block, key: Block, value: Block, count: Index, heights: list[int]
    ) -> None:
        """A cache comes from memory, so later keys and these keys' values are fetched meanwhile."""
        op, unit = self.kernel.op, self.kernel.unit
        depth, features = (self.point.extent(x).factor for x in (op.depth, op.features))
        for start, length in emit.blocks(count, PANEL):
            for at in emit.loop(key.rows.start + start, key.rows.start + start + PANEL):
                rows = key.matrix.row(at + _KEYS_AHEAD), value.matrix.transposed.row(at)
                for row, size in zip(rows, (depth, features), strict=True):
                    for column in range(0, size, key.matrix.line):
                        row.prefetch(Run(Index(column), 1), level=L2)
            scores = self.room.scores.corner(0, start)
            tile = Tile(query, key.part(start, length), scores, True, depth, unit)
            emit.specialize(query.rows.length, heights, tile.dot_products)

    def _find_largest(self, query: Index, row: Index, keys: Span) -> None:
        op = self.kernel.op
        point = self.point.at(self.rows, self.queries.start + query)

        def logits(run: Run, scores: ir.Value) -> ir.Value:
            here = point.at(op.keys, Run(keys.start + run.start, run.width, run.valid))
            return here.knowing({op.scores.op.result: scores}).vector(op.logits)

        is_ragged = self.point.extent(op.keys).factor % self.kernel.unit.lanes != 0
        scores, has_earlier = self.room.scores.row(row), Index(0) < keys.start
        self.room.softmax.find_largest(query, scores, keys.length, is_ragged, logits, has_earlier)

    def _matrix(self, operand: Operand, rows: Loop, columns: Loop) -> Matrix:
        view, bindings = view_of(operand.value), self.point.bindings
        buffer = bindings.buffer(view.base)
        start = self.point.row(buffer, view.address, place_of(operand.axes)).base

        def axes(loop: Sequence[Hashable]) -> list[int]:
            return [operand.axes.index(each) for each in loop]

        layout = Layout.strided(view.address, [axes(rows), axes(columns)])
        return Matrix(buffer, start, layout.rows, layout.columns, bindings.size)
