"""What one workgroup of the attention kernel does, for many queries or for one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilewright.analysis.masked_keys import exposed_operands, guard_of, skips_without_search
from tilewright.codegen.common import vectors
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.online_softmax import is_fully_masked, larger
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.visibility import is_extreme, shown
from tilewright.codegen.gpu.quads import Quad, either, zero_quad
from tilewright.codegen.gpu.sources import Arrival, Elements
from tilewright.codegen.gpu.tiles import Stage, Tile
from tilewright.codegen.gpu.workgroups import Team, Workgroup, barrier
from tilewright.loops.coordinates import subscript_of
from tilewright.mlir import arith, emit, ir, memref, vector
from tilewright.mlir import math as math_ops
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.attention import LOWEST, Attention
from tilewright.schedule.gpu_variants import GpuVariant
from tilewright.schedule.schedules import PANEL
from tilewright.targets.gpus import QUAD, THREADS

# With one query, a thread loads this many quads of keys or values before it uses the first.
_QUADS_IN_FLIGHT = 16


@dataclass(frozen=True)
class AttentionTile(ABC):
    """A workgroup's queries of one head, from `row`, and their features, from `column`."""

    op: Attention
    epilogue: Epilogue
    group: Workgroup
    variant: GpuVariant
    point: Point
    row: Index
    column: Index

    @property
    def keys(self) -> Index:
        return self.point.length(self.op.keys)

    @abstractmethod
    def generate(self) -> None: ...

    def sees_all(self) -> emit.Condition:
        """Tests whether no key may be skipped. All the workgroup's threads agree on it."""
        op, point = self.op, self.point
        if (guard := guard_of(op)) is None:
            return not skips_without_search(op)
        largest, depth = point.evaluate(guard), point.length(op.depth)
        if op.query not in exposed_operands(op):
            return is_extreme(largest)

        def add(at: Index, found: list[ir.Value]) -> list[ir.Value]:
            here = point.at(op.queries, self.row + at // depth).at(op.depth, at % depth)
            return [arith.maximumf(found[0], math_ops.absf(vectors.to_f32(here.vector(op.query))))]

        everyone = Team(self.group, THREADS)
        queries = (point.length(op.queries) - self.row).min(self.variant.mc)
        (own,) = everyone.share(queries * depth, 1, [largest], add)
        return everyone.any(is_extreme(own))

    def logits(self, point: Point) -> ir.Value:
        """Computes the logits behind a fence, so that the largest minus itself is exactly zero."""
        return vectors.fence(
            point.evaluate(self.op.logits.value, subscript_of(self.op.logits.axes))
        )

    def inverse(self, total: ir.Value) -> ir.Value:
        first = self.point.evaluate(self.op.first_total)
        inverse = arith.divf(vectors.constant(1, total), arith.addf(total, first))
        return either(Index(0) < self.keys, inverse, vectors.constant(0, total))

    def store(self, query: Index, feature: Index, acc: ir.Value) -> None:
        op = self.op
        for _ in emit.when(query < self.point.length(op.queries)):
            quad = Quad(self.point.at(op.queries, query), op.features, feature)
            for point in quad.visit({op.result.value: acc}):
                self.epilogue.store(point)


class _BlockByBlock(AttentionTile):
    """A loop over blocks of keys that carries the largest logits, denominators and sums."""

    def over_blocks(self, model: ir.Value, acc: Sequence[ir.Value]) -> list[ir.Value]:
        """Runs the loop and returns its state, whose first two values have the type of `model`."""

        def if_seen(start: Index, state: list[ir.Value]) -> list[ir.Value]:
            is_needed = sees_all is True or emit.any_of(
                sees_all, Team(self.group, THREADS).any(self.sees_any(start, state[0]))
            )
            return emit.changed_if(is_needed, state, lambda x: self.take_block(start, x))

        def block(start: Index, state: list[ir.Value]) -> list[ir.Value]:
            is_open = end is None or arith.ori(start < end, is_fully_masked(state[0]))
            return emit.changed_if(is_open, state, partial(if_seen, start))

        initial = [vectors.constant(LOWEST, model), vectors.constant(0, model), *acc]
        sees_all = self.sees_all()
        if (end := None if sees_all is True else self.end()) is not None:
            end = emit.select(sees_all, self.keys, end)
        return emit.accumulate(0, self.keys, self.variant.kc, initial, block)

    def end(self) -> Index | None:
        """Finds the index from which the masks hide every key, if that is cheap to do."""
        return None

    @abstractmethod
    def sees_any(self, start: Index, largest: ir.Value) -> ir.Value:
        """Tests whether this thread needs the block of keys that begins at `start`."""

    @abstractmethod
    def take_block(self, start: Index, state: list[ir.Value]) -> list[ir.Value]: ...

    def sees(self, point: Point, largest: ir.Value) -> ir.Value:
        """Tells whether the masks show a key to a query.

        Until the query has seen a key, a finite mask hides none, since PyTorch takes the softmax
        of a row that such a mask hides whole.
        """
        return shown(point, self.op, is_fully_masked(largest))


class ManyQueries(_BlockByBlock):
    """Attention as two tiled products, in which each thread has four queries, one in each lane."""

    def generate(self) -> None:
        tile = self._summing
        _, totals, *acc = self.over_blocks(zero_quad(), tile.zeros())
        inverses = map(self.inverse, vectors.lanes_of(tile.neighbours.combined(totals, arith.addf)))
        for query, feature, (quad,) in tile.finished(_scaled(acc, list(inverses))):
            self.store(self.row + query, feature, quad)

    def sees_any(self, start: Index, largest: ir.Value) -> ir.Value:
        found = [
            quad.gather(partial(self.sees, largest=own))
            for quad, own in zip(self._quads(start), vectors.lanes_of(largest), strict=True)
        ]
        return reduce(arith.ori, vectors.lanes_of(reduce(arith.ori, found)))

    def take_block(self, start: Index, state: list[ir.Value]) -> list[ir.Value]:
        (before, totals, *acc), op, point = state, self.op, self.point
        scoring, summing = self._scoring(start), self._summing
        query = Elements.of(point, op.query, op.queries, op.depth)
        key = Elements.of(point, op.key, op.keys, op.depth)
        scores = scoring.multiply(query, [key], point.extent(op.depth), scoring.zeros())
        logits = [
            quad.filled(quad.gather(self.logits, {op.scores.op.result: own}), -math.inf)
            for quad, own in zip(self._quads(start), scores, strict=True)
        ]
        own = _quad_of([reduce(larger, vectors.lanes_of(each)) for each in logits])
        largest = scoring.neighbours.combined(larger(own, before), larger)
        base = max(scoring.shared_quads(), summing.shared_quads())
        staged, added = Stage(self.group, base, self.variant.mc, self.variant.kc, along_k=True), []
        for at, (quad, top) in enumerate(zip(logits, vectors.lanes_of(largest), strict=True)):
            powers = math_ops.exp(arith.subf(quad, vectors.splat(top, QUAD)))
            staged.put(*scoring.position(Index(at)), powers)
            added.append(reduce(arith.addf, vectors.lanes_of(powers)))
        barrier()
        correction = math_ops.exp(arith.subf(before, largest))
        value = _Block(Elements.of(point, op.value, op.features, op.keys), start, self.variant.kc)
        acc = _scaled(acc, vectors.lanes_of(correction))
        acc = summing.multiply(staged, [value], Extent(self.variant.kc), acc)
        return [largest, vector.fma(totals, correction, _quad_of(added)), *acc]

    def _scoring(self, start: Index) -> Tile:
        variant = replace(self.variant, nr=QUAD, nc=self.variant.kc, kc=PANEL)
        return Tile(self.group, variant, self.row, start)

    @property
    def _summing(self) -> Tile:
        """The tile of the product with V, as `_scoring` is that of the product with K."""
        return Tile(self.group, replace(self.variant, kc=PANEL), Index(0), self.column)

    def _quads(self, start: Index) -> list[Quad]:
        """Returns the thread's quad of keys, once for each of its queries."""
        op, quads = self.op, []
        for at in range(QUAD):
            row, column = self._scoring(start).position(Index(at))
            query = (self.row + row).min(self.point.length(op.queries) - 1)
            quads.append(Quad(self.point.at(op.queries, query), op.keys, start + column))
        return quads


class OneQuery(_BlockByBlock):
    """Attention for one query. Each thread scores a key, then teams each sum a quad of features."""

    def generate(self) -> None:
        op, team = self.op, self._team
        query = Elements(self.point, op.query, op.queries, op.depth, along_k=True)
        for _ in emit.when(self.group.thread < self._depth_quads):
            quad = query.fetch(Index(0), self.group.thread * QUAD, is_inside=False)()
            memref.store(quad, self._query, [(self.group.thread + THREADS).value])
        barrier()
        zero = Scalar.constant(0, ir.F32Type.get()).value
        largest, total, acc = self.over_blocks(zero, [zero_quad()])
        total = Team(self.group, THREADS).combined(total, arith.addf)
        (acc,) = _scaled([team.combined(acc, arith.addf)], [self.inverse(total)])
        for _ in emit.when(team.member.equals(0)):
            self.store(Index(0), team.number * QUAD, acc)
        self._store_softmax(largest, total)

    def end(self) -> Index | None:
        """Reads the whole mask at once, since a test of each block would wait for memory."""
        op, everyone = self.op, Team(self.group, THREADS)
        if (self.keys.static or math.inf) <= THREADS:
            return None

        def extend(key: Index, ends: list[ir.Value]) -> list[ir.Value]:
            point = self.point.at(op.queries, Index(0)).at(op.keys, key)
            is_strict = Scalar.constant(0, integer(1)).value
            is_seen = shown(point, op, is_strict)
            return [
                arith.select(is_seen, arith.index_castui(integer(32), (key + 1).value), ends[0])
            ]

        (own,) = everyone.share(
            self.keys, _QUADS_IN_FLIGHT, [arith.constant(integer(32), 0)], extend
        )
        return Index(arith.index_castui(ir.IndexType.get(), everyone.combined(own, arith.maxui)))

    def sees_any(self, start: Index, largest: ir.Value) -> ir.Value:
        return self.sees(self._at_key(start), largest)

    def take_block(self, start: Index, state: list[ir.Value]) -> list[ir.Value]:
        (before, total, acc), op, thread, team = state, self.op, self.group.thread, self._team
        known = {op.scores.op.result: self._score(start + thread)}
        logit = self.logits(self._at_key(start).knowing(known))
        logit = either(start + thread < self.keys, logit, vectors.constant(-math.inf, logit))
        largest = Team(self.group, THREADS).combined(larger(logit, before), larger)
        power, correction = (math_ops.exp(arith.subf(x, largest)) for x in (logit, before))
        powers = self.group.shared(power.type, THREADS)
        memref.store(power, powers, [thread.value])
        barrier()
        value = Elements(self.point, op.value, op.features, op.keys, along_k=False)
        is_even = self.point.extent(op.keys).factor % THREADS == 0

        def add(at: Index, totals: list[ir.Value]) -> list[ir.Value]:
            weight = vectors.splat(memref.load(powers, [at.value]), QUAD)
            quad = value.fetch(team.number * QUAD, start + at, is_even)()
            return [vector.fma(weight, quad, totals[0])]

        (acc,) = team.share(Index(THREADS), _QUADS_IN_FLIGHT, _scaled([acc], [correction]), add)
        barrier()
        return [largest, arith.addf(arith.mulf(total, correction), power), acc]

    def _store_softmax(self, largest: ir.Value, total: ir.Value) -> None:
        """Stores the softmax's maximum and sum, by which the parts of split keys are merged."""
        op = self.op
        for _ in emit.when(bool(op.shown) and self.group.thread.equals(0)):
            total = arith.addf(total, self.point.evaluate(op.first_total))
            point = self.point.at(op.queries, Index(0))
            point = point.knowing({op.largest.value: largest, op.total.value: total})
            for each in op.shown:
                point.store(each.value, each.axes)

    def _score(self, number: Index) -> ir.Value:
        op = self.op
        key = Elements(self.point, op.key, op.keys, op.depth, along_k=True)
        is_even = self.point.extent(op.depth).factor % QUAD == 0

        def add(at: Index, totals: list[ir.Value]) -> list[ir.Value]:
            query = memref.load(self._query, [(at + THREADS).value])
            return [vector.fma(query, key.fetch(number, at * QUAD, is_even)(), totals[0])]

        alone, count = Team(self.group, 1), Index(self._depth_quads)
        (totals,) = alone.share(count, _QUADS_IN_FLIGHT, [zero_quad()], add)
        return reduce(arith.addf, vectors.lanes_of(totals))

    def _at_key(self, start: Index) -> Point:
        key = (start + self.group.thread).min(self.keys - 1)
        return self.point.at(self.op.queries, Index(0)).at(self.op.keys, key)

    @property
    def _team(self) -> Team:
        teams = self.variant.nc // QUAD
        return Team(self.group, THREADS // teams, teams)

    @property
    def _depth_quads(self) -> int:
        return math.ceil(self.point.extent(self.op.depth).factor / QUAD)

    @property
    def _query(self) -> ir.Value:
        """The shared buffer that holds the query, after the quads that teams use to reduce."""
        return self.group.shared(
            vectors.vector_of(QUAD, ir.F32Type.get()), THREADS + self._depth_quads
        )


@dataclass(frozen=True)
class _Block:
    """An operand restricted to `length` steps of K from `start`."""

    whole: Elements
    start: Index
    length: int

    @property
    def along_k(self) -> bool:
        return self.whole.along_k

    def fetch(self, row: Index, k: Index, is_inside: bool) -> Arrival:
        is_even = self.whole.point.extent(self.whole.depth).factor % self.length == 0
        return self.whole.fetch(row, self.start + k, is_inside and is_even)


def _quad_of(lanes: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(vectors.vector_of(QUAD, lanes[0].type), lanes)


def _scaled(acc: Sequence[ir.Value], factors: Sequence[ir.Value]) -> list[ir.Value]:
    """Multiplies the quads of each row by that row's factor."""
    in_row = len(acc) // len(factors)
    return [arith.mulf(x, vectors.splat(factors[at // in_row], QUAD)) for at, x in enumerate(acc)]
