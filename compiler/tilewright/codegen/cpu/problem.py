"""The operands and the epilogue of a contraction, as its workgroups see them."""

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
from tilewright.schedule.cpu_variants import Access, CpuVariant
from tilewright.schedule.padded_images import PaddedImage
from tilewright.targets import VectorUnit
from tilewright.targets.microkernels import Microkernel
from tilewright.weights.integer_formats import IntegerFormat


@dataclass(frozen=True)
class Factor:
    """An operand. Its rows are its share of M or N, and its columns are K."""

    tensor: ir.Value
    element: ir.Type
    layout: Layout
    int_format: IntegerFormat | None = None
    """The format of a quantized operand, whose columns are then words of quantized values."""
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
    """Each result that the epilogue reads, with its right-hand side. All share `lhs`."""
    windows: Windows | None
    """The left-hand side as windows of an image, if this is a convolution."""
    prologue: Prologue | None
    """The computation of the left-hand side, for the variants that pack it once."""
    epilogue: Epilogue
    unit: VectorUnit
    in_words: Microkernel | None = None
    """The microkernel, if a step of K is a word with two bf16 or four bytes."""
    image: PaddedImage | None = None
    """The padded image whose positions are the rows, if any. `windows` are then its pixels."""
    subnormals_stall: bool = False
    """Whether a subnormal number would slow the multiply-adds of a tile."""

    @property
    def depth(self) -> Extent:
        return self.lhs.layout.columns.extent

    @property
    def run(self) -> int:
        """The number of steps of K at each tap of a convolution, or else 1."""
        together = 4 // tensors.byte_width(tensors.element_type(self.lhs.tensor))
        return self.windows.run // (together if self.in_words else 1) if self.windows else 1

    def microkernel(self, variant: CpuVariant) -> Microkernel | None:
        is_one_block = variant.kc >= (self.depth.static or math.inf)
        return self.in_words and variant.microkernel(self.in_words, is_one_block)

    def row_at(self, position: Index) -> tuple[Index, Condition]:
        """Returns the result's row for a tile's row, and whether it has one or is padding."""
        return self.image.row_at(position) if self.image else (position, True)

    def has_remainder(self, variant: CpuVariant) -> bool:
        """Tells whether a block of K can end inside the steps that a tile loads at once."""
        return math.gcd(self.depth.factor, variant.kc) % variant.k_step != 0

    def packs_halves(self, variant: CpuVariant) -> bool:
        """Tells whether the right-hand side is packed as f16, which the CPU multiplies."""
        elements = {str(each.element) for each in (self.lhs, *self.contractions.values())}
        is_direct = variant.lhs in (Access.IN_PLACE, Access.INDIRECT)
        is_native = elements == {"f16"} and self.unit.microkernel("f16") is not None
        return variant.rhs is Access.PACKED_PER_BLOCK and is_direct and is_native

    def keeps_accumulators(self, variant: CpuVariant) -> bool:
        """Tells whether the scratch must hold a whole block's accumulators, not one tile's."""
        depth = self.depth.static
        return len(self.contractions) > 1 or depth is None or depth > variant.kc
