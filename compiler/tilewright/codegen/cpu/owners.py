"""Shares a scatter that accumulates among threads, by giving each a range of the target's rows.

Every workgroup reads all the indices, and does the updates of its own rows in their order. So the
sums are the same at any thread count, and need no atomics.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.codegen.common import vectors
from tilewright.codegen.common.bindings import allocate_scratch
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.points import Point
from tilewright.loops.coordinates import Loop
from tilewright.loops.expressions import Node
from tilewright.mlir import emit, ir, memref
from tilewright.mlir.emit import Index
from tilewright.mlir.scalars import integer

# The indices are filtered this many at a time, so that their list stays in L1.
_BLOCK = 1024


@dataclass(frozen=True)
class Owner:
    loop: Loop
    """The loop over the indices."""
    row: Node
    """The row of the target that an index names."""
    rows: Span
    """The rows of the target that this workgroup owns."""
    listed: tuple[ir.Value, Index]

    @staticmethod
    def scratch() -> tuple[ir.Value, Index]:
        return allocate_scratch(_BLOCK, integer(32))

    def positions(self, point: Point, ahead: int) -> Iterator[tuple[Index, Index]]:
        """Loops over the indices of this workgroup's rows, each with the one `ahead` later.

        They are listed first without a branch, which random indices would mispredict.
        """
        buffer, first = self.listed

        def note(at: Index, counts: list[ir.Value]) -> list[ir.Value]:
            row = vectors.as_index(point.at(self.loop, at).value(self.row))
            memref.store(vectors.as_words(at.value), buffer, [(first + Index(counts[0])).value])
            is_own = row - self.rows.start < self.rows.length
            return [(Index(counts[0]) + emit.select(is_own, 1, 0)).value]

        def listed(number: Index) -> Index:
            return vectors.as_index(memref.load(buffer, [(first + number).value]))

        for start, length in emit.blocks(point.length(self.loop), _BLOCK):
            (count,) = emit.accumulate(start, start + length, 1, [Index(0).value], note)
            for number in emit.loop(0, Index(count)):
                yield listed(number), listed((number + ahead).min(Index(count) - 1))
