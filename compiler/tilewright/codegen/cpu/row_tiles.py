"""Divides a job's rows into tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.codegen.common.blocks import Span
from tilewright.codegen.cpu.tiles import tile_sizes
from tilewright.mlir import emit
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_heuristics import CHAINS
from tilewright.schedule.cpu_variants import Access, CpuVariant, Outer, PackedOnce


@dataclass(frozen=True)
class RowTiles:
    """A last tile that is too low to keep the multiply-adds busy borrows from the one before."""

    path: CpuVariant
    lanes: int
    all_rows: int | None
    """Of the matrix, if static. Only its last job can have a low tile."""
    is_packed: bool
    """Whether the rows are stored in panels."""

    def visit(self, rows: Index) -> Iterator[tuple[Index, Span]]:
        """Each tile's number and rows."""
        mr = self.path.mr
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
        mr, rows, lent = self.path.mr, self.all_rows, self._known_loan
        if not rows and isinstance(self.path, PackedOnce):
            # Such a tile may run past the last row, so a few heights serve every count.
            return sorted({math.ceil(mr * thirds / 3) for thirds in (1, 2, 3)})
        changed = [mr - lent, rows % mr + lent] if rows and lent else []
        return sorted({*tile_sizes(rows, mr), *changed})

    @property
    def least_count(self) -> int:
        """Of a job's tiles, unless many workers share few rows. Less is then fetched ahead."""
        return math.ceil(min(self.all_rows or 1, self.path.mc) / self.path.mr / 2)

    @property
    def _known_loan(self) -> int:
        return self._lent(Index(self.all_rows or 0)).static or 0

    @property
    def _least(self) -> int:
        return math.ceil(CHAINS * self.lanes / self.path.nr)

    @property
    def _most_lent(self) -> int:
        """A tile cannot start inside a panel, in which staged rows may lie too."""
        path = self.path
        in_panels = self.is_packed or path.lhs is Access.PACKED_PER_BLOCK
        return max(0, path.mr - self._least) if path.form == Outer.form and not in_panels else 0

    def _lent(self, rows: Index) -> Index:
        mr, least = self.path.mr, Index(self._least)
        lacking = (least - (rows % mr).min(least)).min(self._most_lent)
        return emit.select(Index(mr) < rows, emit.select((rows % mr).equals(0), 0, lacking), 0)
