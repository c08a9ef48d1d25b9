"""A contraction, as its jobs see it."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.codegen.common.bindings import Bindings
from tilewright.codegen.common.blocks import Span
from tilewright.codegen.common.epilogue import Epilogue
from tilewright.codegen.common.layouts import Layout
from tilewright.codegen.common.matrix import Matrix
from tilewright.codegen.common.points import Point
from tilewright.codegen.cpu.multipliers import multiplies_halves
from tilewright.codegen.cpu.prologue import Prologue
from tilewright.codegen.cpu.row_tiles import RowTiles
from tilewright.codegen.cpu.taps import Windows
from tilewright.core.storage.codes import Coding
from tilewright.mlir import ir
from tilewright.mlir.emit import Index
from tilewright.mlir.extents import Extent
from tilewright.schedule.schedules import Access, Path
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

    def stages_halves(self, path: Path) -> bool:
        """Whether the right-hand side is staged as f16, which the CPU multiplies as it is."""
        elements = (each.element for each in (self.lhs, *self.products.values()))
        is_direct = path.lhs in (Access.IN_PLACE, Access.INDIRECT)
        return path.rhs is Access.STAGED and is_direct and multiplies_halves(self.unit, *elements)

    def keeps_sums(self, path: Path) -> bool:
        """Whether sums outlive their tile."""
        return len(self.products) > 1 or self.depth.static is None or self.depth.static > path.kc


@dataclass(frozen=True)
class Share:
    """What one job computes: a block of one matrix of the result."""

    problem: Problem
    path: Path
    point: Point
    scratch: ir.Value
    base: Index
    """Where its part of the scratch starts."""
    batch: Index
    rows: Span
    columns: Span
    halves: tuple[ir.Value, Index] | None = None
    """A second scratch and its start, for a path that stages f16."""

    @property
    def row_tiles(self) -> RowTiles:
        rows = self.point.extent(self.problem.epilogue.rows).static
        is_packed = self.problem.lhs.layout.rows.is_tiled
        return RowTiles(self.path, self.problem.unit.lanes, rows, is_packed)
