"""The attention kernel. The scores exist only a tile at a time, under an online softmax.

for each block of keys that the job's queries can see:
    stage the keys and the values
    for each tile of queries:
        scores = queries * keys
        for each query: mask them, raise them to powers, and rescale what was summed before
        sums += powers * values
for each query: divide its sums by its total, apply the epilogue and store
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate

from tilewright.kernels import partition, vectors
from tilewright.kernels.bindings import Bindings, allocate_scratch
from tilewright.kernels.blocks import Block, Span
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.layouts import Layout
from tilewright.kernels.matrix import Matrix, Run, runs
from tilewright.kernels.online_softmax import OnlineSoftmax
from tilewright.kernels.points import Loop, Point, place_of
from tilewright.kernels.staging import StagingArea
from tilewright.kernels.tiles import Tile, tile_sizes
from tilewright.mlir import arith, emit, ir
from tilewright.mlir.attention import Attention, Hidden
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.mlir.structured import Operand, convert_float
from tilewright.mlir.views import view_of
from tilewright.targets import Cpu, VectorUnit
from tilewright.tiling.schedule import PANEL, Path
from tilewright.tiling.tile_attention import scheduled_attention

# Staging the keys and values costs as much as multiplying about this many queries by them.
_STAGING_IN_QUERIES = 4
# With this many times as many queries in a job, the staging no longer shows.
_LEAST_QUERIES = 16 * _STAGING_IN_QUERIES


@dataclass(frozen=True)
class AttentionKernel:
    op: Attention
    path: Path
    """A job has `mc` queries, and takes `nc` keys at a time."""
    epilogue: Epilogue
    unit: VectorUnit

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu) -> AttentionKernel:
        ((op, schedule),) = scheduled_attention(function)
        epilogue = Epilogue.of(function, {op.result.value: op.result.axes}, op.queries, op.features)
        return AttentionKernel(op, schedule.paths[0], epilogue, cpu.vectors)

    @property
    def workload(self) -> list[Extent]:
        return [self.op.extent(self.op.batch), self.op.extent(self.op.queries)]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        batch, queries = workload
        worthwhile = (batch * queries.ceildiv(_LEAST_QUERIES)).max(workers)
        sizes, tiles = [batch, queries, Index(1)], (1, self.path.mr, 1)
        return partition.count_shares(sizes, tiles, workers, worthwhile)

    def describe(self) -> list[str]:
        path = self.path
        skips = ", skipping those that are masked" if self.op.hidden else ""
        return [f"{path.mr}x{path.nr} tile, {path.mc} queries by {path.nc} keys at a time{skips}"]

    def emit(self, bindings: Bindings) -> None:
        origin = Point(bindings, self.op.sizes)
        depth, width = (origin.extent(x).factor for x in (self.op.depth, self.op.features))
        room = _Room.allocate(self.path, depth, width, self.unit.lanes)
        sizes = [*(size.evaluate(bindings.size) for size in self.workload), Index(1)]
        for _ in emit.when(partition.is_job()):
            batches, share, _ = partition.current_job(sizes, (1, self.path.mr, 1))
            for batch in emit.loop(batches.start, batches.end):
                for start, length in emit.blocks(share.length, self.path.mc):
                    point = origin.at(self.op.batch, batch)
                    _Job(self, room, point, batch, share.part(start, length)).generate()


@dataclass(frozen=True)
class _Room:
    """The parts of the worker's scratch."""

    queries: StagingArea
    keys: StagingArea
    values: StagingArea
    scores: Matrix
    softmax: OnlineSoftmax

    @staticmethod
    def allocate(path: Path, depth: int, width: int, lanes: int) -> _Room:
        depth, width = (
            math.ceil(x / unit) * unit for x, unit in ((depth, PANEL), (width, path.nr))
        )
        areas = [(path.mc, depth), (path.nc, depth), (width, path.nc)]
        sizes = [StagingArea.size(*each) for each in [*areas, (path.mr, path.nc)]]
        *starts, end = accumulate([*sizes, path.mc * width, path.mc * 2 * lanes], initial=0)
        scratch, base = allocate_scratch(end)
        queries, keys, values = (
            StagingArea(scratch, base + start, *shape, lanes)
            for start, shape in zip(starts, areas, strict=False)
        )
        scores = Matrix.dense(scratch, base + starts[3], path.mr, StagingArea.size(1, path.nc))
        sums = Matrix.dense(scratch, base + starts[4], path.mc, width)
        state = Matrix.dense(scratch, base + starts[5], path.mc, 2 * lanes)
        return _Room(queries, keys, values, scores, OnlineSoftmax(sums, state, width, lanes))


