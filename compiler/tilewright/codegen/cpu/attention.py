"""The attention kernel. The scores exist only a tile at a time, under an online softmax.

for each block of keys that the workgroup's queries can see:
    pack the keys and the values, unless there is only one query
    for each tile of queries:
        scores = queries * keys
        for each query: weights = exp(masked scores - largest logit), and rescale its accumulators
        accumulators += weights * values
for each query: divide its accumulators by the sum of its weights, apply the epilogue and store
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.analysis.attention import scheduled_attention
from tilewright.analysis.masked_keys import skips_without_search
from tilewright.codegen.common import narrowing, partition, vectors
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.float_mode import is_worth_flushing
from tilewright.codegen.common.matrix import Matrix, Run, runs
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.visibility import Visibility
from tilewright.codegen.cpu.attention_scratch import AttentionScratch, ScratchPlan
from tilewright.codegen.cpu.computed_rows import matrix_of
from tilewright.codegen.cpu.extremes import has_extreme_keys, has_extreme_queries
from tilewright.codegen.cpu.lookahead import SecondHalf, fetch_row
from tilewright.codegen.cpu.tile_emitters import TileEmitter, tile_emitter
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.loops.coordinates import Loop
from tilewright.mlir import arith, emit, ir, tags
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.patterns.attention import Attention
from tilewright.schedule.cpu_variants import Access, CpuSchedule, CpuVariant, Dot, cpu_schedules
from tilewright.schedule.schedules import PANEL
from tilewright.targets import Cpu, VectorUnit

# Packing the keys and values costs as much as multiplying about this many queries by them.
_PACKING_IN_QUERIES = 4
# A workgroup gets at least this many queries, so that packing takes a 16th of its time at most.
_LEAST_QUERIES = 16 * _PACKING_IN_QUERIES
# The search for masked keys tests this many at a time: one vector of booleans, or four.
_SEARCH, _WIDE_SEARCH = 32, 128


@dataclass(frozen=True)
class AttentionKernel:
    op: Attention
    schedule: CpuSchedule
    """The blocking, in which a workgroup has `mc` queries and takes `nc` keys at a time."""
    epilogue: Epilogue
    unit: VectorUnit
    subnormals_stall: bool
    """Whether a subnormal number would slow the CPU's multiply-adds."""

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, position: int) -> AttentionKernel:
        (op,) = scheduled_attention(function)
        schedule = cpu_schedules(op.value_product.op)[position]
        epilogue = Epilogue.of(function, {op.result.value: op.result.axes}, op.queries, op.features)
        return AttentionKernel(op, schedule, epilogue, cpu.vectors, cpu.subnormals_stall_fma)

    @property
    def workload(self) -> list[Extent]:
        return [self.op.extent(self.op.batch), self.op.extent(self.op.queries)]

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        batch, queries = workload
        # With one query, each worker takes neighbouring heads, which may share their keys.
        parts = emit.select(queries <= 1, 0, batch * queries.ceildiv(_LEAST_QUERIES))
        worthwhile = parts.max(workers)
        sizes, last = [batch, queries, Index(1)], self.schedule.variants[-1]
        tiles = 1, last.mr, 1
        *rest, shares = partition.count_shares(
            sizes, tiles, workers, worthwhile, last.jobs_per_worker
        )
        # Where groups of heads are many, each is a workgroup, since masks make their work uneven.
        groups = batch // self.op.sharing
        are_many = emit.both(queries <= 1, emit.both(Index(1) < workers, workers * 2 <= groups))
        return [*rest, emit.select(are_many, groups.min(partition.MAX_ALONG_Z), shares)]

    def describe(self) -> list[str]:
        skips = ", skipping those that are masked" if self.op.masks else ""
        kind = "bf16 " if tags.IN_PAIRS in self.op.value_product.op.attributes else ""
        dot_skips = skips if skips_without_search(self.op) else ""
        heads = f" of {self.op.sharing} heads" if self.op.sharing > 1 else ""
        return [
            f"one query{heads}: {x.nc} keys at a time, in place{dot_skips}"
            if isinstance(x, Dot)
            else f"{x.mr}x{x.nr} {kind}tile, {x.mc} queries by {x.nc} keys at a time{skips}"
            for x in self.schedule.variants
        ]

    def scratch_plan(self, variant: CpuVariant) -> ScratchPlan:
        depth, width = (self.op.extent(x).factor for x in (self.op.depth, self.op.features))
        in_pairs = tags.IN_PAIRS in self.op.value_product.op.attributes and not isinstance(
            variant, Dot
        )
        return ScratchPlan(variant, depth, width, self.unit, in_pairs)

    def emitter(self, variant: CpuVariant) -> TileEmitter:
        row = variant.microkernel(self.unit.for_pairs())
        return tile_emitter(variant, row if self.scratch_plan(variant).in_pairs else None)

    def emit(self, bindings: Bindings) -> None:
        origin = Point(bindings, self.op.sizes)
        variants = self.schedule.variants
        memory = allocate_scratch(max(sum(self.scratch_plan(each).parts) for each in variants))
        sizes = [*(size.evaluate(bindings.size) for size in self.workload), Index(1)]

        def run(variant: CpuVariant) -> None:
            scratch = self.scratch_plan(variant).divide(*memory)
            self.emitter(variant).prepare(*memory)
            batches, share, _ = partition.current_workgroup(sizes, (1, variants[-1].mr, 1))
            if isinstance(variant, Dot) and variant.mc > 1:
                for heads in _groups(batches, self.op.sharing):
                    point = origin.at(self.op.queries, Index(0)).at(self.op.batch, heads.start)
                    self._attend(variant, scratch, point, self.op.batch, [heads])
                return
            for batch in emit.loop(batches.start, batches.end):
                point, blocks = origin.at(self.op.batch, batch), _blocks(share, variant.mc)
                self._attend(variant, scratch, point, self.op.queries, blocks)

        for _ in emit.when(partition.has_work()):
            partition.choose_variant(self.schedule, sizes[1], run)

    def _attend(
        self,
        variant: CpuVariant,
        scratch: AttentionScratch,
        point: Point,
        rows: Loop,
        blocks: Iterable[Span],
    ) -> None:
        """Runs blocks of queries that share their keys, after one search for extreme keys."""
        # For one query, the search would cost as much as it could save.
        is_futile = isinstance(variant, Dot) and not skips_without_search(self.op)
        found = is_futile or has_extreme_keys(self.op, point, self.unit.lanes)
        for queries in blocks:
            _QueryBlock(self, variant, scratch, point, rows, queries, found).generate()


