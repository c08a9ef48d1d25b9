"""Emits the register tiles of each kind of variant, for the loop nest and for attention."""

from dataclasses import dataclass, replace
from typing import ClassVar

from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.pointers import Pointer
from tilewright.codegen.cpu.integer_tiles import IntegerTile
from tilewright.codegen.cpu.matrix_tiles import MatrixTile, instructions_for
from tilewright.codegen.cpu.multipliers import Multiplier
from tilewright.codegen.cpu.tiles import Tile, tile_sizes
from tilewright.mlir import emit, ir
from tilewright.mlir.emit import Index
from tilewright.schedule.cpu_variants import Access, CpuVariant, Dot, OnMatrixUnit, PackedOnce
from tilewright.targets.microkernels import Microkernel


@dataclass(frozen=True)
class TileEmitter:
    """The emitter of outer products in vector registers. Other kinds override what differs."""

    variant: CpuVariant
    microkernel: Microkernel | None
    """The instruction, if an element of the operands is a word with several steps of K."""
    finishes_in_strips: ClassVar = False
    """Whether a tile is so high that its epilogue should run column by column."""

    def prepare(self, scratch: ir.Value, base: Index) -> None:
        """Sets the thread up before its first tile, and may overwrite a line of the scratch."""

    def run(self, tile: Tile, heights: list[int], vectors: int, remainder: Block | None) -> None:
        """Emits one tile, which has one of the `heights`, of a result that is `vectors` wide."""
        widths = tile_sizes(vectors, self.variant.nr // tile.unit.lanes)
        if isinstance(self.variant, PackedOnce) and tile.rhs.quantized:
            int_format, _ = tile.rhs.quantized
            multiplier = Multiplier.of_integers(self.variant.row_type, int_format, tile.unit)
            tile.specialize(heights, widths, IntegerTile(tile, multiplier).outer_products)
        else:
            tile.specialize(heights, widths, tile.outer_products)

    def run_across(self, row: Tile, heights: list[int], widths: list[int]) -> None:
        """Emits a row of tiles, whose operands are padded with zeros. Widths are in vectors."""
        for column, width in emit.blocks(row.rhs.rows.length, self.variant.nr):
            tile = replace(row, rhs=row.rhs.part(column, width), acc=row.acc.corner(0, column))
            tile.specialize(heights, widths, tile.outer_products)


class _DotEmitter(TileEmitter):
    def run(self, tile: Tile, heights: list[int], vectors: int, remainder: Block | None) -> None:
        emit.specialize(tile.lhs.rows.length, heights, tile.dot_products)


class _MatrixEmitter(TileEmitter):
    finishes_in_strips = True

    def prepare(self, scratch: ir.Value, base: Index) -> None:
        instructions_for(self.microkernel).prepare(Pointer.to(scratch).plus(base))

    def run(self, tile: Tile, heights: list[int], vectors: int, remainder: Block | None) -> None:
        keeps_rows = self.variant.takes_rows_in_turn or self.variant.lhs is Access.PADDED_IMAGE
        MatrixTile(tile, remainder, not keeps_rows).run(heights, tile_sizes(vectors, 2))

    def run_across(self, row: Tile, heights: list[int], widths: list[int]) -> None:
        step = self.variant.k_step
        lhs = replace(row.lhs, depth=Span(Index(0), row.lhs.depth.length.ceildiv(step) * step))
        MatrixTile(replace(row, lhs=lhs, depth_unit=step)).run(heights, widths)


_EMITTERS: dict[type, type[TileEmitter]] = {Dot: _DotEmitter, OnMatrixUnit: _MatrixEmitter}


def tile_emitter(variant: CpuVariant, microkernel: Microkernel | None) -> TileEmitter:
    return _EMITTERS.get(type(variant), TileEmitter)(variant, microkernel)
