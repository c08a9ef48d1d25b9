"""A contraction, as its workgroups see it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.blocks import Block, Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.cpu.prologue import Prologue
from tilewright.codegen.cpu.taps import Windows
from tilewright.mlir import ir, tensors
from tilewright.mlir.emit import Condition, Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.cpu_variants import Access, CpuVariant, OnMatrixUnit
from tilewright.schedule.padded_images import PaddedImage
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import TILE_ROWS, Microkernel
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Factor:
    """An operand. Its rows are its share of M or N, and its columns are K."""

    tensor: ir.Value
    element: ir.Type
    layout: Layout
    int_format: IntegerFormat | None = None
    """If it is quantized. Its columns are then words of quantized values."""
    scales: Factor | None = None

    def block(self, bindings: Bindings, batch: Index, rows: Span, depth: Span) -> Block:
        buffer = bindings.buffer(self.tensor, self.element)
        own = Block(Matrix.of(buffer, self.layout, batch, bindings.size), rows, depth)
        if self.int_format is None or self.scales is None:
            return own
        scales = self.scales.block(bindings, batch, rows, depth).matrix
        return replace(own, quantized=(self.int_format, scales))


@dataclass(frozen=True)
class Problem:
    lhs: Factor
    contractions: dict[ir.Value, Factor]
    """Each result that the epilogue reads, with its right-hand side. They share the left one."""
    windows: Windows | None
    """In a convolution, the left-hand side as windows of an image."""
    prologue: Prologue | None
    """How to compute the left-hand side, for the variants that pack it once."""
    epilogue: Epilogue
    unit: VectorUnit
    in_words: Microkernel | None = None
    """The microkernel, if a step of K is a word with two bf16 or four bytes."""
    image: PaddedImage | None = None
    """If the rows are its positions. Each of the `windows` is then one of its pixels."""
    subnormals_stall: bool = False
    """Whether a subnormal number would slow the multiply-adds of a tile."""

    @property
    def depth(self) -> Extent:
        return self.lhs.layout.columns.extent

    @property
    def run(self) -> int:
        """The steps of K at each tap of a convolution, or else 1."""
        together = 4 // tensors.byte_width(tensors.element_type(self.lhs.tensor))
        return self.windows.run // (together if self.in_words else 1) if self.windows else 1

    def microkernel(self, variant: CpuVariant) -> Microkernel | None:
        """`in_words`, unless a block of K could begin between two words that it takes at once."""
        if isinstance(variant, OnMatrixUnit) or self.in_words is None:
            return self.in_words
        row, is_one_block = self.in_words.on_vectors, variant.kc >= (self.depth.static or math.inf)
        return row.single if variant.kc % row.words and not is_one_block else row

    def row_at(self, position: Index) -> tuple[Index, Condition]:
        """The row of the result that a tile's row stands for, and whether there is one."""
        return self.image.row_at(position) if self.image else (position, True)

    def has_remainder(self, variant: CpuVariant) -> bool:
        """Whether a block of K can end inside one of a matrix unit's squares."""
        return (
            isinstance(variant, OnMatrixUnit)
            and math.gcd(self.depth.factor, variant.kc) % TILE_ROWS != 0
        )

    def packs_halves(self, variant: CpuVariant) -> bool:
        """Whether the right-hand side is packed as f16, which the CPU multiplies as it is."""
        elements = {str(each.element) for each in (self.lhs, *self.contractions.values())}
        is_direct = variant.lhs in (Access.IN_PLACE, Access.INDIRECT)
        is_native = elements == {"f16"} and self.unit.microkernel("f16") is not None
        return variant.rhs is Access.PACKED_PER_BLOCK and is_direct and is_native

    def keeps_accumulators(self, variant: CpuVariant) -> bool:
        """Whether the scratch must hold the accumulators of a whole block, not just one tile's."""
        depth = self.depth.static
        return len(self.contractions) > 1 or depth is None or depth > variant.kc
