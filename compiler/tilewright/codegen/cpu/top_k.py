"""The kernel for top-k and for sorting, which is stable and takes linear time on any input.

    fill a buffer with the first keys of the row
    repeat:
        sort the buffer, and keep k
        add those of the next keys that are less than the last one kept, until it is full

For a sort, the buffer holds the whole row. For a small k, most vectors of keys fail one comparison.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.codegen.common import partition, vectors
from tilewright.codegen.common.bindings import Bindings, allocate_scratch
from tilewright.codegen.common.matrix import Row, Run, runs
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import subscript_of
from tilewright.mlir import arith, emit, ir, memref, ops, vector
from tilewright.mlir.emit import Condition, Index
from tilewright.mlir.extensions import TOP_K, TopK, as_top_k
from tilewright.mlir.extents import ONE, Extent, shape_of
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.views import Dimension
from tilewright.targets import Cpu

_ROWS, _ALONG = (0,), (1,)
_LESS = arith.CmpIPredicate.slt
_DIGIT = 8
_BUCKETS = 1 << _DIGIT
# Up to this length, comparing every pair of keys in vectors is faster than a radix sort.
_SHORT = 192
# This many keys are compared with the last one kept before the kernel branches.
_BLOCK = 16
# Sorting an element takes about as long as elementwise work on this many.
_COST = 16


@dataclass(frozen=True)
class _Buffer:
    """Keys with their indices in the row. A sort moves them between the buffer's two sides."""

    keys: Row
    indices: Row
    capacity: Index

    def side(self, number: Index) -> _Buffer:
        keys, indices = (replace(x, base=x.address(number * self.capacity)) for x in self.rows)
        return replace(self, keys=keys, indices=indices)

    @property
    def rows(self) -> tuple[Row, Row]:
        return self.keys, self.indices

    def put(self, at: Index, key: ir.Value, index: ir.Value) -> None:
        for row, value in zip(self.rows, (key, index), strict=True):
            memref.store(value, row.buffer, [row.address(at).value])


