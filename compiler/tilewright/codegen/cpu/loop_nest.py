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

from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.integer_tiles import IntegerTile
from tilewright.codegen.cpu.lookahead import Lookahead
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.packed_rows import pack_rows, row_words, single_row_tiles
from tilewright.codegen.cpu.problem import Factor, Problem
from tilewright.codegen.cpu.row_tiles import RowTiles
from tilewright.codegen.cpu.staging import Codes, StagingArea
from tilewright.codegen.cpu.taps import TapTable
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant, Dot, Fetch, Outer, PackedOnce
from tilewright.schedule.schedules import PANEL

_LHS, _RHS = 1, 2  # their positions among the parts of the scratch


def scratch_parts(problem: Problem, path: CpuVariant) -> list[int]:
    """The f32 elements for the accumulators and for each operand, each in whole cache lines."""
    lhs, rhs = (
        StagingArea.size(rows, path.kc) if access is Access.PACKED_PER_BLOCK else 0
        for access, rows in ((path.lhs, path.mc), (path.rhs, path.nc))
    )
    if isinstance(path, PackedOnce):
        sums, lhs = path.mc * _region_width(path), StagingArea.size(path.mc, row_words(path))
    else:
        sums = path.mc * path.nc if problem.keeps_sums(path) else path.mr * path.nr
    lhs += problem.windows.scratch if problem.windows else 0
    sizes = sums * len(problem.products), lhs, 0 if problem.stages_halves(path) else rhs
    return [math.ceil(size / PANEL) * PANEL for size in sizes]


def _region_width(path: CpuVariant) -> int:
    return path.nc if _is_single_row(path) else path.nr


def _is_single_row(path: CpuVariant) -> bool:
    return isinstance(path, PackedOnce) and path.mc == 1


@dataclass(frozen=True)
class _Region:
    """Its rows and its columns count from the workgroup's first."""

    number: Index
    """Among the tiles of rows."""
    rows: Span
    columns: Span


@dataclass(frozen=True)
class _Operands:
    """Of one contraction, for one block of K."""

    result: ir.Value
    lhs: Block
    rhs: Block
    scales: Matrix | None
    is_last: emit.Condition
    """Whether this block ends K."""


