"""The register tile: the innermost loop over K, in its two forms."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.kernels import vectors
from tilewright.kernels.blocks import Block
from tilewright.kernels.matrix import Matrix, Row, Run
from tilewright.kernels.prefetch import Lookahead, line_elements, prefetch
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.targets import VectorUnit

UNROLL = 4
"""Steps in a round of the outer-product loop, which share its branch and its prefetches."""

# How far ahead a tile fetches operands that only it reads, in cache lines of each stream.
_STREAM_LINES = 16
# More columns than this in a dot tile would be more streams than a core keeps in flight.
_MAX_DOT_COLUMNS = 8


@dataclass(frozen=True)
class Tile:
    """One tile's operands for one block of K, and the place of its sums in the scratch."""

    lhs: Block
    rhs: Block
    sums: Matrix
    is_first: emit.Condition
    """Whether this block of K starts the sums, as opposed to adding to them."""
    depth_unit: int
    """A known divisor of the block's depth."""
    unit: VectorUnit

    def outer_products(
        self, height: int, width: int, lookaheads: Sequence[Lookahead], streams: bool
    ) -> None:
        """`height` rows by `width` vectors. With `streams`, it prefetches its own panels."""
        lanes, lhs, rhs = self.unit.lanes, self.lhs, self.rhs
        rows = [lhs.matrix.row(lhs.rows.start, skip) for skip in range(height)]
        columns = [Run(rhs.rows.start, lanes, skip=j * lanes) for j in range(width)]
        by_step = rhs.matrix.transposed

        def step(k: Index, sums: list[ir.Value], skip: int = 0) -> list[ir.Value]:
            reader = by_step.row(rhs.depth.start + k, skip)
            loaded = [reader.load_f32(run) for run in columns]
            remaining, updated = iter(sums), []
            for row in rows:
                factor = vectors.splat(row.scalar(lhs.depth.start + k, skip), lanes)
                updated += [vector.fma(factor, each, next(remaining)) for each in loaded]
            return updated

        def round_(k: Index, sums: list[ir.Value]) -> list[ir.Value]:
            for lookahead in lookaheads:
                lookahead.after(k).fetch()
            if streams:
                _fetch_panels(by_step.row(rhs.depth.start + k), columns)
            for skip in range(UNROLL):
                sums = step(k, sums, skip)
            return sums

        depth = lhs.depth.length
        whole = depth if self.depth_unit % UNROLL == 0 else depth - depth % UNROLL
        sums = emit.accumulate(0, whole, UNROLL, self._zeros(height * width), round_)
        if whole is not depth:
            sums = emit.accumulate(whole, depth, 1, sums, step)
        places = [(i, Run(Index(j * lanes), lanes)) for i in range(height) for j in range(width)]
        self._commit(places, sums)

    def dot_products(self, height: int) -> None:
        """`height` rows by all the tile's columns, a few at a time."""
        room = min(self.unit.lanes, _MAX_DOT_COLUMNS, (self.unit.registers - 2) // height - 1)
        width = 1 << (room.bit_length() - 1)
        for column in emit.loop(0, self.rhs.rows.length, width):
            sums = self._dots(height, self.rhs.readers(column, width))
            totals = [vectors.sum_each(sums[row::height]) for row in range(height)]
            self._commit([(row, Run(column, width)) for row in range(height)], totals)

    def _dots(self, height: int, columns: list[Row]) -> list[ir.Value]:
        lanes, lhs, rhs = self.unit.lanes, self.lhs, self.rhs
        rows = [lhs.matrix.row(lhs.rows.start, skip) for skip in range(height)]

        def step(k: Index, sums: list[ir.Value], valid: Index | None = None) -> list[ir.Value]:
            loaded = [row.load_f32(Run(lhs.depth.start + k, lanes, valid)) for row in rows]
            remaining, updated = iter(sums), []
            for column in columns:
                factor = column.load_f32(Run(rhs.depth.start + k, lanes, valid))
                updated += [vector.fma(factor, each, next(remaining)) for each in loaded]
            return updated

        depth = lhs.depth.length
        whole = depth if self.depth_unit % lanes == 0 else depth - depth % lanes
        sums = emit.accumulate(0, whole, lanes, self._zeros(height * len(columns)), step)
        if whole is not depth:
            sums = emit.accumulate(
                whole, depth, lanes, sums, lambda k, s: step(k, s, depth - whole)
            )
        return sums

    def _zeros(self, count: int) -> list[ir.Value]:
        return [vectors.zeros(self.unit.lanes, ir.F32Type.get())] * count

    def _commit(self, places: Sequence[tuple[int, Run]], values: Sequence[ir.Value]) -> None:
        """Earlier sums join after the loop, so that it never waits for them to arrive."""

        def store(add: bool) -> None:
            for (row, run), value in zip(places, values, strict=True):
                writer = self.sums.row(row)
                writer.store(run, arith.addf(value, writer.load(run)) if add else value)

        emit.branch(self.is_first, lambda: store(add=False), lambda: store(add=True))


def _fetch_panels(reader: Row, columns: Sequence[Run]) -> None:
    buffer = reader.matrix.buffer
    panel, line = reader.matrix.columns.axes[-1][0].factor, line_elements(buffer)
    for run in (each for each in columns if each.skip % panel == 0):
        for extra in range(0, UNROLL * panel, line):
            prefetch(buffer, reader.address(run.start, run.skip) + (_STREAM_LINES * line + extra))
