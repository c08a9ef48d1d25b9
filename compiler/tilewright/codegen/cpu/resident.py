"""One job of a contraction whose rows stay in the scratch, while the weights stream past them.

for each row: compute it, and round it to integers if the weights are
for each strip of columns:
    for each product, and each tile of the strip: multiply over all of K
    apply the epilogue and store

A strip is one tile wide. For a single row it is the whole job, and the panels of a tile lie far
apart, since memory delivers a few long streams faster than many short ones.

Where the weights stay in L2, a job does all this for one small block of rows after the other.
"""

import math
from dataclasses import replace

from tilewright.codegen.common import vectors
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.matrix import Matrix, Run, runs
from tilewright.codegen.cpu.integer_dots import IntegerDot
from tilewright.codegen.cpu.integer_tiles import IntegerTile, store_group
from tilewright.codegen.cpu.lookahead import Lookahead
from tilewright.codegen.cpu.problem import Factor, Problem, Share
from tilewright.codegen.cpu.staging import StagingArea
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.core.storage.codes import GROUP
from tilewright.mlir import arith, emit
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent, value_of
from tilewright.mlir.views import Dimension
from tilewright.schedule.resident import ResidentRows
from tilewright.schedule.schedules import PANEL, Fetch, Form, Path


class ResidentJob(Share):
    @staticmethod
    def scratch_parts(problem: Problem, path: Path) -> list[int]:
        """The f32 elements for the sums and for the rows."""
        sums = len(problem.products) * path.mc * _strip_width(path)
        return [sums, StagingArea.size(path.mc, _row_words(path))]

    def generate(self) -> None:
        if not self.path.takes_rows_in_turn:
            self._generate_block()
            return
        for start, length in emit.blocks(self.rows.length, self.path.mc):
            replace(self, rows=self.rows.part(start, length))._generate_block()

    def _generate_block(self) -> None:
        problem, path, width = self.problem, self.path, _strip_width(self.path)
        lhs, together = (
            self._stage(),
            problem.epilogue.width(self.point, problem.unit.lanes, path.nr),
        )
        sums = {
            value: Matrix.dense(self.scratch, self.base + at * path.mc * width, path.mc, width)
            for at, value in enumerate(problem.products)
        }
        for start, length in emit.blocks(self.columns.length, width):
            strip = self.columns.part(start, length)
            if path.takes_rows_in_turn:
                problem.epilogue.fetch(self.point, self.rows, strip)
            for value, factor in problem.products.items():
                (self._one_row if path.mc == 1 else self._many_rows)(
                    lhs, factor, strip, sums[value]
                )
            problem.epilogue.finish(self.point, sums, self.rows, strip, together)

    def _stage(self) -> Block:
        path, lanes, depth = self.path, self.problem.unit.lanes, Span(Index(0), Index(self.path.kc))
        start = self.base + self.scratch_parts(self.problem, path)[0]
        staged = StagingArea(self.scratch, start, path.mc, _row_words(path), lanes).matrix
        prologue = self.problem.prologue
        assert prologue is not None
        width = prologue.width(path.kc) if path.form is Form.OUTER else GROUP
        for row in emit.loop(0, self.rows.length):
            read = prologue.reader(self.point.bindings, self.batch, self.rows.start + row)
            for run in runs(depth.start, depth.length, width, ragged=True):
                values = read(run)
                if path.form is Form.OUTER:
                    staged.row(row).store(Run(run.start, width), values)
                    continue
                if run.is_masked:
                    values = arith.select(run.mask(), values, vectors.constant(0, values))
                store_group(self._dot, staged.row(row), run.start // GROUP, values)
        return Block(staged, Span(Index(0), self.rows.length), depth)

    def _many_rows(self, lhs: Block, factor: Factor, strip: Span, sums: Matrix) -> None:
        nr, count = self.path.nr, self.rows.length.ceildiv(self.path.mr)
        matrices = factor.matrices(self.point.bindings, self.batch)
        ahead = Block(matrices[0], strip.part(Index(nr), Index(nr)), lhs.depth)
        for turn, row, height in self.row_tiles.visit(self.rows.length):
            fetches = self.path.fetch is Fetch.NEXT_PANEL
            lookahead = (
                Lookahead.shared(ahead, nr, turn, count, self.row_tiles.least_count)
                if fetches
                else None
            )
            self._multiply(lhs.part(row, height), matrices, strip, sums.corner(row, 0), lookahead)

    def _one_row(self, lhs: Block, factor: Factor, strip: Span, sums: Matrix) -> None:
        nr, matrices = self.path.nr, factor.matrices(self.point.bindings, self.batch)
        whole = strip.length // nr
        for tile in emit.loop(0, strip.length.ceildiv(nr)):
            is_whole = tile < whole
            first = emit.select(is_whole, tile * PANEL, whole * nr)
            apart = Extent(1, ((emit.select(is_whole, whole, 1).value, None),))
            panels = [_spread(each, strip.start + first, apart) for each in matrices]
            places = Dimension(
                ((Extent(nr // PANEL), apart * Extent(PANEL)), (Extent(PANEL), ONE)), True
            )
            columns = Span(Index(0), emit.select(is_whole, nr, strip.length % nr))
            self._multiply(lhs, panels, columns, replace(sums.corner(0, first), columns=places))

    def _multiply(
        self,
        lhs: Block,
        matrices: list[Matrix],
        columns: Span,
        sums: Matrix,
        lookahead: Lookahead | None = None,
    ) -> None:
        path, unit, epilogue = self.path, self.problem.unit, self.problem.epilogue
        rows, count = (self.point.extent(x).static for x in (epilogue.rows, epilogue.columns))
        # A tile may run past the last row, so a few heights serve every count.
        thirds = sorted({math.ceil(path.mr * each / 3) for each in (1, 2, 3)})
        heights = self.row_tiles.heights if rows else thirds
        widths = tile_sizes(math.ceil((count or 1) / unit.lanes), path.nr // unit.lanes)
        rhs = Block(matrices[0], columns, lhs.depth)
        tile = (
            Tile(
                lhs, rhs, sums, True, path.kc, unit, lookahead, None, path.unroll, path.lines_ahead
            )
            if path.form is Form.OUTER
            else IntegerTile(lhs, rhs, matrices[1], sums, self._dot)
        )
        tile.outer_products(heights, widths)

    @property
    def _dot(self) -> IntegerDot:
        coding = next(iter(self.problem.products.values())).coding
        assert coding is not None
        return IntegerDot(self.problem.unit, coding, ResidentRows(self.path.form, self.path.kc))


def _strip_width(path: Path) -> int:
    return path.nc if path.mc == 1 else path.nr


def _row_words(path: Path) -> int:
    return math.ceil(ResidentRows(path.form, path.kc).words / PANEL) * PANEL


def _spread(weights: Matrix, first: Index, apart: Extent) -> Matrix:
    """The panels from the row `first` on, with only one in each `apart` of them."""
    (count, stride), within = weights.rows.axes
    rows = Dimension(((count, stride * apart), within), is_tiled=True)
    return replace(weights.corner(first, 0), rows=rows, sizes=value_of)
