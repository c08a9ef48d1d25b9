"""The register tile: the innermost loop over K, in its two forms.

Instructions are emitted in the order in which they should run, which keeps the live values within
the registers; `link` turns off the LLVM pass that would reorder them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix, Row, Run
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.cpu import double_words
from tilewright.codegen.cpu.lookahead import Lookahead, SecondHalf
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.taps import TapRow, TapTable
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE
from tilewright.schedule.cpu_variants import LINES_AHEAD, UNROLL
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import Microkernel

# Tiles at the edges are unrolled only this far, which uses up a cache line of 16-bit weights.
_UNROLL_EDGE = 2
# Each column of a dot-product tile is a stream from memory, and a core keeps this many in flight.
_MAX_DOT_COLUMNS = 8


def tile_sizes(extent: int | None, tile: int) -> list[int]:
    """Lists the sizes that tiles can have, including those at the edge."""
    if extent is None:
        return list(range(1, tile + 1))
    return sorted({min(extent, tile), extent % tile or tile})


@dataclass(frozen=True)
class _Stretch:
    """A part of K along which each row of the left-hand side has one stride."""

    rows: Sequence[Row | Pointer | TapRow]
    span: Span
    """The range of K, as `rows` index it, that this part covers."""
    first: Index
    """The step of the block of K at which this part starts."""
    unit: int
    """A known divisor of its length."""

    def two_words(self, row: int, k: Index) -> ir.Value | None:
        """Loads two neighbouring words of a row at once, or returns None if they lie apart."""
        reader, start = self.rows[row], self.span.start + k
        if isinstance(reader, Pointer):
            return reader.plus(start).load(2)
        if isinstance(reader, Row) and reader.columns.stride == ONE:
            return reader.load(Run(start, 2))
        return None


@dataclass(frozen=True)
class Tile:
    """One tile's operands for one block of K, and its accumulators in the scratch."""

    lhs: Block
    rhs: Block
    acc: Matrix
    is_first: emit.Condition
    """Whether this block of K starts the accumulators, as opposed to adding to them."""
    depth_unit: int
    """A known divisor of the block's depth."""
    unit: VectorUnit
    in_words: Microkernel | None = None
    """The microkernel, if an element of the operands is a word with several steps of K."""
    lookahead: Lookahead | SecondHalf | None = None
    table: TapTable | None = None
    """The addresses of the taps for the tile's rows, if the left-hand side is read indirectly."""
    unroll: int = UNROLL
    lines_ahead: int = LINES_AHEAD

    def specialize(
        self,
        heights: Sequence[int],
        widths: Sequence[int],
        emit_size: Callable[[int, int, int], None],
    ) -> None:
        """Emits a separate loop for each size that the tile can have, in rows and in vectors.

        `emit_size` takes the height, the width, and the steps of K in a round of that loop.
        """
        used = self.rhs.rows.length.ceildiv(self.unit.lanes)

        def of_size(height: int, width: int) -> None:
            is_hot = (height, width) == (heights[-1], widths[-1]) or height == 1
            emit_size(height, width, self.unroll if is_hot else min(self.unroll, _UNROLL_EDGE))

        def of_height(height: int) -> None:
            emit.specialize(used, widths, lambda width: of_size(height, width))

        emit.specialize(self.lhs.rows.length, heights, of_height)

    def outer_products(self, height: int, width: int, unroll: int) -> None:
        lanes = self.unit.lanes
        columns = [Run(self.rhs.rows.start, lanes, skip=j * lanes) for j in range(width)]
        slots = [
            (i, Run(Index(0), lanes, skip=j * lanes)) for i in range(height) for j in range(width)
        ]
        self._fetch_accumulators(slots)
        acc = self._sum(height, columns, unroll, self._zeros(len(slots)))
        self._commit(slots, self._multiplier(width).in_order(acc))

    def _sum(
        self, height: int, columns: Sequence[Run], unroll: int, acc: list[ir.Value]
    ) -> list[ir.Value]:
        lhs, table = self.lhs, self.table
        if table is None or table.windows.run == 1:
            rows = [
                TapRow(table, row) if table else lhs.matrix.row(lhs.rows.start, row)
                for row in range(height)
            ]
            stretch = _Stretch(rows, lhs.depth, Index(0), self.depth_unit)
            return self._walk(stretch, columns, unroll, acc)
        element = lhs.matrix.element
        run = table.windows.run // self._multiplier().per_word
        unroll = run if run < 2 * UNROLL and unroll >= UNROLL else unroll

        def tap(k: Index, acc: list[ir.Value]) -> list[ir.Value]:
            number = (lhs.depth.start + k) // run
            taps = [table.tap(number, row, element) for row in range(height)]
            return self._walk(
                _Stretch(taps, Span(Index(0), Index(run)), k, run), columns, unroll, acc
            )

        return emit.accumulate(0, lhs.depth.length, run, acc, tap)

    def _walk(
        self, stretch: _Stretch, columns: Sequence[Run], unroll: int, acc: list[ir.Value]
    ) -> list[ir.Value]:
        rhs, depth, multiplier = self.rhs, stretch.span.length, self._multiplier(len(columns))

        def step(k: Index, acc: list[ir.Value], skip: int = 0) -> list[ir.Value]:
            reader = rhs.matrix.transposed.row(rhs.depth.start + stretch.first + k, skip)
            self._fetch_panels(stretch.first + k, skip, columns)
            for part in range(multiplier.parts):
                earlier, acc, loaded = iter(acc), [], list[ir.Value]()
                for row in stretch.rows:
                    factor = multiplier.broadcast(row.scalar(stretch.span.start + k, skip), part)
                    for j in range(len(columns)):
                        if j == len(loaded):  # at its first use, so that one row needs one register
                            loaded += multiplier.load(reader, columns[j:], part)
                        acc.append(multiplier.add(next(earlier), factor, loaded[j], j))
            return acc

        def round_(k: Index, acc: list[ir.Value]) -> list[ir.Value]:
            if self.lookahead:
                self.lookahead.fetch(stretch.first + k, unroll)
            for skip in range(unroll):
                acc = step(k, acc, skip)
            return acc

        if self.in_words and self.in_words.words > 1:
            whole, acc = self._walk_doubled(self.in_words, stretch, columns, acc)
        else:
            whole = _whole_part(depth, stretch.unit, unroll)
            acc = emit.accumulate_hot(whole, unroll, acc, round_)
        return acc if whole is depth else emit.accumulate(whole, depth, 1, acc, step)

    def _walk_doubled(
        self, row: Microkernel, stretch: _Stretch, columns: Sequence[Run], acc: list[ir.Value]
    ) -> tuple[Index, list[ir.Value]]:
        """Runs the whole rounds of K. Returns the steps that they cover, and the accumulators."""
        weights, width = self.rhs.matrix.transposed, len(columns)

        def by_row(acc: list[ir.Value]) -> double_words.Accumulators:
            return [acc[first : first + width] for first in range(0, len(acc), width)]

        def exchanged(acc: list[ir.Value]) -> list[ir.Value]:
            return list(chain(*double_words.exchanged(row, by_row(acc))))

        def round_(k: Index, acc: list[ir.Value]) -> list[ir.Value]:
            def lhs(i: int, word: int) -> ir.Value:
                if double_words.pairs_rows(row) and (both := stretch.two_words(i, k)):
                    return vector.shuffle(both, both, [word] * self.unit.lanes)
                element = stretch.rows[i].scalar(stretch.span.start + k, word)
                return vectors.splat(element, self.unit.lanes)

            def rhs(j: int, word: int) -> ir.Value:
                return weights.row(self.rhs.depth.start + stretch.first + k, word).load(columns[j])

            if self.lookahead:
                self.lookahead.fetch(stretch.first + k, row.words)
            for word in range(row.words):
                self._fetch_panels(stretch.first + k, word, columns)
            return list(chain(*double_words.add_product(row, by_row(acc), lhs, rhs)))

        whole = _whole_part(stretch.span.length, stretch.unit, row.words)
        return whole, exchanged(emit.accumulate_hot(whole, row.words, exchanged(acc), round_))

    def _multiplier(self, width: int = 1) -> Multiplier:
        if self.in_words:
            return Multiplier.of_words(self.in_words.single or self.in_words, self.unit)
        return Multiplier.of_floats(self.lhs.matrix, self.rhs.matrix, self.unit, width)

    def dot_products(self, height: int) -> None:
        """Emits dot products of `height` rows with all the tile's columns, a few at a time."""
        # Registers hold the accumulators, a vector of each row, one of a column and a mask.
        capacity = min(self.unit.lanes, _MAX_DOT_COLUMNS, (self.unit.registers - 2) // height - 1)
        width = 1 << (capacity.bit_length() - 1)
        for column in emit.loop(0, self.rhs.rows.length, width):
            acc = self._dots(height, self.rhs.readers(column, width))
            totals = [vectors.sum_each(acc[row::height]) for row in range(height)]
            self._commit([(row, Run(column, width)) for row in range(height)], totals)

    def _dots(self, height: int, columns: list[Row]) -> list[ir.Value]:
        lhs, rhs, multiplier = self.lhs, self.rhs, self._multiplier()
        halves, load = multiplier.halves, Row.load_f32 if multiplier.widens else Row.load
        lanes = halves * self.unit.lanes
        rows = [lhs.matrix.row(lhs.rows.start, skip) for skip in range(height)]

        def step(k: Index, acc: list[ir.Value], valid: Index | None = None) -> list[ir.Value]:
            loaded = [load(row, Run(lhs.depth.start + k, lanes, valid)) for row in rows]
            run, remaining, updated = Run(rhs.depth.start + k, lanes, valid), iter(acc), []
            for column in columns:
                if self.lines_ahead:  # a tile has twice as many rows in flight as it has panels
                    column.prefetch(run, self.lines_ahead // 2)
                factor = load(column, run)
                for each in loaded:
                    total = next(remaining)
                    for half in range(halves):
                        total = multiplier.add(total, factor, each, half)
                    updated.append(total)
            return updated

        depth = lhs.depth.length
        whole = _whole_part(depth, self.depth_unit, lanes)
        acc = emit.accumulate(0, whole, lanes, self._zeros(height * len(columns)), step)
        if whole is depth:
            return acc
        return emit.accumulate(whole, depth, lanes, acc, lambda k, s: step(k, s, depth - whole))

    def _zeros(self, count: int) -> list[ir.Value]:
        element = ir.Type.parse(self._multiplier().microkernel.accumulator)
        return [vectors.zeros(self.unit.lanes, element)] * count

    def _fetch_panels(self, k: Index, skip: int, columns: Sequence[Run]) -> None:
        """Prefetches once for each cache line that a step reads from panels.

        A tile of woven bf16 prefetches in every step. Without that, LLVM would merge the loads of
        two steps, and spill.
        """
        matrix, depth = self.rhs.matrix.transposed, self.rhs.depth
        if matrix.columns.is_tiled and self.lines_ahead:
            panel = matrix.columns.axes[-1][0].factor
            skipped = 0 if self._multiplier(len(columns)).is_woven else skip * panel
            for run in columns:
                if (skipped + run.skip % panel) % matrix.line == 0:
                    matrix.row(depth.start + k, skip).prefetch(run, self.lines_ahead)

    def _fetch_accumulators(self, slots: Sequence[tuple[int, Run]]) -> None:
        """Prefetches the accumulators of earlier blocks of K, which the tile adds to at its end."""
        for _ in emit.when(emit.negate(self.is_first)):
            for row, run in slots[:: self.acc.line // self.unit.lanes]:
                self.acc.row(row).prefetch(run)

    def _commit(self, slots: Sequence[tuple[int, Run]], values: Sequence[ir.Value]) -> None:
        def store(add: bool) -> None:
            for (row, run), value in zip(slots, values, strict=True):
                writer, element = self.acc.row(row), value.type.element_type
                if add:
                    plus = arith.addf if isinstance(element, ir.FloatType) else arith.addi
                    value = plus(value, vectors.recast(writer.load(run), element))
                writer.store(run, vectors.recast(value, self.acc.element))

        emit.branch(self.is_first, lambda: store(add=False), lambda: store(add=True))


def _whole_part(depth: Index, unit: int, steps: int) -> Index:
    """Rounds the depth down to `steps`. Returns the same object if it is a known multiple."""
    return depth if unit % steps == 0 else depth - depth % steps
