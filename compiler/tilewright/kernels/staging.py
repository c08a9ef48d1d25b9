"""Packs and widens one block of an operand into the worker's scratch.

This is where a dispatch's `linalg.pack` happens: a cache-sized block at a time, and never for the
whole tensor.
"""

from dataclasses import dataclass

from tilewright.kernels import vectors
from tilewright.kernels.blocks import Block, Span
from tilewright.kernels.layouts import Layout
from tilewright.kernels.matrix import Matrix, Run, runs
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.tiling.schedule import PANEL

# Prefetch distances that keep a few dozen cache lines under way: in steps along one packed panel,
# in rows of a block, and in lines of each of the rows that are transposed together.
_PANEL_STEPS_AHEAD, _ROWS_AHEAD, _LINES_AHEAD = 64, 4, 4


@dataclass(frozen=True)
class StagingArea:
    """Room for `rows` by `depth` elements, at `base` in the scratch."""

    scratch: ir.Value
    base: Index
    rows: int
    depth: int
    lanes: int

    @staticmethod
    def size(rows: int, depth: int) -> int:
        return rows * _row_stride(depth)

    @property
    def matrix(self) -> Matrix:
        """Its rows are contiguous along K."""
        return Matrix.dense(self.scratch, self.base, self.rows, _row_stride(self.depth))

    def as_rows(self, block: Block) -> Block:
        """Copies the block so that each row is contiguous along K."""
        staged, source, depth = self.matrix, block.matrix, block.depth
        for row in emit.loop(0, block.rows.length):
            reader, writer = source.row(block.rows.start + row), staged.row(row)
            for run in runs(depth.start, depth.length, self.lanes, source.is_ragged(self.lanes)):
                writer.store(Run(run.start - depth.start, self.lanes), reader.load_f32(run))
        return _from_origin(staged, block)

    def as_panels(self, block: Block, width: int) -> Block:
        """Copies the block so that the `width` rows of a tile are neighbours at each step of K."""
        layout = Layout.panels(Extent(self.rows // width), Extent(self.depth), width)
        staged = Matrix(self.scratch, self.base, layout.rows, layout.columns)
        source = block.matrix
        if width % self.lanes:
            _copy(block, staged, width)
        elif source.columns.is_contiguous(self.lanes) and not source.rows.is_tiled:
            _transpose(block, staged, self.lanes)
        else:
            _copy(block, staged, self.lanes)
        return _from_origin(staged, block)


def _row_stride(depth: int) -> int:
    """An odd number of cache lines, so that rows fall into different sets of the cache."""
    return (depth // PANEL | 1) * PANEL


def _from_origin(staged: Matrix, block: Block) -> Block:
    return Block(staged, Span(Index(0), block.rows.length), Span(Index(0), block.depth.length))


def _copy(block: Block, staged: Matrix, width: int) -> None:
    """Moves vectors that run across the rows, in the order in which the source holds them."""
    source, target, rows = block.matrix.transposed, staged.transposed, block.rows
    ahead = _PANEL_STEPS_AHEAD if source.columns.is_tiled else _ROWS_AHEAD

    def move(step: Index, run: Run) -> None:
        k = block.depth.start + step
        source.row(k + ahead).prefetch(run)
        values = source.row(k).load_f32(run)
        target.row(step).store(Run(run.start - rows.start, width), values)

    if source.columns.is_tiled:
        for row in emit.loop(0, rows.length, width):
            for step in emit.loop(0, block.depth.length):
                move(step, Run(rows.start + row, width))
        return
    for step in emit.loop(0, block.depth.length):
        for run in runs(rows.start, rows.length, width, source.is_ragged(width)):
            move(step, run)


def _transpose(block: Block, staged: Matrix, lanes: int) -> None:
    """Loads squares along K and turns them in registers."""
    source, target, depth = block.matrix, staged.transposed, block.depth
    for row in emit.loop(0, block.rows.length, lanes):
        readers = block.readers(row, lanes)
        for run in runs(depth.start, depth.length, lanes, source.is_ragged(lanes)):
            for reader in readers:
                reader.prefetch(run, _LINES_AHEAD)
            square = vectors.transpose([reader.load_f32(run) for reader in readers])
            for skip, values in enumerate(square):
                target.row(run.start - depth.start, skip).store(Run(row, lanes), values)