def _blocks(queries: Span, size: int) -> Iterator[Span]:
    for start, length in emit.blocks(queries.length, size):
        yield queries.part(start, Index(1) if size == 1 else length)


def _groups(heads: Span, size: int) -> Iterator[Span]:
    """Cuts a span of heads at the multiples of `size`, and loops over the parts."""
    for first in emit.loop(heads.start - heads.start % size, heads.end, size):
        start = first.max(heads.start)
        yield Span(start, (first + size).min(heads.end) - start)


@dataclass(frozen=True)
class _QueryBlock:
    kernel: AttentionKernel
    variant: CpuVariant
    scratch: AttentionScratch
    point: Point
    rows: Loop
    """The loop over the queries. With a single query, it runs over the heads that share keys."""
    queries: Span
    has_extreme_keys: emit.Condition
    """Whether skipping a masked key or value might lose a NaN."""

    def generate(self) -> None:
        op, softmax = self.kernel.op, self.scratch.softmax
        depth, features = (Span(Index(0), self.point.length(x)) for x in (op.depth, op.features))
        packed, keys = self._pack_queries(depth), self.point.length(op.keys)
        lanes = self.kernel.unit.lanes
        sees_all = self.has_extreme_keys is True or emit.any_of(
            self.has_extreme_keys,
            has_extreme_queries(op, self.point, self.rows, self.queries, lanes),
        )
        for is_strict in self._passes():
            for row in emit.loop(0, self.queries.length):
                softmax.start(row)
            visibility = Visibility(op, self.point, self.rows, self.variant.nc, is_strict, sees_all)
            end = visibility.end(self.queries, keys, _WIDE_SEARCH) if self._is_long else keys
            for start, length in emit.blocks(end, self.variant.nc):
                seen = visibility.through_last(self.queries, Span(start, length), _SEARCH)
                for _ in emit.when(Index(0) < seen.length):
                    self._take_block(packed, seen, features, visibility)
        for _ in emit.when(Index(0) < keys):
            for row in emit.loop(0, self.queries.length):
                largest, total = softmax.normalize(row, self.point.evaluate(op.first_total))
                point = self.point.at(self.rows, self.queries.start + row)
                point = point.knowing({op.largest.value: largest, op.total.value: total})
                for each in op.shown:
                    point.store(each.value, each.axes)
        acc = {op.result.value: softmax.acc}
        epilogue = replace(self.kernel.epilogue, rows=self.rows)
        epilogue.finish(self.point, acc, self.queries, features, lanes)

    @property
    def _is_long(self) -> bool:
        """Whether masked keys span several blocks, as in a cache. Those get the wide search."""
        keys, block = self.point.extent(self.kernel.op.keys).static or 0, self.variant.nc
        is_even = keys % _WIDE_SEARCH == block % _WIDE_SEARCH == 0
        return bool(self.kernel.op.masks) and keys > block and is_even

    def _passes(self) -> Iterator[emit.Condition]:
        """Emits the passes over the keys, and yields whether only minus infinity hides a key.

        The first pass skips the keys that a large finite mask hides. If that leaves a query with no
        key at all, PyTorch takes the softmax of the masked logits, so a second pass reads them.
        """
        if not any(mask.may_be_finite for mask in self.kernel.op.masks):
            yield False
            return
        for number in emit.loop(0, 2):
            rows = emit.select(number.equals(0), 0, self.queries.length)
            last_masked = emit.through_last(rows, self.scratch.softmax.is_fully_masked)
            for _ in emit.when(number <= last_masked):
                yield number.equals(1)

    def _take_block(
        self, packed: Block, keys: Span, features: Span, visibility: Visibility
    ) -> None:
        op, variant, scratch = self.kernel.op, self.variant, self.scratch
        depth = Span(Index(0), self.point.length(op.depth))
        key = Block(matrix_of(self.point, op.key, op.keys, op.depth), keys, depth)
        value = Block(
            matrix_of(self.point, op.value, op.keys, op.features).transposed, features, keys
        )
        if unit := scratch.softmax.pairs_for:
            key = scratch.keys.as_pairs(key, variant.nr, unit)
            value = scratch.values.as_pairs(value, variant.nr, unit)
        elif variant.rhs is Access.PACKED_PER_BLOCK:
            key = scratch.keys.as_panels(key, variant.nr)
            if self.kernel.subnormals_stall:
                scratch.keys.clear_edge(keys.length, depth.length, variant.nr)
            value = scratch.values.as_panels(value, variant.nr)
        for row, height in emit.blocks(self.queries.length, variant.mr):
            queries = self.queries.part(row, height)
            seen = visibility.through_last(queries, keys, scratch.softmax.step)
            for _ in emit.when(Index(0) < seen.length):
                skipped = self._hidden_panels(queries, seen, visibility)
                rest = seen.part(skipped, seen.length - skipped)
                words = Span(value.depth.start + self._words(skipped), self._words(rest.length))
                own = key.part(skipped, rest.length), replace(value, depth=words)
                self._attend(packed.part(row, height), *own, rest)

    def _hidden_panels(self, queries: Span, keys: Span, visibility: Visibility) -> Index:
        """Counts the keys in the leading panels that are all masked, as by a sliding window."""
        if isinstance(self.variant, Dot):
            return Index(0)
        step = self.scratch.softmax.step
        hidden = visibility.hidden_at_start(queries, keys, step)
        return hidden - hidden % math.lcm(self.variant.nr, step)

    def _pack_queries(self, depth: Span) -> Block:
        """Computes the queries into the scratch, with any prologue such as a rotary embedding."""
        op, packed, softmax = self.kernel.op, self.scratch.queries.matrix, self.scratch.softmax
        lanes, step, unit = softmax.lanes, softmax.step, softmax.pairs_for
        is_ragged = self.point.extent(op.depth).factor % step != 0
        for row in emit.loop(0, self.queries.length):
            point = self.point.at(self.rows, self.queries.start + row)
            for run in runs(depth.start, depth.length, step, is_ragged):
                values = point.at(op.depth, run).vector(op.query)
                if unit and run.is_masked:
                    values = arith.select(run.mask(), values, vectors.constant(0, values))
                words = narrowing.to_pairs(values, unit) if unit else vectors.to_f32(values)
                packed.row(row).store(Run(run.start // (step // lanes), lanes), words)
        if self._stalls and self.point.extent(op.queries).static is None:
            # A tile may run past the last query, where stale bits could be subnormal numbers.
            mr, zeros = self.variant.mr, vectors.zeros(lanes, packed.element)
            for row in emit.loop(self.queries.length, self.queries.length.ceildiv(mr) * mr):
                for k in emit.loop(0, depth.length, lanes):
                    packed.row(row).store(Run(k, lanes), zeros)
        return Block(packed, Span(Index(0), self.queries.length), self._in_words(depth))

    @property
    def _stalls(self) -> bool:
        """Whether subnormal numbers would slow the tiles. One query waits for memory anyway."""
        is_f32 = not self.scratch.softmax.pairs_for and not isinstance(self.variant, Dot)
        return self.kernel.subnormals_stall and is_f32

    def _in_words(self, steps: Span) -> Span:
        return Span(Index(0), self._words(steps.length))

    def _words(self, count: Index) -> Index:
        return count.ceildiv(2 if self.scratch.softmax.pairs_for else 1)

    def _attend(self, query: Block, key: Block, value: Block, keys: Span) -> None:
        """Adds one block of keys to the online softmax and the sums of one tile of queries."""
        op, variant, unit, scratch = self.kernel.op, self.variant, self.kernel.unit, self.scratch
        vectors_in_tile, rows = variant.nr // unit.lanes, query.rows
        if isinstance(variant, Dot):
            self._score_in_place(query, key, value, keys.length)
        else:
            widths = sorted({(vectors_in_tile + 1) // 2, vectors_in_tile})
            self._multiply(query, key, scratch.scores, True, widths)
        for row in emit.loop(0, rows.length):
            self._find_largest(rows.start + row, row, keys)
        # Distant keys get weights at the edge of f32's range, and so subnormal products.
        most_keys = min(variant.nc, self.point.extent(op.keys).static or variant.nc)
        steps = variant.mr * most_keys * self.point.extent(op.features).factor // unit.lanes
        is_needed = self._stalls and is_worth_flushing(steps)
        with self.point.bindings.float_mode.switched(True, is_needed):
            self._add_values(rows, value, keys)

    def _add_values(self, rows: Span, value: Block, keys: Span) -> None:
        """Turns a tile's logits into weights, and adds the values times those to its results."""
        op, unit, scratch = self.kernel.op, self.kernel.unit, self.scratch
        # This is a separate loop so that a query's exponentials need not wait for its maximum.
        for row in emit.loop(0, rows.length):
            logits, weights = scratch.scores.row(row), scratch.weights.row(row)
            scratch.softmax.exponentiate(rows.start + row, logits, keys.length, weights)
        powers = Block(scratch.weights, Span(Index(0), rows.length), self._in_words(keys))
        features = self.point.extent(op.features).factor
        widths = tile_sizes(math.ceil(features / unit.lanes), self.variant.nr // unit.lanes)
        self._multiply(powers, value, scratch.softmax.acc.corner(rows.start, 0), False, widths)

    def _multiply(
        self, lhs: Block, rhs: Block, acc: Matrix, is_first: bool, widths: list[int]
    ) -> None:
        """Multiplies a tile of rows by all the columns, in tiles of the `widths`, in vectors."""
        emitter, unit = self.kernel.emitter(self.variant), self.kernel.unit
        later = SecondHalf(rhs) if isinstance(self.variant, Dot) else None
        depth_unit = lhs.depth.length.static or 1
        row = Tile(lhs, rhs, acc, is_first, depth_unit, unit, emitter.microkernel, later)
        emitter.run_across(row, self._heights, widths)

    @property
    def _heights(self) -> list[int]:
        """The tile heights to emit. Few suffice, as a tile may run past the last query."""
        count, mr = self.point.extent(self.kernel.op.queries).static, self.variant.mr
        if isinstance(self.variant, Dot):
            return tile_sizes(1 if self.variant.mc == 1 else None, mr)
        return tile_sizes(count, mr) if count else sorted({1, mr // 2 or 1, mr})

    def _score_in_place(self, query: Block, key: Block, value: Block, count: Index) -> None:
        """Scores unpacked keys, and meanwhile prefetches later keys and half of the values."""
        unit, depth = self.kernel.unit, self.point.extent(self.kernel.op.depth).factor

        def fetch(rows: Matrix, first: Index, number: int) -> None:
            for at in emit.loop(first, first + number):
                fetch_row(rows, at)

        fetch(key.matrix, key.rows.start, PANEL)
        for start, length in emit.blocks(count, PANEL):
            for _ in emit.when(start + PANEL < count):
                fetch(key.matrix, key.rows.start + start + PANEL, PANEL)
            fetch(value.matrix.transposed, key.rows.start + start // 2, PANEL // 2)
            scores = self.scratch.scores.corner(0, start)
            tile = Tile(query, key.part(start, length), scores, True, depth, unit)
            emit.specialize(query.rows.length, self._heights, tile.dot_products)

    def _find_largest(self, query: Index, row: Index, keys: Span) -> None:
        op = self.kernel.op
        point = self.point.at(self.rows, self.queries.start + query)

        def logits(run: Run, scores: ir.Value) -> ir.Value:
            here = point.at(op.keys, Run(keys.start + run.start, run.width, run.valid))
            return here.knowing({op.scores.op.result: scores}).vector(op.logits)

        is_ragged = self.point.extent(op.keys).factor % self.scratch.softmax.step != 0
        scores, has_earlier = self.scratch.scores.row(row), Index(0) < keys.start
        softmax = self.scratch.softmax
        softmax.find_largest(query, scores, keys.length, is_ragged, logits, has_earlier)
