"""Packs and widens one block of an operand into the worker's scratch.

This is where a dispatch's `linalg.pack` happens: a cache-sized block at a time, and never for the
whole tensor.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.codegen.common import narrowing, vectors
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import Matrix, Row, Run, runs
from tilewright.codegen.cpu.taps import POSITIONS, TapTable
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import ONE, Extent
from tilewright.mlir.scalars import Scalar, integer
from tilewright.patterns.views import Dimension
from tilewright.schedule.padded_images import PaddedImage
from tilewright.schedule.schedules import PANEL
from tilewright.targets import VectorUnit
from tilewright.weights.integer_formats import GROUP, IntegerFormat

# Prefetch distances that keep a few dozen cache lines under way: in steps along one packed panel,
# in rows of a block, and in lines of each of the rows that are transposed together.
_PANEL_STEPS_AHEAD, _ROWS_AHEAD, _LINES_AHEAD = 64, 4, 4
# The most moves for one window that are emitted with no loop around them.
_MOST_UNROLLED = 48


@dataclass(frozen=True)
class PackingBuffer:
    """A part of the scratch for `rows` by `depth` elements, from `base`."""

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
        """The buffer as a matrix whose rows are contiguous along K."""
        return Matrix.dense(self.scratch, self.base, self.rows, _row_stride(self.depth))

    def as_rows(self, block: Block) -> Block:
        """Copies the block so that each row is contiguous along K."""
        packed, source, depth = self.matrix, block.matrix, block.depth
        for row in emit.loop(0, block.rows.length):
            reader, writer = source.row(block.rows.start + row), packed.row(row)
            for run in runs(depth.start, depth.length, self.lanes, source.is_ragged(self.lanes)):
                writer.store(Run(run.start - depth.start, self.lanes), _load(reader, run, packed))
        return _from_origin(packed, block)

    def as_windows(self, block: Block, table: TapTable, batch: Index, run: int) -> Block:
        """Copies windows as `as_rows` copies rows. Each tap has `run` contiguous words."""
        packed, depth, word = self.matrix, block.depth, self.scratch.type.element_type
        moves = _moves(run, self.lanes)
        for first, count in emit.blocks(block.rows.length, POSITIONS):
            table.fill(batch, block.rows.part(first, count))
            for position in emit.loop(0, count):
                writer = packed.row(first + position)
                if run % self.lanes:
                    last = Run(depth.length - depth.length % self.lanes, self.lanes)
                    writer.store(last, vectors.zeros(self.lanes, word))
                for k in _unrolled(depth.length, run, _MOST_UNROLLED // len(moves)):
                    tap = table.tap(depth.start // run + k // run, position, word)
                    for start, width in moves:
                        writer.store(Run(k, width, skip=start), tap.plus(start).load(width))
        return _from_origin(packed, block)

    def as_image(self, block: Block, table: TapTable, batch: Index, image: PaddedImage) -> Block:
        """Copies each pixel once that the block's windows cover. The buffer is one pixel deep."""
        rows, depth = block.rows, Span(Index(0), Index(self.depth))
        pixels = Block(block.matrix, Span(rows.start, rows.length + image.reach), depth)
        packed = self.as_windows(pixels, table, batch, self.depth).matrix
        taps = [(Extent(n), Extent(apart * _row_stride(self.depth))) for n, apart in image.taps]
        columns = Dimension((*taps, (Extent(self.depth), ONE)))
        return _from_origin(replace(packed, columns=columns), block)

    def as_panels(self, block: Block, width: int) -> Block:
        """Copies the block so that the `width` rows of a tile are neighbours at each step of K."""
        packed, source = self._panels(width), block.matrix
        if block.quantized:
            _decode(block, *block.quantized, packed, self.lanes)
        elif width % self.lanes:
            _copy(block, packed, width)
        elif source.columns.is_contiguous(self.lanes) and not source.rows.is_tiled:
            _transpose(block, packed, self.lanes)
        else:
            _copy(block, packed, self.lanes)
        return _from_origin(packed, block)

    def as_pairs(self, block: Block, width: int, unit: VectorUnit) -> Block:
        """Packs panels as `as_panels` does, but rounds to bf16, with two steps of K in a word.

        The result's depth counts those words. Zeros follow it up to a multiple of `PANEL`.
        """
        packed = self._panels(width)
        is_along_k = block.matrix.columns.is_contiguous(self.lanes)
        (_transpose_pairs if is_along_k else _interleave_pairs)(block, packed, unit)
        return _from_origin(
            packed, replace(block, depth=Span(Index(0), block.depth.length.ceildiv(2)))
        )

    def clear_edge(self, rows: Index, depth: Index, width: int) -> None:
        """Zeros the unwritten vectors of the last panel, for a tile that runs past the last row.

        Their results are dropped, but stale bits may be subnormal numbers, which are slow.
        """
        steps = self._panels(width).transposed
        zeros = vectors.zeros(self.lanes, self.matrix.element)
        written, end = (rows.ceildiv(each) * each for each in (self.lanes, width))
        for row in emit.loop(written, end, self.lanes):
            for k in emit.loop(0, depth):
                steps.row(k).store(Run(row, self.lanes), zeros)

    def as_remainder(self, block: Block, is_needed: emit.Condition) -> Block:
        """Copies the panels' steps after the last multiple of this buffer's depth, and pads them.

        The copy has zeros where, in place, those steps are followed by the next panel or by the end
        of the buffer.
        """
        packed, source = self._panels(self.lanes), block.matrix.transposed
        steps, rows = block.depth.length % self.depth, block.rows
        for _ in emit.when(emit.both(is_needed, Index(0) < steps)):
            for row in emit.loop(0, rows.length, self.lanes):
                for k in emit.loop(0, steps):
                    reader = source.row(block.depth.end - steps + k)
                    values = _load(reader, Run(rows.start + row, self.lanes), packed)
                    packed.transposed.row(k).store(Run(row, self.lanes), values)
                for k in emit.loop(steps, self.depth):
                    zeros = vectors.zeros(self.lanes, packed.element)
                    packed.transposed.row(k).store(Run(row, self.lanes), zeros)
        return _from_origin(packed, block)

    def _panels(self, width: int) -> Matrix:
        layout = Layout.panels(Extent(self.rows // width), Extent(self.depth), width)
        return Matrix(self.scratch, self.base, layout.rows, layout.columns)


def _load(reader: Row, run: Run, packed: Matrix) -> ir.Value:
    """Loads elements in the type that the scratch has. A pair of bf16 is stored as one f32."""
    values = reader.load(run)
    if isinstance(values.type.element_type, ir.IntegerType):
        return vectors.recast(values, packed.element)
    return values if values.type.element_type == packed.element else vectors.to_f32(values)


def _unrolled(stop: Index, step: int, most: int) -> Iterator[Index]:
    is_short = stop.static is not None and stop.static <= most * step
    return map(Index, range(0, stop.static or 0, step)) if is_short else emit.loop(0, stop, step)


def _moves(length: int, lanes: int) -> list[tuple[int, int]]:
    """Returns the starts and widths of the fewest moves, which may overlap, that cover a length."""
    width = min(lanes, 1 << length.bit_length() - 1)
    return [(min(start, length - width), width) for start in range(0, length, width)]


def _row_stride(depth: int) -> int:
    """Pads a row to an odd number of cache lines, so that rows fall into different cache sets."""
    return (-(-depth // PANEL) | 1) * PANEL


def _from_origin(packed: Matrix, block: Block) -> Block:
    return Block(packed, Span(Index(0), block.rows.length), Span(Index(0), block.depth.length))


def _copy(block: Block, packed: Matrix, width: int) -> None:
    """Moves vectors that run across the rows, in the order in which the source holds them."""
    source, target, rows = block.matrix.transposed, packed.transposed, block.rows
    ahead = _PANEL_STEPS_AHEAD if source.columns.is_tiled else _ROWS_AHEAD

    def move(step: Index, run: Run) -> None:
        k = block.depth.start + step
        source.row(k + ahead).prefetch(run)
        values = _load(source.row(k), run, packed)
        target.row(step).store(Run(run.start - rows.start, width), values)

    if source.columns.is_tiled:
        for row in emit.loop(0, rows.length, width):
            for step in emit.loop(0, block.depth.length):
                move(step, Run(rows.start + row, width))
        return
    for step in emit.loop(0, block.depth.length):
        for run in runs(rows.start, rows.length, width, source.is_ragged(width)):
            move(step, run)


def _decode(block: Block, form: IntegerFormat, scales: Matrix, packed: Matrix, lanes: int) -> None:
    for row in emit.loop(0, block.rows.length, lanes):
        run = Run(block.rows.start + row, lanes)
        for step in emit.loop(0, block.depth.length):
            k = block.depth.start + step
            reader = block.matrix.transposed.row(k // form.per_word)
            reader.prefetch(run, _PANEL_STEPS_AHEAD // form.per_word)
            words, scale = reader.load(run), scales.transposed.row(k // GROUP).load_f32(run)
            shift = Scalar.of_index(k % form.per_word * form.bits).to(integer(32))
            own = arith.shrui(words, vectors.splat(shift.value, lanes))
            own = arith.andi(own, vectors.constant(2 * form.zero - 1, own))
            weights = arith.sitofp(scale.type, arith.subi(own, vectors.constant(form.zero, own)))
            packed.transposed.row(step).store(Run(row, lanes), arith.mulf(weights, scale))


def _interleave_pairs(block: Block, packed: Matrix, unit: VectorUnit) -> None:
    source, rows, depth, lanes = block.matrix.transposed, block.rows, block.depth, unit.lanes

    def move(step: Index, count: int) -> None:
        """Packs one word of each row. `count` of the word's two steps of K exist."""
        readers = [source.row(depth.start + step * 2 + skip) for skip in range(count)]
        for run in runs(rows.start, rows.length, lanes, source.is_ragged(lanes)):
            for skip in range(count):
                source.row(depth.start + step * 2 + (_ROWS_AHEAD + skip)).prefetch(run)
            halves = [reader.load(run) for reader in readers]
            halves += [vectors.zeros(lanes, source.element)] * (2 - count)
            words = narrowing.to_pairs(vector.interleave(*halves), unit)
            packed.transposed.row(step).store(Run(run.start - rows.start, lanes), words)

    whole, used = depth.length // 2, depth.length.ceildiv(2)
    padded = used.ceildiv(PANEL) * PANEL
    for count, first, end in ((2, Index(0), whole), (1, whole, used), (0, used, padded)):
        for step in emit.loop(first, end):
            move(step, count)


def _transpose_pairs(block: Block, packed: Matrix, unit: VectorUnit) -> None:
    depth, lanes = block.depth, unit.lanes
    for row in emit.loop(0, block.rows.length, lanes):
        readers = block.readers(row, lanes)
        for k in emit.loop(0, depth.length.ceildiv(2 * PANEL) * (2 * PANEL), 2 * lanes):
            is_whole = (depth.length.static or 1) % (2 * PANEL) == 0
            run = Run(depth.start + k, 2 * lanes, None if is_whole else depth.length.max(k) - k)
            transposed = vectors.transpose([narrowing.to_pairs(x.load(run), unit) for x in readers])
            for skip, words in enumerate(transposed):
                packed.transposed.row(k // 2, skip).store(Run(row, lanes), words)


def _transpose(block: Block, packed: Matrix, lanes: int) -> None:
    """Loads square blocks whose rows run along K, and transposes them in registers."""
    source, target, depth = block.matrix, packed.transposed, block.depth
    for row in emit.loop(0, block.rows.length, lanes):
        readers = block.readers(row, lanes)
        for run in runs(depth.start, depth.length, lanes, source.is_ragged(lanes)):
            for reader in readers:
                reader.prefetch(run, _LINES_AHEAD)
            transposed = vectors.transpose([_load(reader, run, packed) for reader in readers])
            for skip, values in enumerate(transposed):
                target.row(run.start - depth.start, skip).store(Run(row, lanes), values)
