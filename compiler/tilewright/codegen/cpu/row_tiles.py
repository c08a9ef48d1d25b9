"""Divides a workgroup's rows into tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.codegen.common.blocks import Span
from tilewright.codegen.cpu.tiles import tile_sizes
from tilewright.mlir import emit
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant, Outer, PackedOnce
from tilewright.schedule.traits import CHAINS


@dataclass(frozen=True)
class RowTiles:
    """A workgroup's tiles of rows. The last two are evened out if the last would be too low.

    A tile needs `CHAINS` independent accumulators to keep the multiply-add units busy. If the rows
    that are left over give fewer, the tile before gives up some of its rows. With
    MR = 8 and three vectors of columns, 17 rows become tiles of 8, 6 and 3.
    """

    variant: CpuVariant
    lanes: int
    all_rows: int | None
    """The size M, if it is static. Only the last workgroup can have a tile that is not full."""
    is_packed: bool
    """Whether the rows are stored in panels."""

    def visit(self, rows: Index) -> Iterator[tuple[Index, Span]]:
        """Loops over the tiles, and yields each one's number and rows."""
        mr = self.variant.mr
        if self._most_lent == 0 or (self.all_rows is not None and not self._known_loan):
            for start, height in emit.blocks(rows, mr):
                yield start // mr, Span(start, height)
            return
        border, lent = rows - rows % mr, self._lent(rows)

        def moved(edge: Index) -> Index:
            return emit.select(edge.equals(border), edge - lent, edge.min(rows))

        for start in emit.loop(0, rows, mr):
            first = moved(start)
            yield start // mr, Span(first, moved(start + mr) - first)

    @property
    def heights(self) -> list[int]:
        mr, rows, lent = self.variant.mr, self.all_rows, self._known_loan
        if not rows and isinstance(self.variant, PackedOnce):
            # Such a tile may run past the last row, so a few heights serve every count.
            return sorted({math.ceil(mr * thirds / 3) for thirds in (1, 2, 3)})
        changed = [mr - lent, rows % mr + lent] if rows and lent else []
        return sorted({*tile_sizes(rows, mr), *changed})

    @property
    def least_count(self) -> int:
        """The fewest tiles that a workgroup is likely to have, for `Lookahead.least_turns`."""
        count = math.ceil(min(self.all_rows or 1, self.variant.mc) / self.variant.mr)
        return math.ceil(count * self.variant.least_fill)

    @property
    def _known_loan(self) -> int:
        return self._lent(Index(self.all_rows or 0)).static or 0

    @property
    def _least(self) -> int:
        return math.ceil(CHAINS * self.lanes / self.variant.nr)

    @property
    def _most_lent(self) -> int:
        """The most rows that a full tile can pass to the last one. Packed panels can pass none."""
        variant = self.variant
        in_panels = self.is_packed or variant.lhs is Access.PACKED_PER_BLOCK
        return (
            max(0, variant.mr - self._least) if variant.form == Outer.form and not in_panels else 0
        )

    def _lent(self, rows: Index) -> Index:
        mr, least = self.variant.mr, Index(self._least)
        lacking = (least - (rows % mr).min(least)).min(self._most_lent)
        return emit.select(Index(mr) < rows, emit.select((rows % mr).equals(0), 0, lacking), 0)
