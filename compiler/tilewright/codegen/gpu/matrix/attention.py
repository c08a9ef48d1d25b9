"""What one workgroup of the attention kernel does on matrix units.

Each subgroup has queries of its own. Their scores stay in its registers: they come out of the first
contraction as accumulators, and go into the second, rounded, as its left-hand side.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce

from tilewright.codegen.common import vectors
from tilewright.codegen.common.online_softmax import is_fully_masked
from tilewright.codegen.common.points import Point
from tilewright.codegen.gpu.attention_tiles import AttentionTile
from tilewright.codegen.gpu.matrix import amd, blocks, nvidia, results
from tilewright.codegen.gpu.matrix.blocks import Block
from tilewright.codegen.gpu.matrix.copies import Copy, copy_of
from tilewright.codegen.gpu.matrix.fragments import Fragments
from tilewright.codegen.gpu.matrix.key_ranges import KeyRanges
from tilewright.codegen.gpu.matrix.pipeline import Carried, Pipeline, Stream
from tilewright.codegen.gpu.quads import either
from tilewright.codegen.gpu.sources import Elements
from tilewright.codegen.gpu.workgroups import Team, barrier
from tilewright.loops.coordinates import subscript_of
from tilewright.mlir import arith, emit, ir, tensors, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import Scalar
from tilewright.patterns.attention import LOWEST
from tilewright.schedule.gpu_variants import OnMatrixUnits
from tilewright.targets.gpus import THREADS
from tilewright.targets.matrix_units import SIDE, Offset
from tilewright_runtime.format.gpu_info import CUDA, HIP

_POWER_OF_TWO = {CUDA: nvidia.power_of_two, HIP: amd.power_of_two}
# With a scale below this, a finite mask that is scaled too might fail to hide a key.
_LEAST_SCALE = 1e-20

ByQuery = list[list[ir.Value]]
"""A thread's elements of some accumulators, for each of its queries."""


