"""A tensor as a batch of matrices, in terms of sizes that may be known only at run time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.mlir.extents import ONE, Extent
from tilewright.patterns.views import Dimension, Strides


@dataclass(frozen=True)
class Layout:
    batch: Dimension
    rows: Dimension
    columns: Dimension
    offsets: tuple[Extent, ...] = ()

    @staticmethod
    def strided(strides: Strides, groups: Sequence[Sequence[int]]) -> Layout:
        """Groups a tensor's axes: those of the batch, if any, of the rows and of the columns."""
        batch, rows, columns = map(strides.along, [[], *groups][-3:])
        return Layout(batch, rows, columns, strides.offsets)

    @staticmethod
    def panels(count: Extent, depth: Extent, width: int, batch: Extent = ONE) -> Layout:
        """Describes packed panels `[batch, count, depth, width]`; count and width are the rows."""
        panel = depth * Extent(width)
        return Layout(
            Dimension.over([(batch, count * panel)]),
            Dimension(((count, panel), (Extent(width), ONE)), is_tiled=True),
            Dimension(((depth, Extent(width)),)),
        )

    def in_words(self, together: int) -> Layout:
        """Describes the same memory with `together` neighbouring columns as one element."""

        def part(extent: Extent) -> Extent:
            return Extent(extent.factor // together, extent.symbols)

        def divided(axes: Sequence[tuple[Extent, Extent]]) -> tuple[tuple[Extent, Extent], ...]:
            return tuple((size, part(stride)) for size, stride in axes)

        *outer, (size, _) = self.columns.axes
        return Layout(
            Dimension(divided(self.batch.axes)),
            Dimension(divided(self.rows.axes)),
            Dimension((*divided(outer), (part(size), ONE))),
            tuple(map(part, self.offsets)),
        )
