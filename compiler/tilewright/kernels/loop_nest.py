"""The contraction kernel: one job's loops, from the batch down to the register tile.

for each block of K:
    stage the blocks of the two operands, if the path says so
    for each tile of rows:
        for each tile of columns:
            multiply, and add to the tile's sums in the scratch
            after the last block of K, apply the epilogue and store
"""

import math
import sys
from dataclasses import dataclass

from tilewright.kernels import partition
from tilewright.kernels.blocks import Block, Span
from tilewright.kernels.epilogue import fetch_results, finish_tile
from tilewright.kernels.executable import Bindings, allocate_scratch
from tilewright.kernels.group import Group
from tilewright.kernels.layouts import ONE, Dimension, Extent
from tilewright.kernels.lookahead import Lookahead
from tilewright.kernels.matrix import Matrix
from tilewright.kernels.staging import StagingArea
from tilewright.kernels.tiles import Tile
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.targets import VectorUnit
from tilewright.tiling.schedule import PANEL, Access, Fetch, Form, Path


def emit_contraction(group: Group, bindings: Bindings, unit: VectorUnit) -> None:
    paths = group.product.schedule.paths
    batch, rows, columns = (size.evaluate(bindings.sizes) for size in group.sizes)
    scratch, base = allocate_scratch(max(sum(_scratch_parts(group, path)) for path in paths))

    def run(path: Path) -> None:
        job = partition.current_job(path, (batch, rows, columns))
        for index in emit.loop(job.batch.start, job.batch.end):
            _Job(
                group, bindings, unit, path, scratch, base, index, job.rows, job.columns
            ).generate()

    by_limit = {path.max_rows or sys.maxsize: path for path in paths}
    for _ in emit.when(partition.is_job()):
        emit.specialize(rows, list(by_limit), lambda limit: run(by_limit[limit]))


def _is_one_pass(group: Group, path: Path) -> bool:
    """Whether one block covers K, so that no sums outlive their tile."""
    return group.depth.static is not None and group.depth.static <= path.kc


def _scratch_parts(group: Group, path: Path) -> list[int]:
    """The f32 elements for the sums and the two staged blocks, each in whole cache lines."""
    sums = path.mr * path.nr if _is_one_pass(group, path) else path.mc * path.nc
    staged = [
        StagingArea.size(rows, path.kc) if access is Access.STAGED else 0
        for access, rows in ((path.lhs, path.mc), (path.rhs, path.nc))
    ]
    return [math.ceil(size / PANEL) * PANEL for size in (sums, *staged)]


