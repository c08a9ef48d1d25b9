"""The register tile on a matrix unit, whose registers each hold 16 by 16 words, as AMX tiles do.

for each 32 by 32 of the tile, whose accumulators are four registers:
    for each 16 words of K: load two registers of each operand, and multiply each pair

A panel of weights, as it is stored, is a column of such registers. The rows must be padded with
zeros to whole registers along K. Rows past the last are multiplied too, and their results ignored.
"""

from dataclasses import dataclass
from functools import partial
from itertools import product
from types import ModuleType

from tilewright.codegen.common.blocks import Block
from tilewright.codegen.cpu import amx
from tilewright.codegen.cpu.lookahead import Lookahead
from tilewright.codegen.cpu.tiles import Tile
from tilewright.mlir import emit
from tilewright.mlir.emit import Index
from tilewright.targets.microkernels import TILE_ROWS as SIDE
from tilewright.targets.microkernels import Microkernel

_LHS, _RHS = 4, 6  # the first of each operand's two registers
# For each `Microkernel.emitter`, a module with `prepare`, `zero`, `load`, `store` and `multiply`.
_INSTRUCTIONS = {"amx": amx}


def instructions_for(row: Microkernel | None) -> ModuleType:
    assert row is not None
    return _INSTRUCTIONS[row.emitter]


@dataclass(frozen=True)
class MatrixTile:
    tile: Tile
    remainder: Block | None = None
    """A padded copy of the right-hand side's last 16 steps, if K ends inside them."""
    streams_rows: bool = False
    """Whether the right-hand side is what stays in L1 from tile to tile, and not the left."""

    def run(self, heights: list[int], widths: list[int]) -> None:
        """Emits the tile for each size that it can have: `heights` in rows, `widths` in vectors."""
        rows, columns = self.tile.lhs.rows.length, self.tile.rhs.rows.length

        def of_height(height: int) -> None:
            for column, used in emit.blocks(columns, 2 * SIDE):
                emit.specialize(used.ceildiv(SIDE), widths, partial(self._multiply, column, height))

        emit.specialize(rows.ceildiv(SIDE), sorted({-(-x // SIDE) for x in heights}), of_height)

    def _multiply(self, column: Index, height: int, width: int) -> None:
        tile, depth = self.tile, self.tile.lhs.depth.length
        unit = instructions_for(tile.in_words)
        corners = {
            2 * i + j: tile.acc.corner(i * SIDE, column + j * SIDE)
            for i, j in product(range(height), range(width))
        }
        whole = depth if tile.depth_unit % SIDE == 0 else depth - depth % SIDE
        is_ragged = whole is not depth and whole < depth
        for _ in emit.when(tile.is_first):
            for register in corners:
                unit.zero(register)
        for _ in emit.when(emit.negate(tile.is_first)):
            for register, corner in corners.items():
                unit.load(register, corner)
        for k in emit.loop(0, whole, SIDE):
            self._step(height, width, k, tile.rhs.part(column, Index(SIDE)), k)
            if isinstance(tile.lookahead, Lookahead):
                tile.lookahead.within(column, 2 * SIDE).fetch(k, SIDE)
        for _ in emit.when(is_ragged):
            last, k = (self.remainder, Index(0)) if self.remainder else (tile.rhs, whole)
            self._step(height, width, whole, last.part(column, Index(SIDE)), k)
        for register, corner in corners.items():
            unit.store(register, corner)

    def _step(self, height: int, width: int, k: Index, rhs: Block, rhs_k: Index) -> None:
        """Multiplies 16 words of K. Registers are not renamed, so each is loaded late."""
        lhs, row, unit = self.tile.lhs, self.tile.in_words, instructions_for(self.tile.in_words)
        assert row is not None and row.intrinsic is not None
        for i in range(height):
            corner = lhs.matrix.corner(lhs.rows.start + i * SIDE, lhs.depth.start + k)
            unit.load(_LHS + i, corner, self.streams_rows)
            for j in range(width):
                if i == 0:
                    corner = rhs.matrix.corner(rhs.rows.start + j * SIDE, rhs.depth.start + rhs_k)
                    unit.load(_RHS + j, corner.transposed, not self.streams_rows)
                unit.multiply(row.intrinsic, 2 * i + j, _LHS + i, _RHS + j)