@dataclass(frozen=True)
class _Job:
    kernel: AttentionKernel
    room: _Room
    point: Point
    batch: Index
    queries: Span

    def generate(self) -> None:
        op, path, room = self.kernel.op, self.kernel.path, self.room
        depth, features = (Span(Index(0), self.point.length(x)) for x in (op.depth, op.features))
        staged = self._stage_queries(depth)
        for row in emit.loop(0, self.queries.length):
            room.softmax.start(row)
        for start, length in emit.blocks(self.point.length(op.keys), path.nc):
            keys = self._visible(self.queries, Span(start, length))
            for _ in emit.when(Index(0) < keys.length):
                key = Block(self._matrix(op.key, op.keys, op.depth), keys, depth)
                value = Block(self._matrix(op.value, op.features, op.keys), features, keys)
                key, value = (
                    room.keys.as_panels(key, path.nr),
                    room.values.as_panels(value, path.nr),
                )
                for row, height in emit.blocks(self.queries.length, path.mr):
                    seen = self._visible(self.queries.part(row, height), keys)
                    for _ in emit.when(Index(0) < seen.length):
                        self._attend(staged.part(row, height), key, value, seen)
        for _ in emit.when(Index(0) < self.point.length(op.keys)):
            for row in emit.loop(0, self.queries.length):
                room.softmax.normalize(row, self.point.evaluate(op.first_total))
        sums, lanes = {op.result.value: room.softmax.sums}, self.kernel.unit.lanes
        self.kernel.epilogue.finish(self.point, sums, self.queries, features, lanes)

    def _stage_queries(self, depth: Span) -> Block:
        """This is where a prologue runs, such as a rotary embedding."""
        op, lanes, staged = self.kernel.op, self.kernel.unit.lanes, self.room.queries.matrix
        is_ragged = self.point.extent(op.depth).factor % lanes != 0
        for row in emit.loop(0, self.queries.length):
            point = self.point.at(op.queries, self.queries.start + row)
            for run in runs(depth.start, depth.length, lanes, is_ragged):
                values = self._evaluate(point.at(op.depth, run), op.query)
                staged.row(row).store(
                    Run(run.start, lanes), convert_float(values, ir.F32Type.get())
                )
        return Block(staged, Span(Index(0), self.queries.length), depth)

    def _attend(self, query: Block, key: Block, value: Block, keys: Span) -> None:
        """For one tile of queries and one block of keys."""
        op, path, unit, room = self.kernel.op, self.kernel.path, self.kernel.unit, self.room
        count, vectors_in_tile = self.point.extent(op.queries).static, path.nr // unit.lanes
        # A staged tile may run past the last query, so a few heights serve every count.
        heights = tile_sizes(count, path.mr) if count else sorted({1, path.mr // 2 or 1, path.mr})
        depth_unit = self.point.extent(op.depth).factor
        for column, width in emit.blocks(keys.length, path.nr):
            scores = room.scores.corner(0, column)
            tile = Tile(query, key.part(column, width), scores, True, depth_unit, unit)
            tile.outer_products(heights, sorted({(vectors_in_tile + 1) // 2, vectors_in_tile}))
        for row in emit.loop(0, query.rows.length):
            self._weigh(query.rows.start + row, row, keys)
        powers = Block(room.scores, Span(Index(0), query.rows.length), Span(Index(0), keys.length))
        features = self.point.extent(op.features).factor
        widths = tile_sizes(math.ceil(features / unit.lanes), vectors_in_tile)
        for column, width in emit.blocks(features, path.nr):
            sums = room.softmax.sums.corner(query.rows.start, column)
            tile = Tile(powers, value.part(column, width), sums, False, 1, unit)
            tile.outer_products(heights, widths)

    def _weigh(self, query: Index, row: Index, keys: Span) -> None:
        op = self.kernel.op
        point = self.point.at(op.queries, self.queries.start + query)

        def logits(run: Run, scores: ir.Value) -> ir.Value:
            here = point.at(op.keys, Run(keys.start + run.start, run.width, run.valid))
            return self._evaluate(here.knowing({op.scores.op.result: scores}), op.logits)

        is_ragged = self.point.extent(op.keys).factor % self.kernel.unit.lanes != 0
        self.room.softmax.update(query, self.room.scores.row(row), keys.length, is_ragged, logits)

    def _visible(self, queries: Span, keys: Span) -> Span:
        """Without the keys at the end that the masks hide from all these queries."""
        op, lanes = self.kernel.op, self.kernel.unit.lanes
        if not op.hidden:
            return keys
        is_ragged = self.point.extent(op.keys).factor % lanes != 0

        def sees(query: Index, vector: Index) -> emit.Condition:
            valid = (keys.length - vector * lanes).min(lanes) if is_ragged else None
            run = Run(keys.start + vector * lanes, lanes, valid)
            point = self.point.at(op.queries, queries.start + query).at(op.keys, run)
            shown = (self._is_shown(point, *each) for each in op.hidden)
            return vectors.any_lane(reduce(arith.andi, shown, run.mask()))

        def is_seen(vector: Index) -> emit.Condition:
            return Index(0) < emit.through_last(queries.length, lambda row: sees(row, vector))

        count = emit.through_last(keys.length.ceildiv(lanes), is_seen)
        return Span(keys.start, (count * lanes).min(keys.length))

    def _is_shown(self, point: Point, mask: Operand, kind: Hidden) -> ir.Value:
        values = self._evaluate(point, mask)
        if kind is Hidden.WHERE_MINUS_INFINITY:
            lowest = vectors.constant(-math.inf, values)
            return arith.cmpf(arith.CmpFPredicate.UNE, values, lowest)
        return (
            values
            if kind is Hidden.WHERE_FALSE
            else arith.xori(values, vectors.constant(1, values))
        )

    @staticmethod
    def _evaluate(point: Point, operand: Operand) -> ir.Value:
        return point.spread(point.evaluate(operand.value, place_of(operand.axes)))

    def _matrix(self, operand: Operand, rows: Loop, columns: Loop) -> Matrix:
        view, bindings = view_of(operand.value), self.point.bindings
        buffer = bindings.buffer(view.base)
        start = self.point.row(buffer, view.address, place_of(operand.axes)).base

        def axes(loop: Sequence[Hashable]) -> list[int]:
            return [operand.axes.index(each) for each in loop]

        layout = Layout.strided(view.address, [axes(rows), axes(columns)])
        return Matrix(buffer, start, layout.rows, layout.columns, bindings.size)
