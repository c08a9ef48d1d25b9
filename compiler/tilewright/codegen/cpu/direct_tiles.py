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
from tilewright.patterns.views import is_window


def tile_windows(value: ir.Value, tile_axes: int) -> Windows:
    """Reads the input of each tile, given the number of axes that count the tiles.

    The channels come in parts, one for each group or each tap along a depth. The table of taps has
    all the points of one part before those of the next.
    """
    taps = value.type.rank - value.owner.operands[0].type.rank
    *parts, channels = range(taps + tile_axes, value.type.rank)
    rest = [*range(taps - 2), *parts, taps - 2, taps - 1, channels]
    return Windows.of(value, [], range(taps, taps + tile_axes), rest)


@dataclass(frozen=True)
class DirectTile:
    windows: Windows
    """The input of each tile."""
    filters: ir.Value
    """The filters in Winograd's form, packed as `[point and group, panel, channel, feature, 1]`."""
    side: int
    lanes: int

    @staticmethod
    def read(recomputes: ir.Operation, side: int, lanes: int, tile_axes: int) -> DirectTile:
        sources = {op.operands[0] for op in ops.walk(recomputes, "tensor.extract")}
        filters, windows = sorted(sources, key=lambda each: is_window(ops.producer(each)))
        return DirectTile(tile_windows(windows, tile_axes), filters, side, lanes)

    def convolve(self, point: Point, tile: Index, scratch: Pointer, pixels: Matrix) -> None:
        """Overwrites `pixels`, which has a row of features for each of the tile's results."""
        table = TapTable(self.windows, point, scratch)
        table.fill(Index(0), Span(tile, Index(1)))
        for group in emit.loop(0, self.groups):
            sums = pixels.corner(0, group * self.features)
            for feature in emit.loop(0, self.features, self.lanes):
                run = Run(feature, self.lanes)
                for pixel in emit.loop(0, self.side**2):
                    sums.row(pixel).store(run, vectors.zeros(self.lanes, ir.F32Type.get()))
                for k in emit.loop(0, self.depth):
                    taps = self._taps(point, group, k, run)
                    self._add_channel(table, group * self.depth + k, taps, run, sums)

    @property
    def groups(self) -> int:
        return self.filters.type.shape[0] // self._span**2

    @property
    def depth(self) -> int:
        """The number of input channels that each feature sums over."""
        return self.filters.type.shape[2]

    @property
    def features(self) -> int:
        """The number of features in one group."""
        return self.filters.type.shape[1] * self.filters.type.shape[3]

    @property
    def _span(self) -> int:
        return self.side + TAPS - 1

    def filters_at(self, bindings: Bindings, point: Index) -> Matrix:
        """Returns the filters of one point of a tile and one group, with a row for each feature."""
        points, panels, channels, width, _ = shape_of(self.filters)
        layout = Layout.panels(panels, channels, width.factor, points)
        return Matrix.of(bindings.buffer(self.filters), layout, point, bindings.size)

    def _taps(self, point: Point, group: Index, channel: Index, features: Run) -> list[ir.Value]:
        def stored(p: int, q: int) -> ir.Value:
            matrix = self.filters_at(point.bindings, group + (p * self._span + q) * self.groups)
            return matrix.transposed.row(channel).load(features)

        return recover_taps(self.side, stored)

    def _add_channel(
        self, table: TapTable, channel: Index, taps: list[ir.Value], features: Run, pixels: Matrix
    ) -> None:
        first, channel = channel // self.windows.run * self._span**2, channel % self.windows.run
        # One loop over all the pixels is too long for LLVM to unroll, which keeps this code small.
        for pixel in emit.loop(0, self.side**2):
            corner, sums = pixel // self.side * self._span + pixel % self.side, pixels.row(pixel)
            total = sums.load(features)
            for at, tap in enumerate(taps):
                source = table.tap(first + corner + (at // TAPS * self._span + at % TAPS), 0)
                total = vector.fma(vectors.splat(source.scalar(channel), self.lanes), tap, total)
            sums.store(features, total)
