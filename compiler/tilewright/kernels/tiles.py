"""The register tile: the innermost loop over K, in its two forms.

Instructions are emitted in the order in which they should run, which keeps the live values within
the registers; `link` turns off the LLVM pass that would reorder them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.kernels import vectors
from tilewright.kernels.blocks import Block
from tilewright.kernels.lookahead import Lookahead
from tilewright.kernels.matrix import Matrix, Row, Run
from tilewright.mlir import arith, emit, ir, vector
from tilewright.mlir.emit import Index
from tilewright.targets import VectorUnit

# Steps in a round of the outer-product loop. Two steps use up a cache line of 16-bit weights;
# four also hide the loop's own instructions, which is worth the code for a full tile,
# and costs little for one row.
_UNROLL_FULL, _UNROLL_EDGE = 4, 2
# How far ahead a tile fetches, in cache lines of each stream. All streams together have about
# as many lines under way as the latency of memory needs.
_PANEL_LINES_AHEAD, _ROW_LINES_AHEAD = 16, 8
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
    lookahead: Lookahead | None
    unit: VectorUnit

    def outer_products(self, height: int, width: int, is_full: bool) -> None:
        """`height` rows by `width` vectors."""
        lanes, lhs, rhs = self.unit.lanes, self.lhs, self.rhs
        rows = [lhs.matrix.row(lhs.rows.start, skip) for skip in range(height)]
        columns = [Run(rhs.rows.start, lanes, skip=j * lanes) for j in range(width)]
        places = [(i, Run(Index(j * lanes), lanes)) for i in range(height) for j in range(width)]
        unroll = _UNROLL_FULL if is_full or height == 1 else _UNROLL_EDGE

        def step(k: Index, sums: list[ir.Value], skip: int = 0) -> list[ir.Value]:
            reader = rhs.matrix.transposed.row(rhs.depth.start + k, skip)
            self._fetch_panels(k, skip, columns)
            loaded: list[ir.Value] = []
            updated: list[ir.Value] = []
            for row in rows:
                factor = vectors.splat(row.scalar(lhs.depth.start + k, skip), lanes)
                for j, run in enumerate(columns):
                    if j == len(loaded):  # at its first use, so that one row needs one register
                        loaded.append(reader.load_f32(run))
                    updated.append(vector.fma(factor, loaded[j], sums[len(updated)]))
            return updated

        def round_(k: Index, sums: list[ir.Value]) -> list[ir.Value]:
            if self.lookahead:
                self.lookahead.fetch(k, unroll)
            for skip in range(unroll):
                sums = step(k, sums, skip)
            return sums

        self._fetch_sums(places)
        depth = lhs.depth.length
        whole = self._whole_part(unroll)
        sums = emit.accumulate(0, whole, unroll, self._zeros(len(places)), round_)
        if whole is not depth:
            sums = emit.accumulate(whole, depth, 1, sums, step)
        self._commit(places, sums)

    def dot_products(self, height: int) -> None:
        """`height` rows by all the tile's columns, a few at a time."""
        # Registers hold the sums, a vector of each row, one of a column and a mask.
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
            run, remaining, updated = Run(rhs.depth.start + k, lanes, valid), iter(sums), []
            for column in columns:
                column.prefetch(run, _ROW_LINES_AHEAD)
                factor = column.load_f32(run)
                updated += [vector.fma(factor, each, next(remaining)) for each in loaded]
            return updated

        depth, whole = lhs.depth.length, self._whole_part(lanes)
        sums = emit.accumulate(0, whole, lanes, self._zeros(height * len(columns)), step)
        if whole is depth:
            return sums
        return emit.accumulate(whole, depth, lanes, sums, lambda k, s: step(k, s, depth - whole))

    def _whole_part(self, steps: int) -> Index:
        """The depth rounded down to `steps`: the same object, if it is known to be a multiple."""
        depth = self.lhs.depth.length
        return depth if self.depth_unit % steps == 0 else depth - depth % steps

    def _zeros(self, count: int) -> list[ir.Value]:
        return [vectors.zeros(self.unit.lanes, ir.F32Type.get())] * count

    def _fetch_panels(self, k: Index, skip: int, columns: Sequence[Run]) -> None:
        """One prefetch for each cache line that a step reads from panels."""
        matrix, depth = self.rhs.matrix.transposed, self.rhs.depth
        if matrix.columns.is_tiled:
            panel = matrix.columns.axes[-1][0].factor
            for run in columns:
                if (skip * panel + run.skip % panel) % matrix.line == 0:
                    matrix.row(depth.start + k, skip).prefetch(run, _PANEL_LINES_AHEAD)

    def _fetch_sums(self, places: Sequence[tuple[int, Run]]) -> None:
        """The earlier sums have left the cache by now, and the loop gives them time to return."""
        for _ in emit.when(emit.negate(self.is_first)):
            for row, run in places[:: self.sums.line // self.unit.lanes]:
                self.sums.row(row).prefetch(run)

    def _commit(self, places: Sequence[tuple[int, Run]], values: Sequence[ir.Value]) -> None:
        def store(add: bool) -> None:
            for (row, run), value in zip(places, values, strict=True):
                writer = self.sums.row(row)
                writer.store(run, arith.addf(value, writer.load(run)) if add else value)

        emit.branch(self.is_first, lambda: store(add=False), lambda: store(add=True))
