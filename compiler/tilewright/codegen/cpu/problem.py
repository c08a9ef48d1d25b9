"""A contraction, as its jobs see it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.cpu.prologue import Prologue
from tilewright.codegen.cpu.taps import Windows
from tilewright.core.storage.codes import Coding
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.cpu_variants import Access, CpuVariant
from tilewright.targets import VectorUnit


@dataclass(frozen=True)
class Factor:
    """An operand. Its rows are its share of M or N, and its columns are K."""

    tensor: ir.Value
    element: ir.Type
    layout: Layout
    coding: Coding | None = None
    """If it is quantized. Its columns are then words of codes."""
    scales: Factor | None = None

    def matrices(self, bindings: Bindings, batch: Index) -> list[Matrix]:
        """Its own, and that of its scales if it has any."""
        buffer = bindings.buffer(self.tensor, self.element)
        own = Matrix.of(buffer, self.layout, batch, bindings.size)
        return [own, *(self.scales.matrices(bindings, batch) if self.scales else [])]


@dataclass(frozen=True)
class Problem:
    lhs: Factor
    products: dict[ir.Value, Factor]
    """The sums that the epilogue reads, each with its right-hand side."""
    windows: Windows | None
    """What the left-hand side is, in a convolution."""
    prologue: Prologue | None
    """How to compute it, for the paths that keep whole rows."""
    epilogue: Epilogue
    unit: VectorUnit

    @property
    def depth(self) -> Extent:
        return self.lhs.layout.columns.extent

    @property
    def in_pairs(self) -> bool:
        """Whether a step of K is a word with two bf16."""
        return isinstance(self.lhs.element, ir.IntegerType)

    def stages_halves(self, path: CpuVariant) -> bool:
        """Whether the right-hand side is staged as f16, which the CPU multiplies as it is."""
        elements = {str(each.element) for each in (self.lhs, *self.products.values())}
        is_direct = path.lhs in (Access.IN_PLACE, Access.INDIRECT)
        is_native = elements == {"f16"} and self.unit.microkernel("f16") is not None
        return path.rhs is Access.PACKED_PER_BLOCK and is_direct and is_native

    def keeps_sums(self, path: CpuVariant) -> bool:
        """Whether sums outlive their tile."""
        return len(self.products) > 1 or self.depth.static is None or self.depth.static > path.kc