@dataclass(frozen=True)
class LoopNest:
    problem: Problem
    path: CpuVariant
    point: Point
    scratch: ir.Value
    base: Index
    """Where this workgroup's part of the scratch starts."""
    batch: Index
    rows: Span
    columns: Span
    halves: tuple[ir.Value, Index] | None = None
    """A second scratch and its start, for a variant that packs f16."""
    table: TapTable | None = None

    def generate(self) -> None:
        if windows := self.problem.windows:
            scratch = Pointer.to(self.scratch).plus(self._start(_LHS))
            replace(self, table=TapTable(windows, self.point, scratch))._over_k()
        elif self.path.takes_rows_in_turn:
            for start, length in emit.blocks(self.rows.length, self.path.mc):
                replace(self, rows=self.rows.part(start, length))._over_k()
        else:
            self._over_k()

    def _over_k(self) -> None:
        problem, path, bindings = self.problem, self.path, self.point.bindings
        if isinstance(path, PackedOnce):  # all the contractions share these rows
            area = self._area(_LHS, path.mc, row_words(path))
            lhs = pack_rows(problem, path, bindings, self.batch, self.rows, area.matrix)
            self._over_regions([self._operands(x, lhs, True) for x in problem.products], True)
            return
        (matrix,), total = self._matrices(problem.lhs), problem.depth.evaluate(bindings.size)
        for left, result in enumerate(problem.products, 1 - len(problem.products)):
            # An empty K still needs one pass, to store the epilogue of zero.
            for start, length in emit.blocks(total.max(1), path.kc):
                lhs = Block(matrix, self.rows, Span(start, length.min(total)))
                operands = self._operands(result, lhs, total <= start + path.kc)
                self._over_regions([operands], False if left else operands.is_last)

    def _over_regions(self, blocks: list[_Operands], finishes: emit.Condition) -> None:
        problem, path, epilogue = self.problem, self.path, self.problem.epilogue
        packed = list(map(self._pack, blocks))
        for region in self._regions():
            rows, columns = self.rows.within(region.rows), self.columns.within(region.columns)
            sums = {x: self._sums(at, region) for at, x in enumerate(problem.products)}
            if path.takes_rows_in_turn:
                epilogue.fetch(self.point, rows, columns)
            for source, operands in zip(blocks, packed, strict=True):
                for tile in self._tiles(source, operands, region, sums[source.result]):
                    for _ in emit.when(not isinstance(path, PackedOnce) and finishes):
                        epilogue.fetch(self.point, rows, columns)
                    self._run(tile, source)
            for _ in emit.when(finishes):
                together = epilogue.width(self.point, problem.unit.lanes, path.nr)
                epilogue.finish(self.point, sums, rows, columns, together)

    def _regions(self) -> Iterator[_Region]:
        def rows() -> Iterator[tuple[Index, Span]]:
            if isinstance(self.path, PackedOnce):
                yield Index(0), Span(Index(0), self.rows.length)
                return
            for number, span in self._row_tiles.visit(self.rows.length):
                if self.table:
                    self.table.fill(self.batch, self.rows.within(span))
                yield number, span

        def columns() -> Iterator[Span]:
            return starmap(Span, emit.blocks(self.columns.length, _region_width(self.path)))

        if self.path.columns_first or self.path.fetch is Fetch.NEXT_PANEL:
            return (_Region(*row, column) for column in columns() for row in rows())
        return (_Region(*row, column) for row in rows() for column in columns())

    def _tiles(
        self, source: _Operands, packed: _Operands, region: _Region, sums: Matrix
    ) -> Iterator[Tile]:
        path, unit, rhs = self.path, self.problem.unit, packed.rhs.within(region.columns)
        is_first = source.lhs.depth.start.equals(0)
        depth_unit = math.gcd(self.problem.depth.factor, path.kc)
        tile = Tile(packed.lhs, rhs, sums, is_first, depth_unit, unit, packed.scales)
        tile = replace(tile, table=self.table, unroll=path.unroll, lines_ahead=path.lines_ahead)
        if _is_single_row(path):
            yield from single_row_tiles(tile, path.nr)
            return
        is_strip = isinstance(path, PackedOnce)
        parts = (
            self._row_tiles.visit(self.rows.length) if is_strip else [(region.number, region.rows)]
        )
        for number, rows in parts:
            yield replace(
                tile,
                lhs=packed.lhs.within(rows),
                sums=sums.corner(rows.start, 0) if is_strip else sums,
                lookahead=self._lookahead(source, number, region.columns.start),
            )

    def _run(self, tile: Tile, operands: _Operands) -> None:
        problem, path, heights = self.problem, self.path, self._row_tiles.heights
        if isinstance(path, Dot):
            emit.specialize(tile.lhs.rows.length, heights, tile.dot_products)
            return
        # With a dynamic N the block is packed, and a tile may safely run past its edge.
        columns, lanes = self.point.extent(problem.epilogue.columns).static, problem.unit.lanes
        widths = tile_sizes(
            math.ceil((path.nr if columns is None else columns) / lanes), path.nr // lanes
        )
        if isinstance(path, PackedOnce) and (coding := problem.products[operands.result].coding):
            multiplier = Multiplier.of_integers(path.row_type, coding, problem.unit)
            tile.specialize(heights, widths, IntegerTile(tile, multiplier).outer_products)
        else:
            tile.specialize(heights, widths, tile.outer_products)

    def _operands(self, result: ir.Value, lhs: Block, is_last: emit.Condition) -> _Operands:
        matrix, *scales = self._matrices(self.problem.products[result])
        rhs = Block(matrix, self.columns, lhs.depth)
        return _Operands(result, lhs, rhs, scales[0] if scales else None, is_last)

    def _pack(self, operands: _Operands) -> _Operands:
        problem, path, lhs, rhs = self.problem, self.path, operands.lhs, operands.rhs
        if path.lhs is Access.PACKED_PER_BLOCK:
            area = self._area(_LHS, path.mc, path.kc)
            across = isinstance(path, Outer) and lhs.matrix.rows.is_contiguous(path.mr)
            lhs = area.as_panels(lhs, path.mr) if across else area.as_rows(lhs)
        if path.rhs is Access.PACKED_PER_BLOCK:
            area, coding = (
                self._area(_RHS, path.nc, path.kc),
                problem.products[operands.result].coding,
            )
            if self.halves and problem.stages_halves(path):
                area = replace(area, scratch=self.halves[0], base=self.halves[1])
            if problem.in_pairs and rhs.matrix.element != lhs.matrix.element:
                rhs = area.as_pairs(rhs, path.nr)
            else:
                codes = Codes(coding, operands.scales) if coding and operands.scales else None
                rhs = area.as_panels(rhs, path.nr, codes)
        return replace(operands, lhs=lhs, rhs=rhs)

    def _lookahead(self, source: _Operands, number: Index, column: Index) -> Lookahead | None:
        """The tiles that read the same part of an operand take turns to prefetch the next."""
        path, rhs, is_last = self.path, source.rhs, source.is_last
        mr, nr = path.mr, path.nr
        if path.fetch is Fetch.NEXT_ROWS and not path.takes_rows_in_turn:
            below = source.lhs.part(number * mr + mr, Index(mr))
            return Lookahead.shared(below, mr, column // nr, self.columns.length.ceildiv(nr))
        if path.fetch is Fetch.NEXT_BLOCK and is_last is not True:
            first = emit.select(is_last, rhs.depth.start, rhs.depth.end)
        elif path.fetch is Fetch.NEXT_PANEL:
            has_more = column + nr < self.columns.length
            first = emit.select(has_more, rhs.depth.start, emit.select(is_last, 0, rhs.depth.end))
            column = emit.select(has_more, column + nr, emit.select(is_last, column + nr, 0))
        else:
            return None
        ahead = Block(rhs.matrix, rhs.rows.part(column, Index(nr)), Span(first, rhs.depth.length))
        turns = self.rows.length.ceildiv(mr)
        return Lookahead.shared(ahead, nr, number, turns, self._row_tiles.least_count)

    def _sums(self, position: int, region: _Region) -> Matrix:
        """Of the contraction at this position, for one region."""
        path, start, width = self.path, self.base, _region_width(self.path)
        if isinstance(path, PackedOnce):
            return Matrix.dense(self.scratch, start + position * path.mc * width, path.mc, width)
        if self.problem.keeps_sums(path):
            start += region.number * path.mr * path.nc + region.columns.start * path.mr
            start += position * path.mc * path.nc
        return Matrix.dense(self.scratch, start, path.mr, width)

    def _matrices(self, factor: Factor) -> list[Matrix]:
        return factor.matrices(self.point.bindings, self.batch)

    def _start(self, part: int) -> Index:
        return self.base + sum(scratch_parts(self.problem, self.path)[:part])

    def _area(self, part: int, rows: int, depth: int) -> StagingArea:
        return StagingArea(self.scratch, self._start(part), rows, depth, self.problem.unit.lanes)

    @property
    def _row_tiles(self) -> RowTiles:
        problem = self.problem
        rows = self.point.extent(problem.epilogue.rows).static
        return RowTiles(self.path, problem.unit.lanes, rows, problem.lhs.layout.rows.is_tiled)
