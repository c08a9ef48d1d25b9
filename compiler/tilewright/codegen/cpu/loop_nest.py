"""The loops of one workgroup of a contraction, from its block of the result to the register tile.

for each block of rows, where a workgroup takes several in turn:
  for each block of K:
    pack the operands that the variant does not read in place
    for each region of the result:
      for each tile of the region: multiply, and add to its accumulators in the scratch
      after the last block of K, apply the epilogue to the region and store it

A region is one register tile. Where the rows are packed once, there is one block of K, and a region
is a strip of all the rows: the tiles of a strip then read the same weights, one after the other.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple

from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.float_mode import is_worth_flushing
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.lookahead import Lookahead
from tilewright.codegen.cpu.packed_rows import pack_rows, row_words, single_row_tiles
from tilewright.codegen.cpu.packing import PackingBuffer
from tilewright.codegen.cpu.problem import Problem
from tilewright.codegen.cpu.row_tiles import RowTiles
from tilewright.codegen.cpu.taps import TapTable
from tilewright.codegen.cpu.tile_emitters import TileEmitter, tile_emitter
from tilewright.codegen.cpu.tiles import Tile
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant, Fetch, Outer, PackedOnce
from tilewright.schedule.schedules import PANEL

_LHS, _RHS, _TABLE, _REMAINDER = range(1, 5)  # their positions among the parts of the scratch


def scratch_parts(problem: Problem, variant: CpuVariant) -> list[int]:
    """Sizes the scratch's parts in f32, in whole cache lines. The accumulators come first."""
    mc, nc, kc, packed = variant.mc, variant.nc, variant.kc, Access.PACKED_PER_BLOCK
    acc = mc * nc if problem.keeps_accumulators(variant) else variant.mr * variant.nr
    lhs = PackingBuffer.size(mc, kc) * (variant.lhs is packed or variant.packs_windows)
    rhs = PackingBuffer.size(nc, kc) * (variant.rhs is packed and not problem.packs_halves(variant))
    if isinstance(variant, PackedOnce):
        acc, lhs = mc * _region_width(variant), PackingBuffer.size(mc, row_words(variant))
    if problem.image:
        lhs = PackingBuffer.size(mc + problem.image.reach, problem.run)
    table = problem.windows.scratch if problem.windows else 0
    remainder = nc * PANEL * len(problem.contractions) * problem.has_remainder(variant)
    parts = acc * len(problem.contractions), lhs, rhs, table, remainder
    return [math.ceil(x / PANEL) * PANEL for x in parts]


def _region_width(variant: CpuVariant) -> int:
    return variant.nc if isinstance(variant, PackedOnce) and variant.mc == 1 else variant.nr


class _Region(NamedTuple):
    """A tile of rows with its number, and some columns. Both count from the workgroup's first."""

    number: Index
    rows: Span
    columns: Span


class _Operands(NamedTuple):
    """The operands of one contraction for one block of K."""

    result: ir.Value
    lhs: Block
    rhs: Block
    is_last: emit.Condition
    remainder: Block | None = None
    """A copy of the right-hand side's last steps, padded with zeros to the variant's `k_step`."""