@dataclass(frozen=True)
class _Job:
    """One block of one matrix of the result."""

    group: Group
    bindings: Bindings
    unit: VectorUnit
    path: Path
    scratch: ir.Value
    base: Index
    batch: Index
    rows: Span
    columns: Span

    def generate(self) -> None:
        group, kc, sizes = self.group, self.path.kc, self.bindings.sizes
        lhs, rhs = (
            Matrix.of(self.bindings.tensors[operand.value], layout, self.batch, sizes)
            for operand, layout in ((group.product.lhs, group.lhs), (group.product.rhs, group.rhs))
        )
        total = group.depth.evaluate(sizes)
        # An empty K still needs one pass, to store the epilogue of zero.
        for start, length in emit.blocks(total.max(1), kc):
            depth = Span(start, length.min(total))
            is_last = total <= start + kc
            self._multiply(Block(lhs, self.rows, depth), Block(rhs, self.columns, depth), is_last)

    def _multiply(self, lhs: Block, rhs: Block, is_last: emit.Condition) -> None:
        path, depth = self.path, lhs.depth
        left, right = self._stage(lhs, rhs)
        for row, height in emit.blocks(self.rows.length, path.mr):
            for column, width in emit.blocks(self.columns.length, path.nr):
                tile = Tile(
                    left.part(row, height),
                    right.part(column, width),
                    self._sums(row, column),
                    is_first=depth.start.equals(0),
                    depth_unit=math.gcd(self.group.depth.factor, path.kc),
                    lookahead=self._lookahead(lhs, rhs, row, column, is_last),
                    unit=self.unit,
                )
                rows, columns = self.rows.part(row, height), self.columns.part(column, width)
                for _ in emit.when(is_last):
                    fetch_results(self.group, self.bindings, self.batch, rows, columns)
                self._run(tile)
                for _ in emit.when(is_last):
                    lanes = self.unit.lanes
                    finish_tile(
                        self.group, self.bindings, self.batch, tile.sums, rows, columns, lanes
                    )

    def _stage(self, lhs: Block, rhs: Block) -> tuple[Block, Block]:
        path, lanes = self.path, self.unit.lanes
        sums_size, lhs_size, _ = _scratch_parts(self.group, path)
        if path.lhs is Access.STAGED:
            area = StagingArea(self.scratch, self.base + sums_size, path.mc, path.kc, lanes)
            across = path.form is Form.OUTER and lhs.matrix.rows.is_contiguous(path.mr)
            lhs = area.as_panels(lhs, path.mr) if across else area.as_rows(lhs)
        if path.rhs is Access.STAGED:
            start = self.base + (sums_size + lhs_size)
            rhs = StagingArea(self.scratch, start, path.nc, path.kc, lanes).as_panels(rhs, path.nr)
        return lhs, rhs

    def _lookahead(
        self, lhs: Block, rhs: Block, row: Index, column: Index, is_last: emit.Condition
    ) -> Lookahead | None:
        """The tiles that read the same part of an operand share the fetching of its next part."""
        mr, nr = self.path.mr, self.path.nr
        if self.path.fetch is Fetch.NEXT_ROWS:
            below = lhs.part(row + mr, Index(mr))
            return Lookahead.shared(below, mr, column // nr, self.columns.length.ceildiv(nr))
        if self.path.fetch is Fetch.NEXT_BLOCK and is_last is not True:
            depth = Span(emit.select(is_last, rhs.depth.start, rhs.depth.end), rhs.depth.length)
            deeper = Block(rhs.matrix, rhs.rows.part(column, Index(nr)), depth)
            return Lookahead.shared(deeper, nr, row // mr, self.rows.length.ceildiv(mr))
        return None

    def _sums(self, row: Index, column: Index) -> Matrix:
        mr, nr, start = self.path.mr, self.path.nr, self.base
        if not _is_one_pass(self.group, self.path):
            start += row * self.path.nc + column * mr
        rows, columns = [(Extent(mr), Extent(nr))], [(Extent(nr), ONE)]
        return Matrix(self.scratch, start, Dimension.over(rows), Dimension.over(columns), {})

    def _run(self, tile: Tile) -> None:
        """Each size that a tile can have at the matrix's edge gets a loop of its own."""
        path, lanes = self.path, self.unit.lanes
        _, rows, columns = (size.static for size in self.group.sizes)
        heights = range(1, path.mr + 1) if rows is None else _tile_sizes(rows, path.mr)
        if path.form is Form.DOT:
            emit.specialize(tile.lhs.rows.length, heights, tile.dot_products)
            return
        full = path.nr // lanes
        # With a dynamic N the block is staged, and a tile may safely run past its edge.
        widths = [full] if columns is None else _tile_sizes(math.ceil(columns / lanes), full)
        used = tile.rhs.rows.length.ceildiv(lanes)

        def of_height(height: int) -> None:
            emit.specialize(
                used,
                widths,
                lambda width: tile.outer_products(
                    height, width, height == path.mr and width == full
                ),
            )

        emit.specialize(tile.lhs.rows.length, heights, of_height)


def _tile_sizes(extent: int, tile: int) -> list[int]:
    return sorted({min(extent, tile), extent % tile or tile})
