"""Convolves one tile directly, where Winograd's transforms gave a NaN or an infinity."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.analysis.cook_toom import TAPS
from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import Matrix, Run
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.common.points import Point
from tilewright.codegen.common.winograd_filters import recover_taps
from tilewright.codegen.cpu.taps import TapTable, Windows
from tilewright.mlir import emit, ir, ops, vector
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import shape_of
from tilewright.mlir.views import is_window


@dataclass(frozen=True)
class DirectTile:
    windows: Windows
    """The input of each tile."""
    filters: ir.Value
    """The filters in Winograd's form, packed as `[point, panel, channel, feature, 1]`."""
    side: int
    lanes: int

    @staticmethod
    def read(recomputes: ir.Operation, side: int, lanes: int) -> DirectTile:
        sources = {op.operands[0] for op in ops.walk(recomputes, "tensor.extract")}
        filters, windows = sorted(sources, key=lambda each: is_window(ops.producer(each)))
        return DirectTile(Windows.of(windows, [], [2, 3, 4], [0, 1, 5]), filters, side, lanes)

    def convolve(self, point: Point, tile: Index, scratch: Pointer, pixels: Matrix) -> None:
        """Overwrites `pixels`, which has a row of features for each of the tile's results."""
        table = TapTable(self.windows, point, scratch)
        table.fill(Index(0), Span(tile, Index(1)))
        _, panels, channels, width, _ = shape_of(self.filters)
        for feature in emit.loop(0, panels.factor * width.factor, self.lanes):
            run = Run(feature, self.lanes)
            for pixel in emit.loop(0, self.side**2):
                pixels.row(pixel).store(run, vectors.zeros(self.lanes, ir.F32Type.get()))
            for channel in emit.loop(0, channels.factor):
                self._add_channel(table, channel, self._taps(point, channel, run), run, pixels)

    @property
    def _span(self) -> int:
        return self.side + TAPS - 1

    def filters_at(self, bindings: Bindings, point: Index) -> Matrix:
        """The filters of one point of a tile, with a row for each feature."""
        points, panels, channels, width, _ = shape_of(self.filters)
        layout = Layout.panels(panels, channels, width.factor, points)
        return Matrix.of(bindings.buffer(self.filters), layout, point, bindings.size)

    def _taps(self, point: Point, channel: Index, features: Run) -> list[ir.Value]:
        def stored(p: int, q: int) -> ir.Value:
            matrix = self.filters_at(point.bindings, Index(p * self._span + q))
            return matrix.transposed.row(channel).load(features)

        return recover_taps(self.side, stored)

    def _add_channel(
        self, table: TapTable, channel: Index, taps: list[ir.Value], features: Run, pixels: Matrix
    ) -> None:
        # One loop over all the pixels is too long for LLVM to unroll, which keeps this code small.
        for pixel in emit.loop(0, self.side**2):
            corner, sums = pixel // self.side * self._span + pixel % self.side, pixels.row(pixel)
            total = sums.load(features)
            for at, tap in enumerate(taps):
                source = table.tap(corner + (at // TAPS * self._span + at % TAPS), 0)
                total = vector.fma(vectors.splat(source.scalar(channel), self.lanes), tap, total)
            sums.store(features, total)