@dataclass(frozen=True)
class LoopNest:
    problem: Problem
    variant: CpuVariant
    point: Point
    scratch: ir.Value
    base: Index
    """The index at which this workgroup's part of the scratch starts."""
    batch: Index
    rows: Span
    columns: Span
    halves: tuple[ir.Value, Index] | None = None
    """A second scratch and its start, for a variant that packs f16."""
    table: TapTable | None = None
    is_first_turn: emit.Condition = True
    """Whether `rows` are the first of the blocks of rows that the workgroup takes in turn."""
    last_row: Index | None = None
    """The last row of the whole workgroup, if `rows` are only those of one turn."""

    def generate(self) -> None:
        nest, scratch = self, Pointer.to(self.scratch)
        self._emitter.prepare(self.scratch, self.base)
        if windows := self.problem.windows:
            table = TapTable(windows, self.point, scratch.plus(self._start(_TABLE)))
            nest = replace(self, table=table)
        if self.variant.takes_rows_in_turn:
            for start, length in emit.blocks(self.rows.length, self.variant.mc):
                turn = replace(nest, rows=self.rows.part(start, length), last_row=self.rows.end - 1)
                replace(turn, is_first_turn=start.equals(0))._over_k()
        else:
            nest._over_k()

    def _over_k(self) -> None:
        problem, variant, bindings = self.problem, self.variant, self.point.bindings
        if isinstance(variant, PackedOnce):  # all the contractions share these rows
            area = self._area(_LHS, variant.mc, row_words(variant))
            lhs = pack_rows(problem, variant, bindings, self.batch, self.rows, area.matrix)
            self._over_regions([self._operands(x, lhs, True) for x in problem.contractions], True)
            return
        whole = problem.lhs.block(bindings, self.batch, self.rows, Span(Index(0), Index(0)))
        total = problem.depth.evaluate(bindings.size)
        for left, result in enumerate(problem.contractions, 1 - len(problem.contractions)):
            # An empty K still needs one pass, to store the epilogue of zero.
            for start, length in emit.blocks(total.max(1), variant.kc):
                lhs = replace(whole, depth=Span(start, length.min(total)))
                operands = self._operands(result, lhs, total <= start + variant.kc)
                self._over_regions([operands], False if left else operands.is_last)

    def _over_regions(self, blocks: list[_Operands], finishes: emit.Condition) -> None:
        packed = list(map(self._pack, blocks))
        with self.point.bindings.float_mode.switched(flushes=True, is_needed=self._flushes):
            self._multiply(blocks, packed, finishes)

    def _multiply(
        self, blocks: list[_Operands], packed: list[_Operands], finishes: emit.Condition
    ) -> None:
        problem, variant, epilogue = self.problem, self.variant, self.problem.epilogue
        for region in self._regions():
            rows, columns = self.rows.within(region.rows), self.columns.within(region.columns)
            acc = {x: self._accumulators(at, region) for at, x in enumerate(problem.contractions)}
            ahead = self._after(rows, columns) if self._emitter.finishes_in_strips else None
            if variant.takes_rows_in_turn and not ahead:
                epilogue.fetch(self.point, rows, columns)
            for source, operands in zip(blocks, packed, strict=True):
                for tile in self._tiles(source, operands, region, acc[source.result]):
                    for _ in emit.when(not (isinstance(variant, PackedOnce) or ahead) and finishes):
                        epilogue.fetch(self.point, rows, columns)
                    remainder = operands.remainder and operands.remainder.within(region.columns)
                    self._run(tile, remainder)
            for _ in emit.when(finishes):
                together = epilogue.width(self.point, problem.unit.lanes, variant.nr)
                arguments = self.point, acc, rows, columns, together
                with self.point.bindings.float_mode.switched(False, is_needed=self._flushes):
                    if ahead:
                        epilogue.finish_strips(*arguments, ahead, problem.row_at)
                    else:
                        epilogue.finish(*arguments)

    @property
    def _flushes(self) -> bool:
        """Whether the tiles treat subnormal numbers as zero. Each region's epilogue keeps them."""
        problem, variant, depth = self.problem, self.variant, self.problem.depth.static
        height = variant.mc if isinstance(variant, PackedOnce) else variant.mr
        rows = min(height, self._row_tiles.all_rows or height)
        steps = depth and rows * _region_width(variant) * depth // problem.unit.lanes
        return problem.subnormals_stall and is_worth_flushing(steps)

    def _after(self, rows: Span, columns: Span) -> tuple[Index, Index]:
        """Returns the first row and column of the next region, or the last region's own."""
        more_columns = columns.end < self.columns.end
        more_rows = rows.end <= (self.last_row or self.rows.end - 1)
        if self._takes_columns_first:
            row = emit.select(more_columns, self.rows.start, rows.start)
            column = emit.select(more_columns, columns.end, columns.start)
            row = emit.select(more_rows, rows.end, row)
            return row, emit.select(more_rows, columns.start, column)
        row = emit.select(more_rows, rows.end, rows.start)
        column = emit.select(more_rows, self.columns.start, columns.start)
        row = emit.select(more_columns, rows.start, row)
        return row, emit.select(more_columns, columns.end, column)

    @property
    def _takes_columns_first(self) -> bool:
        return self.variant.columns_first or self.variant.fetch is Fetch.NEXT_PANEL

    def _regions(self) -> Iterator[_Region]:
        def rows() -> Iterator[tuple[Index, Span]]:
            if isinstance(self.variant, PackedOnce):
                yield Index(0), Span(Index(0), self.rows.length)
                return
            for number, span in self._row_tiles.visit(self.rows.length):
                if self.table and not self.variant.packs_windows:
                    self.table.fill(self.batch, self.rows.within(span))
                yield number, span

        def columns() -> Iterator[Span]:
            return starmap(Span, emit.blocks(self.columns.length, _region_width(self.variant)))

        if self._takes_columns_first:
            return (_Region(*row, column) for column in columns() for row in rows())
        return (_Region(*row, column) for row in rows() for column in columns())

    def _tiles(
        self, source: _Operands, packed: _Operands, region: _Region, acc: Matrix
    ) -> Iterator[Tile]:
        variant, rhs = self.variant, packed.rhs.within(region.columns)
        unit = math.gcd(self.problem.depth.factor, variant.kc)
        tile = Tile(packed.lhs, rhs, acc, source.lhs.depth.start.equals(0), unit, self.problem.unit)
        tile = replace(tile, unroll=variant.unroll, lines_ahead=variant.lines_ahead)
        tile = replace(tile, in_words=self._emitter.microkernel)
        if not isinstance(variant, PackedOnce):
            lhs, ahead = packed.lhs.within(region.rows), self._lookahead(source, region)
            yield replace(tile, lhs=lhs, lookahead=ahead, table=self.table)
        elif variant.mc == 1:
            yield from single_row_tiles(tile, variant.nr)
        else:
            for number, rows in self._row_tiles.visit(self.rows.length):
                lhs, own = packed.lhs.within(rows), acc.corner(rows.start, 0)
                ahead = self._lookahead(source, region._replace(number=number))
                yield replace(tile, lhs=lhs, acc=own, lookahead=ahead)

    def _run(self, tile: Tile, remainder: Block | None) -> None:
        # With a dynamic N the block is packed, and a tile may safely run past its edge.
        columns = self.point.extent(self.problem.epilogue.columns).static
        vectors = math.ceil((self.variant.nr if columns is None else columns) / tile.unit.lanes)
        self._emitter.run(tile, self._row_tiles.heights, vectors, remainder)

    def _operands(self, result: ir.Value, lhs: Block, is_last: emit.Condition) -> _Operands:
        factor, bindings = self.problem.contractions[result], self.point.bindings
        rhs = factor.block(bindings, self.batch, self.columns, lhs.depth)
        return _Operands(result, lhs, rhs, is_last)

    def _pack(self, operands: _Operands) -> _Operands:
        problem, variant, lhs, rhs = self.problem, self.variant, operands.lhs, operands.rhs
        area = self._area(_LHS, variant.mc, variant.kc)
        if self.table and problem.image:
            area = self._area(_LHS, variant.mc + problem.image.reach, problem.run)
            lhs = area.as_image(lhs, self.table, self.batch, problem.image)
        elif self.table and variant.packs_windows:
            lhs = area.as_windows(lhs, self.table, self.batch, problem.run)
        elif variant.lhs is Access.PACKED_PER_BLOCK:
            across = variant.form == Outer.form and lhs.matrix.rows.is_contiguous(variant.mr)
            lhs = area.as_panels(lhs, variant.mr) if across else area.as_rows(lhs)
        if variant.rhs is Access.PACKED_PER_BLOCK:
            area = self._area(_RHS, variant.nc, variant.kc)
            if self.halves and problem.packs_halves(variant):
                area = replace(area, scratch=self.halves[0], base=self.halves[1])
            if problem.in_words and isinstance(rhs.matrix.element, ir.BF16Type):
                steps = Span(rhs.depth.start * 2, rhs.depth.length * 2)
                rhs = area.as_pairs(replace(rhs, depth=steps), variant.nr, problem.unit)
            else:
                rhs = area.as_panels(rhs, variant.nr)
            is_dynamic = self.point.extent(problem.epilogue.columns).static is None
            if problem.subnormals_stall and is_dynamic and not self._flushes:
                area.clear_edge(rhs.rows.length, rhs.depth.length, variant.nr)
        if not problem.has_remainder(variant):
            return operands._replace(lhs=lhs, rhs=rhs)
        area = self._area(_REMAINDER, variant.nc, PANEL)
        position = [*problem.contractions].index(operands.result)
        area = replace(area, base=area.base + position * variant.nc * PANEL)
        is_kept = variant.rhs is Access.IN_PLACE and not problem.keeps_accumulators(variant)
        remainder = area.as_remainder(rhs, self.is_first_turn if is_kept else True)
        return operands._replace(lhs=lhs, rhs=rhs, remainder=remainder)

    def _lookahead(self, source: _Operands, region: _Region) -> Lookahead | None:
        """Plans a tile's prefetches. The tiles that read a block share fetching the next one."""
        variant, rhs, is_last = self.variant, source.rhs, source.is_last
        mr, nr, number, column = variant.mr, variant.nr, region.number, region.columns.start
        if variant.fetch is Fetch.NEXT_ROWS and not variant.takes_rows_in_turn:
            below = source.lhs.part(number * mr + mr, Index(mr))
            return Lookahead.shared(below, mr, column // nr, self.columns.length.ceildiv(nr))
        if variant.fetch is Fetch.NEXT_BLOCK and is_last is not True:
            first = emit.select(is_last, rhs.depth.start, rhs.depth.end)
        elif variant.fetch is Fetch.NEXT_PANEL:
            has_more = column + nr < self.columns.length
            first = emit.select(has_more, rhs.depth.start, emit.select(is_last, 0, rhs.depth.end))
            column = emit.select(has_more, column + nr, emit.select(is_last, column + nr, 0))
        else:
            return None
        ahead = Block(rhs.matrix, rhs.rows.part(column, Index(nr)), Span(first, rhs.depth.length))
        turns = self.rows.length.ceildiv(mr)
        return Lookahead.shared(ahead, nr, number, turns, self._row_tiles.least_count)

    def _accumulators(self, position: int, region: _Region) -> Matrix:
        """Locates one region's accumulators in the scratch, for the contraction at `position`."""
        mr, mc, nc, start = self.variant.mr, self.variant.mc, self.variant.nc, self.base
        width = _region_width(self.variant)
        if isinstance(self.variant, PackedOnce):
            return Matrix.dense(self.scratch, start + position * mc * width, mc, width)
        if self.problem.keeps_accumulators(self.variant):
            start += region.number * mr * nc + region.columns.start * mr
            start += position * mc * nc
        return Matrix.dense(self.scratch, start, mr, width)

    def _start(self, part: int) -> Index:
        return self.base + sum(scratch_parts(self.problem, self.variant)[:part])

    def _area(self, part: int, rows: int, depth: int) -> PackingBuffer:
        return PackingBuffer(self.scratch, self._start(part), rows, depth, self.problem.unit.lanes)

    @property
    def _emitter(self) -> TileEmitter:
        return tile_emitter(self.variant, self.problem.microkernel(self.variant))

    @property
    def _row_tiles(self) -> RowTiles:
        problem = self.problem
        rows = self.point.extent(problem.epilogue.rows).static
        if rows and problem.image:
            rows = problem.image.positions(Index(rows)).static
        return RowTiles(self.variant, problem.unit.lanes, rows, problem.lhs.layout.rows.is_tiled)
