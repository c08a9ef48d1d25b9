"""One job of a contraction: its loops, from a block of the result down to the register tile.

for each block of K:
    stage the blocks of the two operands, if the path says so
    for each tile of rows:
        for each tile of columns:
            multiply, and add to the tile's sums in the scratch
            after the last block of K, apply the epilogue and store
"""

import math
from collections.abc import Iterator

from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.cpu.lookahead import Lookahead
from tilewright.codegen.cpu.problem import Problem, Share
from tilewright.codegen.cpu.staging import Codes, StagingArea
from tilewright.codegen.cpu.taps import TapTable
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.mlir import emit
from tilewright.mlir.emit import Index
from tilewright.schedule.schedules import PANEL, Access, Fetch, Form, Path

Piece = tuple[Index, Index]
"""A start and a length."""
RowPiece = tuple[Index, Index, Index]
"""A number, a start and a length."""


class Job(Share):
    @staticmethod
    def scratch_parts(problem: Problem, path: Path) -> list[int]:
        """The f32 elements for the sums and for each operand, each in whole cache lines."""
        sums = path.mc * path.nc if problem.keeps_sums(path) else path.mr * path.nr
        lhs, rhs = (
            StagingArea.size(rows, path.kc) if access is Access.STAGED else 0
            for access, rows in ((path.lhs, path.mc), (path.rhs, path.nc))
        )
        rhs = 0 if problem.stages_halves(path) else rhs
        lhs += problem.windows.scratch if problem.windows else 0
        return [
            math.ceil(size / PANEL) * PANEL for size in (sums * len(problem.products), lhs, rhs)
        ]

    def generate(self) -> None:
        problem, kc, table = self.problem, self.path.kc, None
        if problem.windows:
            room = Pointer.to(self.scratch).plus(
                self.base + self.scratch_parts(problem, self.path)[0]
            )
            table = TapTable(problem.windows, self.point, room)
        bindings = self.point.bindings
        (lhs,), total = (
            problem.lhs.matrices(bindings, self.batch),
            problem.depth.evaluate(bindings.size),
        )
        for number, factor in enumerate(problem.products.values()):
            rhs, *scales = factor.matrices(bindings, self.batch)
            codes = Codes(factor.coding, *scales) if factor.coding else None
            # An empty K still needs one pass, to store the epilogue of zero.
            for start, length in emit.blocks(total.max(1), kc):
                depth = Span(start, length.min(total))
                blocks = Block(lhs, self.rows, depth), Block(rhs, self.columns, depth)
                self._multiply(number, *blocks, codes, table, is_last=total <= start + kc)

    def _multiply(
        self,
        number: int,
        lhs: Block,
        rhs: Block,
        codes: Codes | None,
        table: TapTable | None,
        is_last: emit.Condition,
    ) -> None:
        problem, path, epilogue = self.problem, self.path, self.problem.epilogue
        left, right = self._stage(lhs, rhs, codes)
        finishes = is_last if number == len(problem.products) - 1 else False
        for (turn, row, height), (column, width) in self._tiles(table):
            rows, columns = self.rows.part(row, height), self.columns.part(column, width)
            sums = {x: self._sums(at, turn, column) for at, x in enumerate(problem.products)}
            tile = Tile(
                left.part(row, height),
                right.part(column, width),
                list(sums.values())[number],
                is_first=lhs.depth.start.equals(0),
                depth_unit=math.gcd(problem.depth.factor, path.kc),
                unit=problem.unit,
                lookahead=self._lookahead(lhs, rhs, turn, column, is_last),
                table=table,
                unroll=path.unroll,
                lines_ahead=path.lines_ahead,
            )
            for _ in emit.when(finishes):
                epilogue.fetch(self.point, rows, columns)
            self._run(tile)
            for _ in emit.when(finishes):
                together = epilogue.width(self.point, problem.unit.lanes, path.nr)
                epilogue.finish(self.point, sums, rows, columns, together)

    def _tiles(self, table: TapTable | None) -> Iterator[tuple[RowPiece, Piece]]:
        def rows() -> Iterator[RowPiece]:
            for turn, row, height in self.row_tiles.visit(self.rows.length):
                if table:
                    table.fill(self.batch, self.rows.part(row, height))
                yield turn, row, height

        def columns() -> Iterator[Piece]:
            return emit.blocks(self.columns.length, self.path.nr)

        if self.path.columns_first or self.path.fetch is Fetch.NEXT_PANEL:
            return ((row, column) for column in columns() for row in rows())
        return ((row, column) for row in rows() for column in columns())

    def _stage(self, lhs: Block, rhs: Block, codes: Codes | None) -> tuple[Block, Block]:
        path, lanes = self.path, self.problem.unit.lanes
        sums_size, lhs_size, _ = self.scratch_parts(self.problem, path)
        if path.lhs is Access.STAGED:
            area = StagingArea(self.scratch, self.base + sums_size, path.mc, path.kc, lanes)
            across = path.form is Form.OUTER and lhs.matrix.rows.is_contiguous(path.mr)
            lhs = area.as_panels(lhs, path.mr) if across else area.as_rows(lhs)
        if path.rhs is Access.STAGED:
            start = self.base + (sums_size + lhs_size)
            room = self.halves if self.halves and self.problem.stages_halves(path) else None
            area = StagingArea(*room or (self.scratch, start), path.nc, path.kc, lanes)
            if self.problem.in_pairs and rhs.matrix.element != lhs.matrix.element:
                return lhs, area.as_pairs(rhs, path.nr)
            rhs = area.as_panels(rhs, path.nr, codes)
        return lhs, rhs

    def _lookahead(
        self, lhs: Block, rhs: Block, turn: Index, column: Index, is_last: emit.Condition
    ) -> Lookahead | None:
        """The tiles that read the same part of an operand share the fetching of its next part."""
        mr, nr = self.path.mr, self.path.nr
        turns = self.rows.length.ceildiv(mr), self.row_tiles.least_count
        if self.path.fetch is Fetch.NEXT_ROWS:
            below = lhs.part(turn * mr + mr, Index(mr))
            return Lookahead.shared(below, mr, column // nr, self.columns.length.ceildiv(nr))
        if self.path.fetch is Fetch.NEXT_BLOCK and is_last is not True:
            depth = Span(emit.select(is_last, rhs.depth.start, rhs.depth.end), rhs.depth.length)
            deeper = Block(rhs.matrix, rhs.rows.part(column, Index(nr)), depth)
            return Lookahead.shared(deeper, nr, turn, *turns)
        if self.path.fetch is Fetch.NEXT_PANEL:
            has_more = column + nr < self.columns.length
            first = emit.select(has_more, rhs.depth.start, emit.select(is_last, 0, rhs.depth.end))
            panel = emit.select(has_more, column + nr, emit.select(is_last, column + nr, 0))
            ahead = Block(
                rhs.matrix, rhs.rows.part(panel, Index(nr)), Span(first, rhs.depth.length)
            )
            return Lookahead.shared(ahead, nr, turn, *turns)
        return None

    def _sums(self, number: int, turn: Index, column: Index) -> Matrix:
        path, start = self.path, self.base
        if self.problem.keeps_sums(path):
            start += turn * path.mr * path.nc + column * path.mr + number * path.mc * path.nc
        return Matrix.dense(self.scratch, start, path.mr, path.nr)

    def _run(self, tile: Tile) -> None:
        path, epilogue = self.path, self.problem.epilogue
        columns, heights = self.point.extent(epilogue.columns).static, self.row_tiles.heights
        if path.form is Form.DOT:
            emit.specialize(tile.lhs.rows.length, heights, tile.dot_products)
            return
        lanes = self.problem.unit.lanes
        # With a dynamic N the block is staged, and a tile may safely run past its edge.
        widths = tile_sizes(
            math.ceil((path.nr if columns is None else columns) / lanes), path.nr // lanes
        )
        tile.outer_products(heights, widths)
