"""Fetches a block that later tiles will read, a little in each round of this tile's loop.

Memory then delivers at an even pace while the multiply-adds run, instead of in a burst while
they wait.
"""

import math
from dataclasses import dataclass, replace

from tilewright.codegen.common.blocks import Block
from tilewright.codegen.common.matrix import L2, Matrix, Run
from tilewright.mlir.emit import Index
from tilewright.targets.table import CACHE_LINE

# The unit of a fixed-point fraction, which keeps division out of the loop.
_WHOLE = 1 << 16
# Rows that are a multiple of this many bytes apart fall into one or two sets of L1. Some CPUs
# prefetch into L1 whatever the hint, so we aim a few lines further on, to evict no line in use.
_CROWDED_STRIDE, _SKEW_LINES = 2048, 4


@dataclass(frozen=True)
class Lookahead:
    block: Block
    """The block to prefetch. It is as deep as the tile, and may lie past its matrix's end."""
    rows: int
    first: Index
    pace: Index
    """The fixed-point pace: step k of the tile fetches step `(first + k * pace) / _WHOLE`."""
    least_turns: int = 1
    """A lower bound on the tiles that share the work. More tiles need fewer prefetches each."""

    @staticmethod
    def shared(
        block: Block, rows: int, turn: Index, turns: Index, least_turns: int = 1
    ) -> "Lookahead | None":
        """Plans the share of one of `turns` tiles. Returns None if addresses need a division."""
        dimensions = block.matrix.rows, block.matrix.columns
        if any(len(each.axes) > 1 and not each.is_tiled for each in dimensions):
            return None
        pace = Index(_WHOLE).ceildiv(turns)
        return Lookahead(block, rows, turn * block.depth.length * pace, pace, least_turns)

    def within(self, first: Index, rows: int) -> "Lookahead":
        """Narrows the prefetch to some of the block's rows, for a tile that runs in parts."""
        return replace(self, block=self.block.part(first, Index(rows)), rows=rows)

    def fetch(self, k: Index, steps: int) -> None:
        """Emits the prefetches for the round of the tile's loop that runs `steps` from `k`."""
        block, matrix, line = self.block, self.block.matrix, self.block.matrix.line
        at = block.depth.start + (self.first + k * self.pace) // _WHOLE
        if matrix.columns.is_contiguous(line):
            # A row's cache line lasts several rounds, so each round takes only some rows.
            share = math.ceil(self.rows * steps / line)
            first = block.rows.start + k % line // steps * share
            stride = matrix.rows.axes[-1][1].factor * CACHE_LINE // line
            skew = 0 if stride % _CROWDED_STRIDE else _SKEW_LINES
            for skip in range(share):
                matrix.row(first, skip).prefetch(Run(at, 1), skew, L2)
            return
        width = matrix.rows.axes[-1][0].factor if matrix.rows.is_tiled else line
        for step in range(0, math.ceil(steps / self.least_turns), max(1, line // width)):
            for skip in range(0, self.rows, width):
                run = Run(block.rows.start, 1, skip=skip)
                matrix.transposed.row(at, step).prefetch(run, level=L2)


@dataclass(frozen=True)
class SecondHalf:
    """A prefetch of the second half of the tile's own steps of K, at half its loop's pace."""

    block: Block

    def fetch(self, k: Index, steps: int) -> None:
        depth = self.block.depth
        for step in range(math.ceil(steps / 2)):
            fetch_row(self.block.matrix.transposed, depth.start + (depth.length + k) // 2 + step)


def fetch_row(matrix: Matrix, index: Index) -> None:
    """Prefetches a whole row, whose length must be static, into L2."""
    row = matrix.row(index)
    for column in range(0, matrix.columns.extent.factor, matrix.line):
        row.prefetch(Run(Index(column), 1), level=L2)