@dataclass(frozen=True)
class MatrixQueries(AttentionTile):
    """Attention on matrix units. It carries each query's largest logit, denominator and sums."""

    variant: OnMatrixUnits

    def generate(self) -> None:
        count, start = len(self._queries), partial(Scalar.constant, of=ir.F32Type.get())
        state = [start(LOWEST).value] * count + [start(0).value] * count + self._summing.zeros()
        state = emit.changed_if(Index(0) < self.keys, state, self._over_keys)
        inverses = [self.inverse(self._across(x, arith.addf)) for x in state[count : 2 * count]]
        acc = self._scaled(state[2 * count :], inverses)
        for query, feature, (quad,) in results.finished(self._summing, acc):
            self.store(self.row + query, self.column + feature, quad)

    def _over_keys(self, state: Carried) -> Carried:
        op, variant, point, unit = self.op, self.variant, self.point, self._scoring.unit
        depth = self._scoring.variant.kc
        is_deep, is_long = point.extent(op.depth).factor == depth, self._is_even
        query = self._copy(Elements.of(point, op.query, op.queries, op.depth), variant.mc, depth)
        key = self._copy(Elements.of(point, op.key, op.keys, op.depth), variant.kc, depth)
        value = self._copy(
            Elements.of(point, op.value, op.features, op.keys), variant.nc, variant.kc
        )
        streams = [
            Stream(key, lambda at: (at * variant.kc, Index(0)), is_deep),
            Stream(value, lambda at: (self.column, at * variant.kc), is_long),
        ]
        pipeline = Pipeline(unit, streams, variant.stages)
        memory = blocks.allocate(self.group, unit, query.layout.bytes + pipeline.bytes)
        queries = Block(query.layout, memory + pipeline.bytes)
        for finish in query.start(queries, self.row, Index(0), is_deep):
            finish()  # the first block of keys is waited for together with these
        ranges = KeyRanges(op, self.group, variant, point, self.row)
        seen, whole = ranges.count_seen(self.sees_all()).max(1), ranges.count_whole()

        def take(number: Index, staged: list[Block], carried: Carried) -> Carried:
            scores = self._scoring.settled(self._scoring.multiply(queries, staged[:1], None))
            masked = partial(self._logits, scores, number * variant.kc, None)
            if whole.static == 0:
                return self._add_block(masked(), staged[1], carried)
            unmasked = partial(self._logits, scores, number * variant.kc, ranges.open_masks())
            is_whole = (is_long and not op.masks) or number < whole
            logits = emit.choose_all(is_whole, unmasked, masked, [x.type for x in scores])
            return self._add_block(logits, staged[1], carried)

        def run(round: Index, carried: Carried) -> Carried:
            """Takes the visible blocks in round 0, and in round 1 the rest if a row saw no key.

            PyTorch takes the softmax of a row even if a finite mask hides all of it.
            """
            barrier()
            is_masked = reduce(arith.ori, map(is_fully_masked, carried[:count]))
            last = emit.select(
                Team(self.group, THREADS).any(is_masked), self.keys.ceildiv(variant.kc), seen
            )
            first, end = (emit.select(round.equals(0), *x) for x in ((0, seen), (seen, last)))
            return emit.changed_if(
                first < end, carried, lambda x: pipeline.run(memory, first, end, x, take)
            )

        count = len(self._queries)
        if any(each.may_be_finite for each in op.masks):
            return emit.accumulate(0, 2, 1, state, run)
        return pipeline.run(memory, Index(0), seen, state, take)

    def _logits(
        self, scores: Carried, start: Index, masks: dict[ir.Value, ir.Value] | None
    ) -> Carried:
        """Turns scores into logits. `masks` replace the real ones in a fully visible block."""
        op, tile, found = self.op, self._scoring, []
        own_row, own_column = tile.own(tile.unit.accumulator)
        first = self.row + tile.corner(self.group.subgroup)[0] + own_row
        last = self.point.length(op.queries) - 1
        points = {x: self.point.at(op.queries, (first + x).min(last)) for x in self._queries}
        is_inside = masks is not None or self._is_even
        for number, fragment in enumerate(scores):
            lanes = []
            for score, (row, column) in zip(
                vectors.lanes_of(fragment), self._offsets(tile, number), strict=True
            ):
                key = start + own_column + column
                point = points[row].at(op.keys, key if is_inside else key.min(self.keys - 1))
                logit = self._logit(point.knowing(masks or {}), score)
                lanes.append(
                    either(is_inside or key < self.keys, logit, vectors.constant(-math.inf, logit))
                )
            found.append(vector.from_elements(fragment.type, lanes))
        return found

    def _logit(self, point: Point, score: ir.Value) -> ir.Value:
        """Computes a score's logit, without the factor `_late_scale` if there is one."""
        if self._late_scale is None:
            return self.logits(point.knowing({self.op.scores.op.result: score}))
        point = point.knowing({self.op.modifiers[0].result: score})
        return point.evaluate(self.op.logits.value, subscript_of(self.op.logits.axes))

    def _add_block(self, logits: Carried, values: Block, state: Carried) -> Carried:
        count, tile = len(self._queries), self._scoring
        before, totals, acc = state[:count], state[count : 2 * count], state[2 * count :]
        largest = [
            self._across(reduce(arith.maxnumf, own, earlier), arith.maxnumf)
            for own, earlier in zip(self._by_query(logits), before, strict=True)
        ]
        powers = self._map(tile, logits, lambda x, query: self._exp(x, largest[query]))
        corrections = list(map(self._exp, before, largest))
        rows = zip(self._by_query(powers), totals, corrections, strict=True)
        totals = [reduce(arith.addf, own, arith.mulf(total, factor)) for own, total, factor in rows]
        weights, acc = tile.as_lhs(powers), self._scaled(acc, corrections)
        acc = self._summing.settled(self._summing.multiply(weights, [values], acc))
        return [*largest, *totals, *acc]

    def _exp(self, logit: ir.Value, largest: ir.Value) -> ir.Value:
        exponent = (Scalar(logit) - Scalar(largest)) * (math.log2(math.e) * (self._late_scale or 1))
        return _POWER_OF_TWO[self.group.api](exponent.value)

    def _across(self, value: ir.Value, combine: Callable[..., ir.Value]) -> ir.Value:
        """Combines the values of the lanes that have the same query."""
        for bit, (down, _) in enumerate(self._scoring.unit.accumulator.lane_steps):
            if not down:
                value = combine(value, self.group.shuffled(value, 1 << bit))
        return value

    def _scaled(self, acc: Carried, factors: Sequence[ir.Value]) -> Carried:
        return self._map(self._summing, acc, lambda x, query: arith.mulf(x, factors[query]))

    def _map(
        self, tile: Fragments, totals: Carried, change: Callable[[ir.Value, int], ir.Value]
    ) -> Carried:
        """Applies `change` to each element, with the number of its query in this thread."""

        def changed(number: int, total: ir.Value) -> ir.Value:
            queries = [self._queries.index(row) for row, _ in self._offsets(tile, number)]
            return vector.from_elements(
                total.type, [*map(change, vectors.lanes_of(total), queries)]
            )

        return [changed(*each) for each in enumerate(totals)]

    def _by_query(self, scores: Carried) -> ByQuery:
        found: dict[int, list[ir.Value]] = {row: [] for row in self._queries}
        for number, fragment in enumerate(scores):
            offsets = self._offsets(self._scoring, number)
            for (row, _), element in zip(offsets, vectors.lanes_of(fragment), strict=True):
                found[row].append(element)
        return list(found.values())

    @staticmethod
    def _offsets(tile: Fragments, number: int) -> list[Offset]:
        """Returns the offsets of one accumulator's elements from the thread's first element."""
        i, j = divmod(number, tile.tiles[1])
        elements = tile.unit.accumulator.elements
        return [(tile.row_step(i) + row, j * SIDE + column) for row, column in elements]

    def _copy(self, source: Elements, rows: int, depth: int) -> Copy:
        tile = self._scoring
        return copy_of(source, self.group, tile.unit, tile.element, (rows, depth))

    @cached_property
    def _late_scale(self) -> float | None:
        """The scores' scale, if it keeps their order and so can be applied inside the exponent."""
        scale = self.op.scale
        return scale if scale and _LEAST_SCALE <= scale <= 1 else None

    @property
    def _is_even(self) -> bool:
        return self.point.extent(self.op.keys).factor % self.variant.kc == 0

    @cached_property
    def _queries(self) -> list[int]:
        """The offsets of this thread's queries from its first one."""
        tile = self._scoring
        rows = {row for row, _ in tile.unit.accumulator.elements}
        return sorted(tile.row_step(i) + row for i in range(tile.tiles[0]) for row in rows)

    @cached_property
    def _scoring(self) -> Fragments:
        depth = math.ceil(self.point.extent(self.op.depth).factor / SIDE) * SIDE
        variant = replace(self.variant, nr=self.variant.kc, nc=self.variant.kc, kc=depth)
        return replace(self._summing, variant=variant)

    @cached_property
    def _summing(self) -> Fragments:
        """The tile of the product with V, as `_scoring` is that of the product with K."""
        return Fragments(self.group, self.variant, tensors.element_type(self.op.value.value))