@dataclass(frozen=True)
class TopKKernel:
    op: TopK
    spare: Sequence[ir.Value]
    """The results that only serve as each row's buffer."""
    lanes: int

    @staticmethod
    def read(function: ir.Operation, cpu: Cpu, _position: int) -> TopKKernel:
        (op,) = filter(None, map(as_top_k, ops.walk(function, TOP_K)))
        return TopKKernel(op, ops.returned(function)[1:], cpu.vectors.lanes)

    @property
    def workload(self) -> list[Extent]:
        return shape_of(self.op.keys)

    def count_workgroups(self, workload: Sequence[Index], workers: Index) -> list[Index]:
        return partition.count_lines([workload[0], Index(1)], 1, workload[1] * _COST, workers)

    def describe(self) -> list[str]:
        (rows, length), kept = self.workload, shape_of(self.op.indices)[1]
        return [f"{kept} of {length} keys in each of {rows} rows, in a buffer of {self._capacity}"]

    def emit(self, bindings: Bindings) -> None:
        origin = Point(bindings, dict(enumerate(self.workload)))
        kept, capacity = (
            x.evaluate(bindings.size) for x in (shape_of(self.op.indices)[1], self._capacity)
        )
        counts = _dense(bindings, *allocate_scratch(_BUCKETS, integer(32)))
        for _ in emit.when(Index(0) < kept):
            for row, _ in partition.current_lines([origin.length(_ROWS), Index(1)], 1):
                keys, indices = (
                    _dense(bindings, bindings.buffer(x), row * capacity * 2) for x in self.spare
                )
                buffer = _Buffer(keys, indices, capacity)
                best = self._select(origin.at(_ROWS, row), buffer, counts, kept)
                result = _dense(bindings, bindings.buffer(self.op.indices), row * kept)
                for run in self._runs(kept):
                    result.store(run, best.indices.load(run))

    @property
    def _capacity(self) -> Extent:
        return shape_of(self.spare[0])[2]

    def _runs(self, count: Index) -> Iterator[Run]:
        return runs(Index(0), count, self.lanes, True)

    def _keys_at(self, row: Point, where: Index | Run) -> ir.Value:
        point = row.at(_ALONG, where)
        return point.spread(point.evaluate(self.op.keys, subscript_of(_ROWS + _ALONG)))

    def _select(self, row: Point, buffer: _Buffer, counts: Row, kept: Index) -> _Buffer:
        """Selects and sorts a row's least keys. Returns the side of the buffer that has them."""
        length = row.length(_ALONG)
        filled = length.min(buffer.capacity)
        for run in self._runs(filled):
            buffer.keys.store(run, self._keys_at(row, run))
            buffer.indices.store(run, _numbers(run))
        if self._capacity == self.workload[1]:
            return buffer.side(self._sort(buffer, Index(0), filled, counts))

        def sort(side: Index, count: Index, seen: Index) -> tuple[Condition, list[Index]]:
            return seen < length, [self._sort(buffer, side, count, counts), count, seen]

        def refill(side: Index, _count: Index, seen: Index) -> list[Index]:
            return [side, *self._refill(row, buffer.side(side), kept, seen)]

        return buffer.side(emit.repeat_while([Index(0), filled, filled], sort, refill)[0])

    def _refill(self, row: Point, buffer: _Buffer, kept: Index, seen: Index) -> list[Index]:
        """Appends keys below the last one kept. Returns the buffer's length and the keys seen."""
        length, bound = row.length(_ALONG), buffer.keys.scalar(kept - 1)

        def has_room(count: Index, at: Index) -> tuple[Condition, list[Index]]:
            return emit.both(at < length, count + _BLOCK <= buffer.capacity), [count, at]

        def add(at: Index, count: list[ir.Value]) -> list[ir.Value]:
            buffer.put(Index(count[0]), key := self._keys_at(row, at), vectors.as_words(at.value))
            return [(Index(count[0]) + emit.select(arith.cmpi(_LESS, key, bound), 1, 0)).value]

        def block(count: Index, at: Index) -> list[Index]:
            # The last block overlaps the one before. The row is longer than the buffer.
            end = (at + _BLOCK).min(length)
            keys = self._keys_at(row, Run(end - _BLOCK, _BLOCK))
            is_less = vectors.any_lane(arith.cmpi(_LESS, keys, vectors.splat(bound, _BLOCK)))
            (grown,) = emit.changed_if(
                is_less, [count.value], lambda x: emit.accumulate(at, end, 1, x, add)
            )
            return [Index(grown), end]

        return emit.repeat_while([kept, seen], has_room, block)

    def _sort(self, buffer: _Buffer, side: Index, count: Index, counts: Row) -> Index:
        """Sorts the first `count` keys, and returns the side of the buffer that then has them."""

        def by_ranks() -> list[ir.Value]:
            self._rank(buffer.side(side), buffer.side(side ^ 1), count)
            return [(side ^ 1).value]

        def by_digit(shift: Index, sides: list[ir.Value]) -> list[ir.Value]:
            source = Index(sides[0])
            has_moved = self._distribute(
                buffer.side(source), buffer.side(source ^ 1), count, counts, shift
            )
            return [emit.select(has_moved, source ^ 1, source).value]

        def by_digits() -> list[ir.Value]:
            bits = self.op.keys.type.element_type.width
            return emit.accumulate(0, bits, _DIGIT, [side.value], by_digit)

        is_short = (self._capacity.static or _SHORT + 1) <= _SHORT or count <= _SHORT
        return Index(*emit.choose_all(is_short, by_ranks, by_digits, [ir.IndexType.get()]))

    def _rank(self, source: _Buffer, target: _Buffer, count: Index) -> None:
        """Sorts by moving each key to its rank, which is the number of keys that precede it."""

        def move(run: Run) -> None:
            keys, own = source.keys.load(run), _numbers(run)

            def compare(at: Index, ranks: list[ir.Value]) -> list[ir.Value]:
                other = vectors.splat(source.keys.scalar(at), self.lanes)
                is_earlier = arith.cmpi(
                    _LESS, vectors.splat(vectors.as_words(at.value), self.lanes), own
                )
                wins_tie = arith.andi(is_earlier, arith.cmpi(arith.CmpIPredicate.eq, other, keys))
                precedes = arith.ori(arith.cmpi(_LESS, other, keys), wins_tie)
                return [arith.subi(ranks[0], arith.extsi(own.type, precedes))]

            (ranks,) = emit.accumulate(0, count, 1, [vectors.constant(0, own)], compare)
            for to, values in zip(target.rows, (keys, source.indices.load(run)), strict=True):
                vector.scatter(None, to.buffer, [to.base.value], ranks, run.mask(), values)

        for run in self._runs(count):
            move(run)

    def _distribute(
        self, source: _Buffer, target: _Buffer, count: Index, counts: Row, shift: Index
    ) -> Condition:
        """Runs one pass of a radix sort. Returns False, and moves nothing, if all digits agree."""

        def digit(at: Index | int) -> Index:
            key = Scalar(source.keys.scalar(at))
            unsigned = key ^ 1 << key.type.width - 1
            return (unsigned >> Scalar.of_index(shift).to(key.type) & _BUCKETS - 1).to_index()

        def advance(bucket: Index) -> Scalar:
            old = Scalar(counts.scalar(bucket), is_unsigned=True)
            memref.store((old + 1).value, counts.buffer, [counts.address(bucket).value])
            return old

        def start(bucket: Index, total: list[ir.Value]) -> list[ir.Value]:
            size = counts.scalar(bucket)
            memref.store(total[0], counts.buffer, [counts.address(bucket).value])
            return [arith.addi(total[0], size)]

        for run in self._runs(Index(_BUCKETS)):
            counts.store(run, vectors.zeros(run.width, integer(32)))
        for at in emit.loop(0, count):
            advance(digit(at))
        differ = Scalar(counts.scalar(digit(0))).to_index() < count
        for _ in emit.when(differ):
            emit.accumulate(0, _BUCKETS, 1, [vectors.as_words(Index(0).value)], start)
            for at in emit.loop(0, count):
                key, index = (row.scalar(at) for row in source.rows)
                target.put(advance(digit(at)).to(integer(64)).to_index(), key, index)
        return differ


def _dense(bindings: Bindings, buffer: ir.Value, base: Index) -> Row:
    return Row(buffer, base, Dimension(((Extent(Bindings.ANY_LENGTH), ONE),)), bindings.size)


def _numbers(run: Run) -> ir.Value:
    steps = vector.step(vectors.vector_of(run.width, ir.IndexType.get()))
    narrow = arith.index_cast(vectors.like(steps, integer(32)), steps)
    return arith.addi(vectors.splat(vectors.as_words(run.start.value), run.width), narrow)
